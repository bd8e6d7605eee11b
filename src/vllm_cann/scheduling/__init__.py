"""The prefill-first scheduler."""

from vllm_cann.scheduling.prefill_first import AsyncPrefillFirstScheduler, PrefillFirstScheduler

__all__ = ["AsyncPrefillFirstScheduler", "PrefillFirstScheduler"]
