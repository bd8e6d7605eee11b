"""The options in `ascend_scheduler_config`, and the choice of the scheduler class."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import ValidationError
from vllm.config import SchedulerConfig, VllmConfig
from vllm.utils.import_utils import resolve_obj_by_qualname

from vllm_cann.config.options import Count, Only, OptionGroup, PositiveCount, explain, source_of
from vllm_cann.errors import LaunchError

KEY = "ascend_scheduler_config"
RECOMPUTE_KEY = "recompute_scheduler_enable"
BALANCE_KEY = "enable_balance_scheduling"
WATERMARK = 0.01
_LONG_SHARE = 0.04  # of the longest sequence
_NAME = f"--additional-config {KEY}"
_VLLM_FIELDS = {field.name for field in dataclasses.fields(SchedulerConfig) if field.init}
# vLLM has acted on these by the time that a platform is asked.
_READ_EARLIER = "async_scheduling", "disable_hybrid_kv_cache_manager", "scheduler_cls"
_FROM_THE_MODEL = "runner_type", "is_multimodal_model"
_SCHEDULER = "vllm_cann.scheduler.scheduler.CannScheduler"
_VLLM_SCHEDULER = "vllm.v1.core.sched.scheduler.Scheduler"
_PREFILL_FIRST = [
    "vllm_cann.scheduler.prefill_first.PrefillFirstScheduler",
    "vllm_cann.scheduler.prefill_first.AsyncPrefillFirstScheduler",
]


class SchedulerOptions(OptionGroup):
    enabled: bool = False
    """Turns on [the prefill-first scheduler](serving.md#the-prefill-first-scheduler). The group's
    other keys apply only if this is true. A key that names a field of vLLM's `SchedulerConfig`,
    such as `max_num_batched_tokens` or `watermark`, overrides vLLM's flag for that field."""
    enable_chunked_prefill: bool = False
    """Uses vLLM's scheduler with chunked prefill instead of the prefill-first scheduler, as
    vllm-ascend does."""
    chunked_prefill_enabled: bool = False
    """Another name for `enable_chunked_prefill`. Either is enough."""
    enable_pd_transfer: bool = False
    """For offline batches: no request decodes as long as another prompt can be admitted."""
    decode_max_num_seqs: Count = 0
    """With `enable_pd_transfer`, raises `--max-num-seqs` to this."""
    max_long_partial_prefills: PositiveCount | None = None
    """The maximum number of long prompts in one step. Unset: no limit."""
    long_prefill_token_threshold: Count = 0
    """A prompt counts as long above this many tokens. 0 means 4% of `--max-model-len`."""

    @classmethod
    def of(cls, config: VllmConfig) -> "SchedulerOptions":
        return SchedulingKeys.read(source_of(config)).ascend_scheduler_config

    @property
    def is_prefill_first(self) -> bool:
        return self.enabled and not (self.enable_chunked_prefill or self.chunked_prefill_enabled)

    def long_prompt_threshold(self, max_model_len: int) -> int:
        return self.long_prefill_token_threshold or int(_LONG_SHARE * max_model_len)


class SchedulingKeys(OptionGroup):
    ascend_scheduler_config: SchedulerOptions = SchedulerOptions()
    returns_preempted: Annotated[bool, Only(f"scheduler_config.{RECOMPUTE_KEY}", RECOMPUTE_KEY)] = (
        False
    )
    """A [decode server](disaggregation.md) returns a preempted request to the proxy."""
    balances_dp: Annotated[
        bool, Only(f"scheduler_config.{BALANCE_KEY}", BALANCE_KEY, "VLLM_ASCEND_BALANCE_SCHEDULING")
    ] = False
    """For an MoE model under DP: while one rank runs `--max-num-seqs` requests, no rank admits a
    new one. Fewer steps then hold a prefill, and first tokens come later."""


def balances_dp(config: VllmConfig) -> bool:
    """A server of disaggregated prefill is left out, since its waiting requests hold leases."""
    transfer = config.kv_transfer_config
    is_split = transfer is not None and transfer.kv_role in ("kv_producer", "kv_consumer")
    return SchedulingKeys.read(source_of(config)).balances_dp and not is_split


_OVERRIDABLE = sorted(_VLLM_FIELDS - {*_FROM_THE_MODEL, *SchedulerOptions.model_fields})
VLLM_KEYS = [f"{KEY}.{name}" for name in _OVERRIDABLE]


def _vllm_fields(config: VllmConfig) -> dict[str, Any]:
    values = zip(_OVERRIDABLE, map(source_of(config).get, VLLM_KEYS), strict=True)
    return {name: value for name, value in values if value is not None}


def apply_defaults(config: VllmConfig) -> None:
    """Writes `ascend_scheduler_config` into vLLM's `SchedulerConfig`."""
    options = SchedulerOptions.of(config)
    limits = config.scheduler_config
    if not options.enabled:
        return
    changes = {
        key: value for key, value in _vllm_fields(config).items() if key not in _READ_EARLIER
    }
    if options.is_prefill_first:
        changes.setdefault("watermark", limits.watermark or WATERMARK)
    else:
        if config.model_config.is_chunked_prefill_supported:
            changes["enable_chunked_prefill"] = True
        if options.long_prefill_token_threshold:
            changes["long_prefill_token_threshold"] = options.long_prefill_token_threshold
    _change(config, changes)
    if options.is_prefill_first and options.enable_pd_transfer:
        _change(config, {"max_num_seqs": max(limits.max_num_seqs, options.decode_max_num_seqs)})


def _change(config: VllmConfig, changes: dict[str, Any]) -> None:
    limits = config.scheduler_config
    values = {name: getattr(limits, name) for name in _VLLM_FIELDS}
    if values | changes == values:
        return
    if limits.encoder_cache_size == limits.max_num_batched_tokens:  # the default; recompute it
        values["encoder_cache_size"] = None
    try:  # build a new config, so that vLLM's checks run
        checked = SchedulerConfig(
            max_model_len=config.model_config.max_model_len,
            is_encoder_decoder=config.model_config.is_encoder_decoder,
            **values | changes,
        )
    except ValidationError as error:
        raise LaunchError("\n".join(explain(error, _NAME))) from None
    for field in dataclasses.fields(checked):
        setattr(limits, field.name, getattr(checked, field.name))


def problems(config: VllmConfig, chip: object) -> Iterator[str]:
    options = SchedulerOptions.of(config)
    limits = config.scheduler_config
    for key in _READ_EARLIER if options.enabled else ():
        if key in _vllm_fields(config):
            yield (
                f"{_NAME}.{key} cannot be set here, because vLLM has already acted on that "
                f"setting. Use vLLM's --{key.replace('_', '-')} instead."
            )
    if not options.is_prefill_first:
        return
    if limits.policy != "fcfs":
        yield (
            f"{KEY} admits prompts in order of arrival, so the scheduling policy must be fcfs, not "
            f"{limits.policy}."
        )
    conflicts = {
        "--scheduler-cls": has_foreign_scheduler(config),
        "--cache-aware-admission-window": limits.cache_aware_admission_window,
        "--long-prefill-token-threshold": limits.long_prefill_token_threshold,
    }
    for flag, is_given in conflicts.items():
        if is_given:
            yield (
                f"{flag} cannot be used with {KEY}, which has its own rules for scheduling "
                "prompts. Remove one of them."
            )


def options_without_effect(config: VllmConfig) -> Iterator[tuple[str, str]]:
    options = SchedulerOptions.of(config)
    keys: dict[str, str] = {}
    given = {key for key, value in (dict(options) | _vllm_fields(config)).items() if value}
    if not options.enabled:
        keys |= dict.fromkeys(sorted(given), ' It needs "enabled": true.')
    elif not options.is_prefill_first:
        ours = {"enable_pd_transfer", "decode_max_num_seqs", "max_long_partial_prefills"}
        keys |= dict.fromkeys(
            sorted(given & ours),
            " With chunked prefill, vLLM schedules requests and the prefill-first scheduler is "
            "off.",
        )
    else:
        for key, needed in (
            ("decode_max_num_seqs", "enable_pd_transfer"),
            ("long_prefill_token_threshold", "max_long_partial_prefills"),
        ):
            if key in given and needed not in given:
                keys[key] = f" It needs {needed}."
        limits = config.scheduler_config
        if limits.pp_microbatch_min_tokens not in (0, SchedulerConfig.pp_microbatch_min_tokens):
            yield "--pp-microbatch-min-tokens", f" {KEY} does not split prompts into microbatches."
        if not limits.scheduler_reserve_full_isl:
            yield (
                "--no-scheduler-reserve-full-isl",
                f" {KEY} admits a prompt only if all of its blocks fit.",
            )
    yield from ((f"{_NAME}.{key}", remark) for key, remark in keys.items())
    step_together = config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe
    is_asked_for = SchedulingKeys.read(source_of(config)).balances_dp
    if is_asked_for and not (step_together and balances_dp(config)):
        yield (
            f"--additional-config {BALANCE_KEY}",
            " It needs an MoE model under DP, on a server that both prefills and decodes.",
        )


def has_foreign_scheduler(config: VllmConfig) -> bool:
    return config.scheduler_config.scheduler_cls not in (None, *_PREFILL_FIRST)


class CannSchedulerConfig(SchedulerConfig):
    """A `SchedulerConfig` that mixes the plugin's scheduler into whichever class vLLM, the model or
    the user has chosen."""

    def get_scheduler_cls(self) -> Any:
        if self.scheduler_cls in _PREFILL_FIRST:
            return resolve_obj_by_qualname(str(self.scheduler_cls))
        chosen = super().get_scheduler_cls()
        ours = resolve_obj_by_qualname(_SCHEDULER)
        if issubclass(chosen, ours):
            return chosen
        if not issubclass(chosen, resolve_obj_by_qualname(_VLLM_SCHEDULER)):
            raise LaunchError(
                f"--scheduler-cls {chosen.__name__} must be a subclass of vLLM's Scheduler, which "
                "the plugin extends to keep the KV cache consistent with the weights. Derive "
                f"{chosen.__name__} from Scheduler."
            )
        return type(chosen.__name__, (ours, chosen), {"__module__": ours.__module__})


def choose_scheduler(config: VllmConfig) -> None:
    limits = config.scheduler_config
    limits.__class__ = CannSchedulerConfig  # EngineArgs always builds a plain SchedulerConfig
    if SchedulerOptions.of(config).is_prefill_first:
        limits.scheduler_cls = _PREFILL_FIRST[bool(limits.async_scheduling)]
