"""Checks `--speculative-config`, and finds its keys that have no effect."""

import sys
from collections.abc import Iterator
from typing import Any

from vllm.config import SpeculativeConfig, VllmConfig

from vllm_cann.config import dflash
from vllm_cann.config.mamba import has_mamba_layers, has_qwen_mtp
from vllm_cann.config.naming import architecture_of
from vllm_cann.hardware import Chip

METHODS_WITHOUT_MODEL = "ngram", "ngram_gpu", "suffix"
METHODS = *METHODS_WITHOUT_MODEL, "draft_model", "eagle", "eagle3", "mtp", *dflash.DFLASH_METHODS
MOST_DRAFTS = 15  # the chips' decode kernels take 16 tokens of a request
_REFUSED = (
    "num_speculative_tokens_per_batch_size",
    "enable_adaptive_verification",
    "prefill_context_kv_only",
    "parallel_drafting",
    "draft_lm_head_quantization",
    "speculator_options",
    "prefill_skip_draft_verification",
)
_WITHOUT_EFFECT = (
    "moe_backend",
    "attention_backend",
    "use_local_argmax_reduction",
    "draft_temperature_scale",
    "dspark_draft_topk",
)
_WITHOUT_EFFECT_IN_VLLM = "suffix_decoding_max_spec_factor", "suffix_decoding_min_token_prob"


def draft_max_positions(config: VllmConfig) -> int:
    """The number of positions that the draft model can encode.

    Later tokens all get its last position.
    """
    assert config.speculative_config is not None
    length = config.model_config.max_model_len
    return min(length, config.speculative_config.speculator_config.max_model_len or length)


def problems(config: VllmConfig, chip: Chip | None) -> Iterator[str]:
    if (options := config.speculative_config) is None:
        return
    model = config.model_config
    parallel = config.parallel_config
    if options.method not in METHODS:
        yield (
            f"--speculative-config method {options.method} is not supported. Use one of "
            f"{', '.join(METHODS)}."
        )
        return
    if model.runner_type == "pooling":
        yield (
            f"{architecture_of(model)} cannot take drafts: it is a pooling model. Remove "
            "--speculative-config."
        )
    if has_mamba_layers(model):
        yield from _hybrid_problems(config, options)
    if parallel.pipeline_parallel_size > 1 and config.scheduler_config.async_scheduling is False:
        yield "--speculative-config in a pipeline needs async scheduling. Add --async-scheduling."
    scheduler = config.scheduler_config
    width = 1 + options.num_speculative_tokens
    for flag, budget, minimum in (  # vLLM would never schedule a prompt's last token, which it pads
        (
            "batched",
            scheduler.max_num_batched_tokens,
            width + options.max_num_new_slots_for_drafting,
        ),
        ("scheduled", scheduler.max_num_scheduled_tokens, width),
    ):
        if budget and budget < minimum:
            yield (
                f"--max-num-{flag}-tokens {budget} is too small for a request and its draft "
                f"tokens. Give at least {minimum}."
            )
    yield from (f"--speculative-config {line}" for line in _key_problems(config, options))


def _hybrid_problems(config: VllmConfig, options: SpeculativeConfig) -> Iterator[str]:
    family = architecture_of(config.model_config)
    has_own_model = options.uses_target_hidden_states or options.method == "draft_model"
    if options.method == "mtp":
        if not has_qwen_mtp(config.model_config.hf_text_config):
            yield (
                f"The MTP layer of {family} is not supported. Among hybrid models, those of "
                'Qwen3-Next and Qwen3.5 are. Use "method": "ngram" in --speculative-config.'
            )
    # The stages must agree on a block's bytes, and only the last would know the drafter's cache.
    elif config.parallel_config.pipeline_parallel_size > 1 and has_own_model:
        yield (
            f"{family} has Mamba layers, so in a pipeline it cannot take drafts from "
            f"{options.method}. Remove --pipeline-parallel-size, or use mtp or ngram."
        )


def _key_problems(config: VllmConfig, options: SpeculativeConfig) -> Iterator[str]:
    if (count := options.num_speculative_tokens) > MOST_DRAFTS:
        yield f"num_speculative_tokens {count} is too many. Use at most {MOST_DRAFTS}."
    for key in _REFUSED:
        if getattr(options, key):
            yield f"{key} is not supported. Remove it."
    if (method := options.rejection_sample_method) != "standard":
        yield f"rejection_sample_method {method} is not supported. Remove it."
    if options.kv_cache_dtype not in (None, "auto"):
        yield f"kv_cache_dtype {options.kv_cache_dtype} is not supported. Remove it."
    if options.method == "mtp" and options.use_multi_module_mtp():
        yield "would use several MTP layers, which is not supported. Set num_speculative_tokens 1."
    ranks = config.parallel_config.tensor_parallel_size
    if options.draft_tensor_parallel_size not in (None, ranks):
        yield (
            f"draft_tensor_parallel_size must be the model's, {ranks}, as set by "
            "--tensor-parallel-size. Remove the key."
        )
    if options.method in dflash.DFLASH_METHODS:
        yield from dflash.problems(options)
    if options.method == "suffix" and config.model_config.get_vocab_size() > sys.maxunicode:
        yield f"method suffix takes a vocabulary of at most {sys.maxunicode} tokens. Use ngram."
    draft: Any = options.draft_model_config
    if options.method == "draft_model" and has_mamba_layers(draft):
        yield (
            f"model {architecture_of(draft)} has states in Mamba layers, which cannot be rolled "
            "back. Use another draft model."
        )


def options_without_effect(config: VllmConfig) -> Iterator[tuple[str, str]]:
    if (options := config.speculative_config) is None:
        return
    yield from ((f"--speculative-config {k}", "") for k in _WITHOUT_EFFECT if getattr(options, k))
    for key in _WITHOUT_EFFECT_IN_VLLM:
        if getattr(options, key) != getattr(SpeculativeConfig, key):
            yield f"--speculative-config {key}", ""
    if options.draft_sample_method != "greedy":
        yield (
            "--speculative-config draft_sample_method",
            " Draft tokens are always sampled greedily.",
        )
    if options.max_model_len is not None:
        yield "--speculative-config max_model_len", " Longer requests get draft tokens too."
