"""Tells whether the user set `kv_load_failure_policy` to "fail", which is also vLLM's default.

`KVTransferConfig` keeps no record of its arguments, and programs build it before vLLM calls any
hook. So its default is replaced by a string that equals it and can be recognised.
"""

from __future__ import annotations

import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import TYPE_CHECKING, Any

from pydantic.dataclasses import rebuild_dataclass

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig

_MODULE = "vllm.config.kv_transfer"


class _Default(str):
    pass


def is_policy_given(config: KVTransferConfig) -> bool:
    """Whether the user has set `kv_load_failure_policy`. Assigning to it counts as setting it."""
    return not isinstance(config.kv_load_failure_policy, _Default)


def mark_default_policy() -> None:
    """Marks the default now, or once vLLM imports its module.

    vLLM loads the platform in the middle of its own imports.
    """
    if _MODULE in sys.modules:
        _mark(sys.modules[_MODULE])
    elif _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _mark(module: ModuleType) -> None:
    field = module.KVTransferConfig.__dataclass_fields__["kv_load_failure_policy"]
    field.default = _Default(field.default)
    rebuild_dataclass(module.KVTransferConfig, force=True)


class _MarkingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _mark(module)


class _Finder(MetaPathFinder):
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if fullname != _MODULE or (spec := PathFinder.find_spec(fullname, path)) is None:
            return None
        spec.loader = _MarkingLoader(fullname, str(spec.origin))
        return spec


_FINDER = _Finder()
