"""Sleep mode: releasing and restoring device memory by vLLM's tags."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT

from vllm_cann.ops import Backend, KVCache
from vllm_cann.ops.sleep import SleepPool

WEIGHTS = "weights"
CACHE = "kv_cache"


class Sleeper:
    """The memory pools of the weights and the KV cache, and which of them are asleep.

    A call skips pools that are already in the requested state, so a failed call can be repeated.
    """

    def __init__(self, config: VllmConfig, ops: Backend) -> None:
        self._layers = config.compilation_config.static_forward_context
        tags = (WEIGHTS, CACHE) if config.model_config.enable_sleep_mode else ()
        self._pools: dict[str, SleepPool] = {tag: _new_pool(ops) for tag in tags}
        self.asleep: set[str] = set()

    @contextmanager
    def collecting(self, tag: str) -> Iterator[None]:
        if tag not in self._pools:
            yield
            return
        with self._pools[tag].collecting():
            yield
        # Otherwise a later engine in this process would share rope tables that this one can
        # release.
        _ROPE_DICT.clear()

    def release_weights(self, discarded: Iterable[Tensor]) -> int:
        return self._release(WEIGHTS, discarded)

    def release_cache(self) -> int:
        caches = (getattr(layer, "kv_cache", None) for layer in self._layers.values())
        parts = [x for cache in caches if isinstance(cache, KVCache) for x in cache.parts.values()]
        return self._release(CACHE, parts)

    def wake(self, tags: Iterable[str]) -> None:
        for tag in sorted(self.asleep.intersection(tags)):
            try:
                self._pools[tag].restore()
            except MemoryError as error:
                raise MemoryError(
                    f"There is no room to wake {tag} ({error}). Free the device's memory, and call "
                    "wake_up again."
                ) from None
            self.asleep.remove(tag)

    def require_weights(self) -> None:
        if WEIGHTS in self.asleep:
            raise ValueError('The weights are asleep. Call wake_up(tags=["weights"]) first.')

    def close(self) -> None:
        if self._pools:
            gc.collect()  # a pool frees only memory that no tensor refers to
        while self._pools:
            self._pools.popitem()[1].close()

    def _release(self, tag: str, discarded: Iterable[Tensor]) -> int:
        if tag in self.asleep:
            return 0
        try:
            size = self._pools[tag].release(discarded)
        except (OSError, MemoryError) as error:
            raise RuntimeError(
                f"Cannot back up {tag} for sleep: {error}. Make room, or sleep at level 2. The "
                "engine is paused until wake_up."
            ) from None
        self.asleep.add(tag)
        return size


def _new_pool(ops: Backend) -> SleepPool:
    if ops.device.type == "cpu":
        from vllm_cann.backends.cpu.sleep import CpuPool

        return CpuPool()
    from vllm_cann.backends.ascend.sleep import AscendPool

    return AscendPool()
