"""Calling torch_npu's two compilers, npugraph_ex and torchair, through a disk cache."""

import logging
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed
from torch._functorch import config as functorch_config
from torch_npu import npu

from vllm_cann.backends.ascend.compile_cache import CompileCache
from vllm_cann.backends.ascend.tracing import Trace
from vllm_cann.errors import LaunchError
from vllm_cann.files import write_atomically

logger = logging.getLogger("vllm.cann")
_PACKAGES = "torch", "torch-npu", "vllm-cann"
_WITHOUT_COMPILING = (
    "For plain ACL graphs, remove torchair_graph_config and enable_npugraph_ex from "
    "--additional-config."
)


def import_compiler(name: str) -> Any:
    """Import `npugraph_ex` or `torchair`, undoing their SIGINT and SIGTERM handlers."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        import_module("torch_npu.dynamo")._register_backends()  # makes the short names importable
        return import_module(name)
    except ImportError as error:
        raise LaunchError(
            f"{name} does not load: {error}\nSource CANN's set_env.sh. {_WITHOUT_COMPILING}"
        ) from error
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


@dataclass(frozen=True)
class Compiler:
    name: str
    package: Any
    config: Any  # the package's CompilerConfig
    cache: CompileCache | None

    def compile(self, trace: Trace) -> Callable[[], Tensor]:
        """Compile the trace or load it from the cache, run it once, and return it as a function."""
        start = time.perf_counter()
        step, was_loaded = self._through_cache(trace, self.cache) if self.cache else (None, False)
        step = step or self._afresh(trace)
        verb = "loaded a cached" if was_loaded else "compiled a"
        logger.info("%s %s graph in %.1f s.", self.name, verb, time.perf_counter() - start)
        return step

    def _afresh(self, trace: Trace) -> Callable[[], Tensor]:
        backend = self.package.get_npu_backend(compiler_config=self.config)
        function = torch.compile(
            trace.module.forward, backend=backend, fullgraph=True, dynamic=False
        )
        try:
            return _run_once(function, trace)
        except Exception as error:
            raise LaunchError(
                f"{self.name} cannot compile this model: {error}\n{_WITHOUT_COMPILING}"
            ) from error

    def _through_cache(
        self, trace: Trace, cache: CompileCache
    ) -> tuple[Callable[[], Tensor] | None, bool]:
        """Compile through the cache. Returns the step, or None on failure, and whether it was a
        hit.

        The package trusts any file that it finds, so each source has its own folder.
        """
        source = self._source(trace)
        try:
            entry = cache.entry(source)
        except OSError as error:
            logger.warning("Compiling without the cache: %s.", error)
            return None, False
        try:
            if not (before := _files(entry)):
                write_atomically(entry / "source.txt", source)
            function = self.package.inference.cache_compile(
                trace.module.forward, config=self.config, dynamic=False, cache_dir=str(entry)
            )
            step = _run_once(function, trace)
        except Exception as error:  # a damaged file is code, so it may raise anything
            logger.warning("Compiling without the cache, as %s is unusable: %s", entry, error)
            shutil.rmtree(entry, ignore_errors=True)
            return None, False
        with suppress(OSError):  # the step stays valid if another process evicts the entry
            if before and _files(entry) == before:
                return step, True
            if before:
                logger.warning("Compiled anew, as the graph in %s was unreadable.", entry)
            cache.note_saved(entry)
        return step, False

    def _source(self, trace: Trace) -> str:
        """The cache key: all that the compiled graph depends on, including the rank."""
        versions = [sys.version, npu.utils.get_cann_version(), *map(metadata.version, _PACKAGES)]
        rank = "alone"
        if distributed.is_initialized() and distributed.get_world_size() > 1:
            rank = f"rank {distributed.get_rank()} of {distributed.get_world_size()}"
        facts = self.name, npu.get_device_name(), rank, versions, self.config.as_dict(), trace
        return "\n".join(map(str, facts))


def _run_once(function: Callable[..., Tensor], trace: Trace) -> Callable[[], Tensor]:
    def step() -> Tensor:
        # npu_apply_rotary_pos_emb returns its inputs without declaring so. The trace accounts for
        # that.
        with functorch_config.patch(check_custom_op_aliasing=False):
            return function(*trace.inputs)

    step()
    return step


def _files(entry: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in entry.rglob("compiled_module")}
