"""The base of the KV store connectors. It keeps blocks computed from a failed load from being
saved."""

from collections.abc import Collection

from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group

from vllm_cann.distributed.messages import gather_texts
from vllm_cann.scheduler.connector_hooks import SupportsCacheKeys


class KVStore(SupportsCacheKeys):
    """A mixin that decides, in a worker, which requests may load and save in this step."""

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
        """Pause saves on all ranks if a load failed on any. Every rank calls this before saving.

        One rank's missing blocks corrupt what all ranks compute, both in this step and in the steps
        that the scheduler plans before it learns of the failure.
        """
        for group in get_tp_group(), get_pp_group():
            has_failed = any(gather_texts("failed" if has_failed else "", group))
        if has_failed:
            self._steps_without_saves = self._vllm_config.max_concurrent_batches + 1
