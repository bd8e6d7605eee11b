"""The admission budget of a prefill step. It only counts, and allocates nothing."""

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from vllm_cann.config.scheduler import SchedulerOptions


class PrefillBudget:
    """The tokens, KV blocks and request slots that remain as prompts are added to a step."""

    def __init__(self, scheduler: Scheduler, options: SchedulerOptions) -> None:
        self._scheduler = scheduler
        self._cache = scheduler.kv_cache_manager
        speculation = scheduler.vllm_config.speculative_config
        self._draft_slots = speculation.max_num_new_slots_for_drafting if speculation else 0
        self._budget = self._tokens = min(
            scheduler.max_num_scheduled_tokens,
            scheduler.scheduler_config.max_num_batched_tokens - self._draft_slots,
        )
        self._blocks = self._cache.block_pool.get_num_free_blocks() - self._cache.watermark_blocks
        self._blocks -= scheduler._inflight_prefill_reserved_blocks()
        self._slots = scheduler.max_num_active_reqs - scheduler.num_waiting_for_streaming_input
        self._long_above = options.long_prompt_threshold(scheduler.max_model_len)
        self._long_slots = options.max_long_partial_prefills or scheduler.max_num_active_reqs
        self._is_unused = True
        for request in scheduler.running:
            left = request.num_tokens - request.num_computed_tokens
            self._charge(request, left if request.is_prefill_chunk else 0)

    @property
    def is_full(self) -> bool:
        return self._slots <= 0 or self._tokens <= 0

    def take(self, request: Request) -> bool:
        """Charge the request to the budget if it fits, and return whether it did."""
        tokens, blocks = self._needs(request)
        if self._tokens < tokens <= self._budget:  # a later step can run it without chunking
            return False
        if tokens > self._long_above and self._long_slots <= 0:
            return False
        if blocks > self._blocks and not self._is_unused:  # a lone request may pass the watermark
            return False
        self._blocks -= blocks
        self._charge(request, tokens)
        return True

    def _charge(self, request: Request, tokens: int) -> None:
        self._is_unused = False
        self._slots -= 1
        if tokens:
            self._tokens -= tokens + self._draft_slots
            self._long_slots -= tokens > self._long_above

    def _needs(self, request: Request) -> tuple[int, int]:
        """Return the tokens to compute, and the free blocks that they and the cache hit need."""
        scheduler = self._scheduler
        cache = self._cache
        hit = cache.empty_kv_cache_blocks.blocks
        computed = request.num_computed_tokens
        if not computed and cache.prefix_cache_lookup_enabled(request):
            hit, computed, _ = cache.coordinator.find_longest_cache_hit(
                request.block_hashes, request.get_max_cache_hit_length(None), request.num_tokens
            )
        tokens = request.num_tokens - computed
        if tokens == 1:  # vLLM may pad it with draft tokens
            tokens += scheduler.num_spec_tokens
        end = min(computed + tokens, scheduler.max_model_len)
        blocks = cache.coordinator.get_num_blocks_to_allocate(
            request_id=request.request_id,
            num_tokens=min(end + scheduler.num_lookahead_tokens, scheduler.max_model_len),
            new_computed_blocks=hit,
            num_encoder_tokens=sum(item.mm_position.length for item in request.mm_features),
            total_computed_tokens=computed,
            num_local_computed_tokens=computed,
            num_tokens_main_model=end,
            apply_admission_cap=True,
            prefill_end=max(request.num_prompt_tokens, request.num_tokens - 1),
        )
        return tokens, blocks
