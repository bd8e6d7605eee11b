"""What the connectors of KV stores share: no block is saved that was computed from wrong ones."""

from collections.abc import Collection

from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group

from vllm_cann.distributed.messages import gather_texts
from vllm_cann.scheduler.connector_hooks import SupportsCacheKeys


class KVStore(SupportsCacheKeys):
    """A mixin. Its methods are for the workers."""

    _vllm_config: VllmConfig
    _discarded: Collection[str] = ()
    _steps_without_saves = 0

    def discard_requests(self, request_ids: Collection[str]) -> None:
        self._discarded = request_ids
        self._steps_without_saves = max(0, self._steps_without_saves - 1)

    def _may_load(self, request_id: str) -> bool:
        return request_id not in self._discarded

    def _may_save(self, request_id: str) -> bool:
        return request_id not in self._discarded and not self._steps_without_saves

    def _agree_on_loads(self, has_failed: bool) -> None:
        """On every rank, before the saves of a step that has had loads.

        One rank's missing blocks spoil what all compute, in this step and in those that the
        scheduler plans before it hears of it.
        """
        for group in get_tp_group(), get_pp_group():
            has_failed = any(gather_texts("failed" if has_failed else "", group))
        if has_failed:
            self._steps_without_saves = self._vllm_config.max_concurrent_batches + 1
