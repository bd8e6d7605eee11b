"""Lists every key of `--additional-config` and every variable, and finds the unknown ones."""

import os
from collections.abc import Iterator
from difflib import get_close_matches

from vllm import envs
from vllm.config import VllmConfig

from vllm_cann.config import ignored
from vllm_cann.config.ascend import AscendOptions
from vllm_cann.config.env import DeviceVariables
from vllm_cann.config.kv_transfer import TransferVariables
from vllm_cann.config.options import OptionGroup, source_of
from vllm_cann.config.parallel import RANKS_ON_HOST, ParallelOptions
from vllm_cann.config.scheduler import VLLM_KEYS, SchedulingKeys
from vllm_cann.config.sparse import SparseOptions
from vllm_cann.config.unknown import hint_for, unknown_keys

_WITH_KEYS: tuple[type[OptionGroup], ...] = (
    AscendOptions,
    SparseOptions,
    ParallelOptions,
    SchedulingKeys,
)
_GROUPS: tuple[type[OptionGroup], ...] = DeviceVariables, *_WITH_KEYS, TransferVariables
_NAMES = [name for group in _GROUPS for option in group.options() for name in option.names]
VARIABLES = [name for name in _NAMES if name.isupper()]
KEYS = [*(name for name in _NAMES if not name.isupper()), *VLLM_KEYS]


def unknown_variables() -> dict[str, str]:
    """The unknown variables that seem meant for the plugin, each with a hint that may be empty."""
    known = [*VARIABLES, *ignored.VARIABLES]
    hints = {}
    for name in sorted(os.environ.keys() - {*known, *envs.environment_variables}):
        is_ours = name.startswith(("VLLM_CANN_", "VLLM_ASCEND_"))
        if not name.startswith("VLLM_"):
            continue
        if nearest := get_close_matches(name, known, 1, 0.8 if is_ours else 0.9):
            hints[name] = hint_for(nearest[0], nearest[0] in ignored.VARIABLES)
        elif is_ours:
            hints[name] = ""
    return hints


def names_without_effect(config: VllmConfig) -> Iterator[tuple[str, str]]:
    """The given names that have no effect with any model, parallel layout or device."""
    source = source_of(config)
    yield from (
        (name, f" {reason}") for name, reason in ignored.VARIABLES.items() if source.get(name)
    )
    yield from unknown_variables().items()
    yield from unknown_keys(source, [*KEYS, RANKS_ON_HOST], ignored.KEYS)
    for group in _WITH_KEYS:
        yield from group.overridden(source)
