"""Giving memory to the blocks of a host KV cache before a prompt needs them."""

from collections.abc import Iterable
from threading import Thread

from vllm.utils.math_utils import cdiv

from vllm_cann.backends.cpu.memory import prefault
from vllm_cann.ops import KVCache

_MAX_TOKENS = 8192
_JOIN_SECONDS = 30


class Prefaulter:
    """With prefix caching, vLLM hands out unused blocks in order, and each takes page faults."""

    def __init__(self, block_size: int) -> None:
        self._max_blocks = cdiv(_MAX_TOKENS, block_size)
        self._highest_block = 0  # that was in use at the last start
        self._thread: Thread | None = None

    def start(self, caches: Iterable[KVCache], highest_block: int) -> None:
        """Prepare as many blocks as have been used for the first time since the last start."""
        count = min(self._max_blocks, highest_block - self._highest_block)
        if count <= 0 or (self._thread and self._thread.is_alive()):
            return
        self._highest_block = highest_block
        blocks = slice(highest_block + 1, highest_block + 1 + count)
        parts = [part[blocks] for cache in caches for part in cache.parts.values()]
        # In a thread, so that a request that arrives now need not wait.
        self._thread = Thread(target=prefault, args=parts, name="cann-prefault", daemon=True)
        self._thread.start()

    def join(self) -> None:
        if self._thread:
            self._thread.join(_JOIN_SECONDS)
