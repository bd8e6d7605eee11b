"""Command lines that were written for an older vLLM."""

import argparse
import json
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, get_args

from vllm.logger import init_logger

from vllm_cann.config import ignored
from vllm_cann.config.options import FLAG, too_large
from vllm_cann.errors import LaunchError
from vllm_cann.hardware.devices import VISIBLE_DEVICES

logger = init_logger("vllm.cann")

Flags = dict[str, list[str]]  # today's, each with its words
_POOLING = {"--runner": ["pooling"]}
TASKS: dict[str, Flags] = {
    "auto": {"--runner": ["auto"]},
    **{task: {"--runner": ["generate"]} for task in ("generate", "transcription")},
    **{task: _POOLING | {"--convert": ["embed"]} for task in ("embed", "embedding")},
    "classify": _POOLING | {"--convert": ["classify"]},
    **dict.fromkeys(("score", "reward"), _POOLING),
}
# How many words each takes, and what it is read as.
RENAMED: dict[str, tuple[int | str, Callable[[list[str]], Flags]]] = {
    "--task": (1, lambda words: TASKS[words[0]]),
    "--override-pooler-config": (1, lambda words: {"--pooler-config": words}),
    "--disable-mm-preprocessor-cache": (0, lambda _: {"--mm-processor-cache-gb": ["0"]}),
    "--cuda-graph-sizes": (
        "+",
        lambda sizes: {
            "--cudagraph-capture-sizes" if sizes[1:] else "--max-cudagraph-capture-size": sizes
        },
    ),
}
# Their successor replaces all of the model's rope parameters, which are not known yet.
REFUSED = "--rope-scaling", "--rope-theta"
ROPE_FLAG = """--hf-overrides '{"rope_parameters": {"rope_type": ..., "rope_theta": ...}}'"""
_SWITCHES = "--enable-", "--disable-", "--use-"
_DP_FLAGS = {
    "VLLM_DP_SIZE": "--data-parallel-size",
    "VLLM_DP_RANK": "--data-parallel-rank",
    "VLLM_DP_MASTER_IP": "--data-parallel-address",
    "VLLM_DP_MASTER_PORT": "--data-parallel-rpc-port",
}


def accept_old_lines(parser: argparse.ArgumentParser) -> None:
    flags: dict[str, Any] = parser._option_string_actions
    wrappers = {ignored.TRANSFER.strip(): _without_removed_keys, FLAG: _within_limits}
    wrappers |= {"--hf-overrides": _with_yarns_length, "--distributed-executor-backend": _executor}
    for name, wrapper in wrappers.items():
        if name in flags:
            flags[name].type = partial(wrapper, flags[name].type)
    if "--api-server-count" not in flags:  # not a server: a program may have a --task of its own
        return
    counts = {name: count for name, (count, _) in RENAMED.items()}
    counts |= {name: int(not name.startswith(_SWITCHES)) for name in (*ignored.FLAGS, *REFUSED)}
    for name in counts.keys() - flags.keys():
        parser.add_argument(
            name,
            action=_RemovedFlag,
            nargs=counts[name],
            choices=TASKS if name == "--task" else None,
            default=argparse.SUPPRESS,
            help=argparse.SUPPRESS,
        )


class _RemovedFlag(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        (name,) = self.option_strings
        if name in REFUSED:
            raise LaunchError(f"vLLM has removed {name}. Use {ROPE_FLAG}.")
        if name in ignored.FLAGS:
            logger.warning("%s has no effect. %s", name, ignored.FLAGS[name])
            return
        successors = RENAMED[name][1](values)
        for flag, words in successors.items():
            action = parser._option_string_actions[flag]
            action(parser, namespace, parser._get_values(action, [*words]), flag)
        logger.warning("vLLM has removed %s. It is read as %s.", name, as_line(successors))


def as_line(flags: Flags) -> str:
    return " ".join(word for flag, words in flags.items() for word in (flag, *words))


def _within_limits(parse: Callable[[str], Any], text: str) -> Any:
    try:
        return parse(text)
    except RecursionError:
        raise too_large() from None


def _executor(parse: Callable[[str], Any], text: str) -> Any:
    """vLLM would take a misspelt name for a class, and fail with no word of the flag."""
    from vllm.config.parallel import DistributedExecutorBackend

    known = "", "None", *(names := get_args(DistributedExecutorBackend))
    if text not in known and "." not in text:
        raise argparse.ArgumentTypeError(f"{text} is not {', '.join(names)} or a class's path")
    return parse(text)


def _with_yarns_length(parse: Callable[[str], Any], text: str) -> Any:
    """vLLM once multiplied the length by YaRN's factor, and now expects that to be done."""
    overrides = parse(text)
    group: Any
    for group in (overrides, overrides.get("text_config")) if isinstance(overrides, dict) else ():
        match group:
            case {"rope_parameters": {"rope_type": "yarn", "factor": int() | float()} as rope}:
                if isinstance(original := rope.get("original_max_position_embeddings"), int):
                    group.setdefault("max_position_embeddings", int(rope["factor"] * original))
    return overrides


def _without_removed_keys(parse: Callable[[str], Any], text: str) -> Any:
    try:
        keys = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        return parse(text)
    for key, reason in ignored.under(ignored.TRANSFER).items():
        if key in keys:
            logger.warning("%s%s has no effect. %s", ignored.TRANSFER, key, reason)
            del keys[key]
    if isinstance(keys.get("engine_id"), int):
        keys["engine_id"] = str(keys["engine_id"])
    return parse(json.dumps(keys))


def refuse_offline_dp_in_a_server() -> None:
    """Old servers took their DP rank from variables that now mean a program for each rank."""
    size = os.environ.get("VLLM_DP_SIZE", "").strip()
    if not (size.isdecimal() and int(size) > 1 and (server := _servers_arguments())):
        return
    if server.data_parallel_size > 1:  # then vLLM does not read them
        if server._api_process_count == 1 or server._api_process_rank < 0:
            logger.warning("VLLM_DP_SIZE has no effect. --data-parallel-size goes before it.")
        return
    given = {"VLLM_DP_RANK": "0"} | dict(os.environ)
    line = as_line({flag: [given[name]] for name, flag in _DP_FLAGS.items() if name in given})
    local, devices = given.get("VLLM_DP_RANK_LOCAL", ""), ""
    if local.isdecimal() and VISIBLE_DEVICES not in given:
        count = server.tensor_parallel_size * server.pipeline_parallel_size
        numbers = range(int(local) * count, (int(local) + 1) * count)
        devices = f", with {VISIBLE_DEVICES}={','.join(map(str, numbers))}"
    raise LaunchError(
        "VLLM_DP_SIZE now selects offline data parallelism, which a server cannot use. Unset the "
        f"VLLM_DP_* variables. For a mixture of experts, add {line}{devices}."
    )


def _servers_arguments() -> Any:
    """None outside a server. vLLM tells no hook who is asking, so this looks up the stack."""
    from vllm.usage.usage_lib import UsageContext

    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "create_engine_config":
            is_server = frame.f_locals.get("usage_context") == UsageContext.OPENAI_API_SERVER
            return frame.f_locals["self"] if is_server else None
    return None
