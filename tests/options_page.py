"""Writes docs/options.md from the declarations in `vllm_cann.config`."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from vllm_cann.config import env, ignored
from vllm_cann.config import options as groups
from vllm_cann.config.ascend import AscendOptions
from vllm_cann.config.kv_transfer import ExtraOptions, TransferVariables
from vllm_cann.config.parallel import ParallelOptions
from vllm_cann.config.scheduler import SchedulingKeys
from vllm_cann.config.sparse import SparseOptions
from vllm_cann.files import write_atomically

PAGE = Path(__file__).parents[1] / "docs/options.md"
_TYPES = {bool: "boolean", int: "integer", str: "string", Path: "path"}
_TYPES |= {tuple: "list of integers", dict: "object"}


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def table(heads, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))


def type_of(annotation):
    if get_origin(annotation) is Literal:
        return code(get_args(annotation))
    kind = _TYPES.get(get_origin(annotation) or annotation)
    return kind or type_of(get_args(annotation)[0])  # unwraps Optional and Annotated


def options(group):
    def row(option):
        (name, *others), field = option.names, option.field
        default = "" if field.default in (None, ()) else json.dumps(field.default).strip('"')
        meaning = " ".join(field.description.split())
        meaning += f" Also: {code(others)}." if others else ""
        return code([name]), type_of(field.annotation), default and code([default]), meaning

    return table(("Name", "Type", "Default", "Meaning"), map(row, group.options()))


def page():
    return f"""\
<!-- generated: uv run python -m tests.options_page -->
# Options

These are the options that the plugin adds to vLLM's own flags. A name in capitals is an environment
variable. Any other name is a key of `--additional-config`, or of `additional_config=` in Python,
where `a.b` means `{{"a": {{"b": …}}}}`.

- **Spellings.** If you set an option under several names, the name listed first takes precedence. A
  later name with a different value gets a warning.
- **Types are loose.** `true`, `"true"`, `1` and `"1"` are the same, as are `30000` and `"30000"`.
  `null` and an empty string count as unset. An invalid value stops the launch.
- **A name without effect** gets one warning, with [the reason](#without-effect). An unknown key, or
  an unknown `VLLM_ASCEND_*` or `VLLM_CANN_*` variable, gets a warning with the closest known name.
  `--fail-on-environ-validation` refuses such a variable instead.
- **Size.** `--additional-config` may have {groups.MOST_CHARACTERS:,} characters and \
{groups.MOST_LEVELS} levels.

## Device

{options(env.DeviceVariables)}

## Ascend chips

On `cpu` these options are validated too, and get a warning that they have no effect.

{options(AscendOptions)}

## Sparse attention

{options(SparseOptions)}

## Parallelism and expert balancing

An option that the model or the parallel layout cannot use gets a warning that says what it needs.

{options(ParallelOptions)}

## Scheduling

{options(SchedulingKeys)}

## KV transfer

For [disaggregation](disaggregation.md):

{options(TransferVariables)}

These keys go in the `kv_connector_extra_config` of `--kv-transfer-config`:

{options(ExtraOptions)}

## Variables of CANN, torch_npu and gloo

These variables reach every worker, under Ray too, as do the plugin's own variables:
{code(env.CLUSTER_VARIABLES)}.

These variables describe one node, so set them on each node, before `ray start` if Ray is used:
{code(env.NODE_VARIABLES)}.

## Flags that vLLM has removed

vLLM refuses the flags that it has removed.
[Moving from vllm-ascend](migrating.md#what-vllm-has-removed) lists their replacements.

## Without effect

{table(("Names", "Why, or what to use"), ((code(n), why) for why, n in ignored.TABLE.items()))}
"""


if __name__ == "__main__":
    write_atomically(PAGE, page())
