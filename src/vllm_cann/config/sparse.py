"""The options of sparse attention, and the launches of it that are refused."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.config.cache import register_kv_cache_dtype
from vllm.distributed.utils import get_pp_indices
from vllm.v1.kv_cache_interface import KVQuantMode

from vllm_cann.config.ascend import AscendOptions
from vllm_cann.config.naming import architecture_of
from vllm_cann.config.options import OptionGroup, given_keys, source_of
from vllm_cann.hardware import Chip
from vllm_cann.hardware.mla import SIZE_KEYS, IndexerShape, MLAShape
from vllm_cann.ops.indexer import indexer_parts
from vllm_cann.ops.kv_cache import CachePart
from vllm_cann.ops.mla import VALUES_PER_SCALE, mla_parts

_GLM = "GlmMoeDsaForCausalLM"
_SERVED = "DeepseekV32ForCausalLM", "DeepseekV3ForCausalLM", "Dots3NoteForCausalLM", _GLM
_INDEXER_FLAG = "--attention-config indexer_kv_dtype"


class SparseOptions(OptionGroup):
    enable_sparse_sfa_c8: bool = False
    """Caches the latents of [sparse attention](models/sparse.md#int8-caches) in int8, as
    `--kv-cache-dtype int8` does."""
    enable_sparse_li_c8: bool = False
    """Caches the keys of sparse attention's indexer in int8, as `--attention-config
    '{"indexer_kv_dtype": "int8"}'` does."""

    @classmethod
    def of(cls, config: VllmConfig) -> "SparseOptions":
        return cls.read(source_of(config))

    def cache_parts(
        self, shape: MLAShape, indexer: IndexerShape | None, dtype: torch.dtype
    ) -> list[CachePart]:
        """The parts of a sparse layer's cache. A layer that shares indices has no indexer."""
        parts = mla_parts(shape, dtype, self.enable_sparse_sfa_c8)
        if indexer is not None:
            stored = torch.int8 if self.enable_sparse_li_c8 else dtype
            parts += indexer_parts(indexer.index_head_dim, stored)
        return parts


class _Int8Cache:
    """vllm-ascend's value for `--kv-cache-dtype`, which vLLM does not know by itself."""

    name = "int8"

    def torch_dtype(self) -> torch.dtype:
        return torch.int8

    def quant_mode(self) -> KVQuantMode:
        return KVQuantMode.CUSTOM


def register() -> None:
    register_kv_cache_dtype(_Int8Cache.name)(_Int8Cache)


def is_sparse(model: ModelConfig) -> bool:
    """Whether the model has sparse attention of the kind that is served."""
    return hasattr(model.hf_text_config, "index_topk") and architecture_of(model) in _SERVED


def token_bytes(config: VllmConfig) -> int:
    """The cache of one token, over the layers of this pipeline stage."""
    model: Any = config.model_config
    shape, indexer = _shapes(config)
    options = SparseOptions.of(config)
    sharing = _sharing_layers(model)
    return sum(
        part.block_bytes(1)
        for layer in range(*model.get_layers_start_end_indices(config.parallel_config))
        for part in options.cache_parts(shape, None if layer in sharing else indexer, model.dtype)
    )


def _shapes(config: VllmConfig) -> tuple[MLAShape, IndexerShape]:
    text = config.model_config.hf_text_config
    heads = config.model_config.get_num_attention_heads(config.parallel_config)
    shape = MLAShape(heads, *(getattr(text, key, None) or 0 for key in SIZE_KEYS))
    return shape, IndexerShape(*(getattr(text, key, 0) for key in IndexerShape._fields))


def _sharing_layers(model: ModelConfig) -> set[int]:
    """The layers that have no indexer, and use the indices of the layer before them."""
    from vllm.model_executor.models.utils import compute_skip_topk_layers

    return compute_skip_topk_layers(model.hf_text_config)


def apply_defaults(config: VllmConfig) -> None:
    """Move vLLM's flags for int8 caches to the options, and complete the model's config."""
    if not is_sparse(model := config.model_config):
        return
    keys = given_keys(config)
    if config.cache_config.cache_dtype == _Int8Cache.name:
        config.cache_config.cache_dtype = "auto"  # or a dense draft model would get it too
        keys["enable_sparse_sfa_c8"] = True
    if config.attention_config.indexer_kv_dtype == _Int8Cache.name:
        keys["enable_sparse_li_c8"] = True
    if keys != given_keys(config):
        config.additional_config = keys
    text = model.hf_text_config
    _agree_on_sharing(model)
    # GLM's indexer has interleaved rope, but vLLM uses it only if this key says so.
    if architecture_of(model) == _GLM and not hasattr(text, "indexer_rope_interleave"):
        text.indexer_rope_interleave = True
        if (drafts := config.speculative_config) and drafts.method == "mtp":
            drafts.draft_model_config.hf_text_config.indexer_rope_interleave = True


def _agree_on_sharing(model: ModelConfig) -> None:
    """transformers reads `indexer_types`, and derives it before `--hf-overrides` is applied. vLLM's
    model reads only the pattern, or without one the frequency and its offset."""
    text = model.hf_text_config
    if not (kinds := getattr(text, "indexer_types", None)):
        return
    overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else {}
    if overrides.keys() & {"index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"}:
        text.index_topk_pattern = overrides.get("index_topk_pattern")
    else:
        text.index_topk_pattern = "".join("S" if kind == "shared" else "F" for kind in kinds)
    text.indexer_types = None


def problems(config: VllmConfig, chip: Chip | None) -> Iterator[str]:
    model = config.model_config
    name = architecture_of(model)
    if not is_sparse(model):
        if _has_other_sparse_attention(model.hf_text_config):
            yield (
                f"{name} uses a kind of sparse attention that is not supported. Serve another "
                "model, such as DeepSeek-V3.2 or GLM-5."
            )
        return
    shape, indexer = _shapes(config)
    options = SparseOptions.of(config)
    problem = indexer.problem_on(chip, options.enable_sparse_li_c8) or shape.problem_on(chip, True)
    if not problem and indexer.index_head_dim < shape.qk_rope_head_dim:
        problem = "index_head_dim is below qk_rope_head_dim"
    if not problem and not getattr(model.hf_text_config, "q_lora_rank", None):
        problem = "its indexer needs a q_lora_rank"
    if problem:
        yield f"{name} cannot run here: {problem}. Serve another model."
        return
    if not model.use_mla or model.using_transformers_backend():
        yield (
            f"{name} has sparse attention only with vLLM's own MLA model. Unset VLLM_MLA_DISABLE, "
            "and remove --model-impl."
        )
    if options.enable_sparse_sfa_c8 and shape.kv_lora_rank % VALUES_PER_SCALE:
        yield (
            f"An int8 cache needs a kv_lora_rank that is a multiple of {VALUES_PER_SCALE}. Remove "
            "--kv-cache-dtype and enable_sparse_sfa_c8."
        )
    if (dtype := config.attention_config.indexer_kv_dtype) not in ("auto", "bf16", "int8"):
        yield f"{_INDEXER_FLAG} {dtype} is not supported. Use auto or int8."
    if chip is not None and AscendOptions.of(config).torchair.uses_ge:
        yield (
            'torchair_graph_config.mode "max-autotune" does not support sparse attention. Remove '
            '"mode", to use npugraph_ex.'
        )
    yield from _sharing_problems(config)


def _has_other_sparse_attention(text: Any) -> bool:
    kinds = getattr(text, "layer_types", None) or ()
    return getattr(text, "index_topk", None) is not None or "minimax_m3_sparse" in kinds


def _sharing_problems(config: VllmConfig) -> Iterator[str]:
    model = config.model_config
    name = architecture_of(model)
    try:
        sharing = _sharing_layers(model)
    except ValueError as error:
        yield f"The config.json of {name} is wrong: {error}"
        return
    if 0 in sharing:
        yield f"The first layer of {name} shares indices, but none precedes it. Fix config.json."
        return
    layers = model.get_total_num_hidden_layers()
    stages = config.parallel_config.pipeline_parallel_size
    starts = [get_pp_indices(layers, stage, stages)[0] for stage in range(stages)]
    if split := sharing.intersection(starts):
        owners = sorted({*range(layers)} - sharing)
        nearest = sorted({min(owners, key=lambda at: abs(at - start)) for start in starts})
        partition = ",".join(str(end - start) for start, end in pairwise([*nearest, layers]))
        fix = f"Set VLLM_PP_LAYER_PARTITION={partition}"
        yield (
            f"A pipeline stage would start at layer {min(split)} of {name}, which shares the "
            "indices of an earlier layer. Indices are not sent between stages. "
            f"{fix if len(nearest) == stages else 'Lower --pipeline-parallel-size'}."
        )


def options_without_effect(config: VllmConfig) -> Iterator[tuple[str, str]]:
    source = source_of(config)
    if not is_sparse(config.model_config):
        names = [source.label(name) for name, is_set in SparseOptions.of(config) if is_set]
        names += [_INDEXER_FLAG] * (config.attention_config.indexer_kv_dtype != "auto")
        yield from ((name, " The model has no sparse attention.") for name in names)
        return
    if SparseOptions.of(config).enable_sparse_sfa_c8 and AscendOptions.of(config).enable_mlapo:
        yield "enable_mlapo", " The fused prolog does not write an int8 cache."
    drafts = config.speculative_config
    if drafts and drafts.method == "mtp" and drafts.num_speculative_tokens > 1:
        key = "index_share_for_mtp_iteration"
        if getattr(drafts.draft_model_config.hf_config, key, False):
            yield key, " Each draft token selects its own context."
