"""Checking that a model fits in memory, and choosing the size of its KV cache."""

import copy
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
from vllm.v1.core.single_type_kv_cache_manager import CrossAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, MambaSpec

from vllm_cann.config import sparse
from vllm_cann.config.parallel import ranks_on_host
from vllm_cann.errors import LaunchError
from vllm_cann.hardware import Memory, host_memory
from vllm_cann.quantization.config import CannQuantConfig
from vllm_cann.quantization.linear import packed_bytes
from vllm_cann.quantization.online import OnlineQuantConfig

# In host memory, the default cache is at most this fraction, or one full-length request if larger.
DEFAULT_CACHE_SHARE = 1 / 8


@dataclass(frozen=True)
class BlockUse:
    """How many blocks a request takes from the pool that all KV cache groups share."""

    # For each group that grows with the request, its tokens in a block, in units of `block_size`.
    growing: tuple[int, ...] = (1,)
    fixed_blocks: int = 0  # for Mamba states, sliding windows and cross-attention, at any length
    state_blocks: int = 0  # those of `fixed_blocks` that are for Mamba states

    def blocks(self, config: VllmConfig) -> int:
        """The blocks of a request of `max_model_len` tokens."""
        grown = cdiv(config.model_config.max_model_len, config.cache_config.block_size)
        return sum(cdiv(grown, scale) for scale in self.growing) + self.fixed_blocks

    def longest(self, config: VllmConfig, blocks: int) -> int:
        """The longest request that fits in `blocks`, or at most 0 if no length does."""
        if not self.growing:
            return 0
        unit = math.lcm(*self.growing)
        grown = (blocks - self.fixed_blocks) // sum(unit // scale for scale in self.growing) * unit
        return grown * config.cache_config.block_size


_ONE_GROUP = BlockUse()


@dataclass(frozen=True)
class MemoryUse:
    """The device memory in use besides the KV cache, in bytes."""

    weights: int
    activations: int = 0  # of the largest step
    graphs: int = 0
    other: int = 0  # masks, tables, and the allocations of CANN and HCCL


def block_use(config: VllmConfig, layers: dict[str, KVCacheLayerConfig]) -> tuple[int, BlockUse]:
    """The bytes of one block and the blocks per request, after vLLM has grouped these layers."""
    groups = get_global_kv_cache_groups(config, [layers])
    growing: tuple[int, ...] = ()
    fixed = states = 0
    for group in groups:
        most = group.max_allocated_blocks_per_request(config)
        is_state = any(isinstance(spec, MambaSpec) for spec in group.kv_cache_specs.values())
        states += most * is_state
        is_cross = issubclass(group.manager_cls, CrossAttentionManager)
        if is_state or is_cross or most < cdiv(config.model_config.max_model_len, group.block_size):
            fixed += most
        else:
            growing += (max(1, group.block_size // config.cache_config.block_size),)
    block_bytes = max((group.page_size_bytes for group in groups), default=0)
    return block_bytes, BlockUse(growing, fixed, states)


def largest_key_block(config: VllmConfig, layers: dict[str, KVCacheLayerConfig]) -> int:
    """The most elements that any layer's keys have in a block, once the layers are grouped."""
    groups = get_global_kv_cache_groups(config, [layers])
    specs = (spec for group in groups for spec in group.kv_cache_specs.values())
    attention = (spec for spec in specs if isinstance(spec, AttentionSpec))
    return max((x.block_size * x.num_kv_heads * x.head_size for x in attention), default=1)


def share_of_host(config: VllmConfig) -> Memory:
    """One rank's equal share of the host's memory."""
    host = host_memory()
    ranks = ranks_on_host(config)
    return Memory(host.total // ranks, host.free // ranks)


def weight_bytes(*models: torch.nn.Module | None) -> int:
    """The bytes of these models' weights. Shared weights are counted once."""
    together = torch.nn.ModuleList(model for model in models if model is not None)
    return sum(weight.nbytes for weight in together.parameters()) + packed_bytes(together)


def spreading_hint(config: VllmConfig) -> str:
    experts = ", --data-parallel-size" if config.model_config.is_moe else ""
    return f"raise --tensor-parallel-size{experts} or --pipeline-parallel-size"


def _smaller_weights_flag(config: VllmConfig) -> str | None:
    """A flag that would shrink the weights, or None if they are served quantized already.

    An FP8 checkpoint is not served quantized.
    """
    if isinstance(config.quant_config, CannQuantConfig) and config.quant_config.schemes():
        return None
    is_wide = config.model_config.dtype == torch.float32
    return "--dtype bfloat16" if is_wide else "--quantization w8a8"


def check_fit(config: VllmConfig, memory: Memory, is_dedicated: bool = False) -> None:
    """Refuse a launch that cannot fit, from its config alone, before any weight is downloaded."""
    if config.is_mm_encoder_only:  # it loads only the encoder, and has no KV cache
        return
    model = config.model_config
    quant_config = config.quant_config if isinstance(config.quant_config, CannQuantConfig) else None
    parallel = config.parallel_config
    weights = _weight_bytes(model, quant_config, parallel.data_parallel_size if model.is_moe else 1)
    weights //= parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    if weights > memory.free:
        hint = f"Use {smaller}, choose" if (smaller := _smaller_weights_flag(config)) else "Choose"
        each = " on each rank" if parallel.world_size_across_dp > 1 else ""
        last = spreading_hint(config) if is_dedicated else "free some memory"
        raise LaunchError(
            f"The weights of {model.model} take {_gib(weights)}{each}, and {_gib(memory.free)} of "
            f"memory is free. {hint} a smaller model, or {last}."
        )
    if block_bytes := _plain_block_bytes(config, quant_config):
        left = Memory(memory.total, memory.free - weights)
        kv_cache_bytes(config, block_bytes, weights, left, is_dedicated=is_dedicated)


def kv_cache_bytes(
    config: VllmConfig,
    block_bytes: int,
    weights: int,
    memory: Memory,
    activations: int | None = None,
    is_dedicated: bool = False,
    use: BlockUse = _ONE_GROUP,
) -> int:
    """The size of the KV cache, given the memory that is free once the weights are loaded.

    Activations are estimated unless given. By default the cache fills a device's dedicated memory.
    """
    if not block_bytes:
        return 0
    model = config.model_config
    cache = config.cache_config
    one_request = one_request_bytes(config, block_bytes, use)
    activations = _activation_bytes(config) if activations is None else activations
    available = memory.free - activations
    share = int(cache.resolved_gpu_memory_utilization * memory.total) - weights - activations

    flag: str | None
    if cache.num_gpu_blocks_override is not None:
        flag = "--num-gpu-blocks-override"
        size = cache.num_gpu_blocks_override * block_bytes
    elif cache.kv_cache_memory_bytes:
        flag = "--kv-cache-memory-bytes"
        size = cache.kv_cache_memory_bytes
    elif cache.gpu_memory_utilization is not None:
        flag = "--gpu-memory-utilization"
        size = share
    elif is_dedicated:
        reserved = int((1 - cache.resolved_gpu_memory_utilization) * memory.total)
        # Memory used by the driver or by other processes reduces the cache, not the reserve.
        size = min(share, available - reserved)
        flag = "--gpu-memory-utilization" if size == share else None
    else:
        all_requests = (config.scheduler_config.max_num_seqs * use.blocks(config) + 1) * block_bytes
        wanted = max(one_request, min(all_requests, int(DEFAULT_CACHE_SHARE * memory.total)))
        flag = None
        size = min(wanted, available)

    others = f"weights of {_gib(weights)} and activations of {_gib(activations)}"
    if flag and size > available:
        raise LaunchError(
            f"{flag} asks for a KV cache of {_gib(size)}, but {others} leave "
            f"{_gib(size - available)} less than that free. Lower it, or remove it."
        )
    longest = use.longest(config, size // block_bytes - 1)
    vllm_fits_length = model.original_max_model_len == -1 and longest > 0
    if size < one_request and not vllm_fits_length:
        fixes = [f"set --max-model-len {longest}"] if longest > 0 else []
        fixes += [f"raise {flag}"] if flag and available >= one_request else []
        if not flag or available < one_request:
            fixes += _ways_to_free_memory(config, is_dedicated, activations > weights / 4)
        raise LaunchError(
            f"One request of {model.max_model_len} tokens needs a KV cache of {_gib(one_request)}, "
            f"and there is {_gib(size)} for it beside {others}. To mend it, {', or '.join(fixes)}."
        )
    return size


def _ways_to_free_memory(config: VllmConfig, is_dedicated: bool, is_step_large: bool) -> list[str]:
    ways = ["lower --max-num-batched-tokens and --max-num-seqs"] if is_step_large else []
    ways += [f"use {smaller}"] if (smaller := _smaller_weights_flag(config)) else []
    return [*ways, spreading_hint(config) if is_dedicated else "free memory"]


def one_request_bytes(config: VllmConfig, block_bytes: int, use: BlockUse = _ONE_GROUP) -> int:
    """The smallest KV cache that serves a full-length request, plus vLLM's reserved null block."""
    return (use.blocks(config) + 1) * block_bytes


def multimodal_bytes(config: VllmConfig) -> int:
    """An estimate of the encoders' activations in one step, plus the encoder cache."""
    model = config.model_config
    scheduler = config.scheduler_config
    if not model.supports_multimodal_inputs:
        return 0
    vision_config = getattr(model.hf_config, "vision_config", None)
    # Neighbouring patches are merged into one token.
    side = (
        _size(vision_config, "spatial_merge_size", "pooling_kernel_size")
        or _size(model.hf_config, "scale_factor")
        or 1
    )
    hidden = _size(vision_config, "embed_dim", "hidden_size")
    patch = 3 * (_size(vision_config, "intermediate_size") or 4 * hidden) + 8 * hidden
    results = (scheduler.encoder_cache_size or 0) * model.get_hidden_size()
    token = max(side**2 * patch, _audio_token_values(model.hf_config))
    return (scheduler.max_num_encoder_input_tokens * token + results) * _itemsize(model)


def _audio_token_values(hf_config: object) -> int:
    """The activations of an audio encoder for each token that it gives, or 0 if there is none."""
    towers = (getattr(hf_config, name, None) for name in ("audio_config", "encoder_config"))
    tower = next(filter(None, towers), hf_config)
    if not (bins := _size(tower, "num_mel_bins")):
        return 0
    # A token is 8 frames. The first convolution halves them and the bins, and is then activated.
    channels = _size(tower, "downsample_hidden_size", "subsampling_conv_channels")
    convolved = 2 * channels * 4 * bins // 2
    inner = _size(tower, "encoder_ffn_dim", "intermediate_size")
    return max(convolved, 3 * inner + 8 * _size(tower, "d_model", "hidden_size"))


def _plain_block_bytes(config: VllmConfig, quant_config: CannQuantConfig | None) -> int:
    """The bytes of a block, or 0 if there is no cache or its groups depend on the built layers."""
    model = config.model_config
    parallel = config.parallel_config
    has_window = (model.get_sliding_window() or model.max_model_len) < model.max_model_len
    if model.attn_type != "decoder" or model.is_hybrid or has_window:
        return 0
    if sparse.is_sparse(model):
        return sparse.token_bytes(config) * config.cache_config.block_size
    layers = model.get_num_layers(parallel)
    width = model.get_num_kv_heads(parallel) * model.get_head_size()
    width *= 1 if model.use_mla else 2  # one latent, or a key and a value
    quantized_layers = min(layers, len(quant_config.kv_cache_scales())) if quant_config else 0
    token_bytes = width * (quantized_layers + (layers - quantized_layers) * _itemsize(model))
    return token_bytes * config.cache_config.block_size


def _weight_bytes(model: ModelConfig, quant_config: CannQuantConfig | None, dp_size: int) -> int:
    """The estimated weight bytes of one DP rank, which stores only its part of the experts."""
    try:
        shapes = _on_meta(model)
    except Exception:  # transformers cannot build the model, so use the size of any local files
        size = sum(path.stat().st_size for path in Path(model.model).glob("*.safetensors"))
        size //= dp_size
        return (
            size * quant_config.scheme.bits // 16
            if isinstance(quant_config, OnlineQuantConfig)
            else size
        )
    bits = 0
    float_bits = 8 * _itemsize(model)
    fewest_bits = (
        min([float_bits, *(scheme.bits for scheme in quant_config.schemes())])
        if quant_config
        else 0
    )
    is_renamed = model.is_multimodal_model or model.runner_type == "pooling"
    for name, weight in shapes.named_parameters():
        module = name.removesuffix(".weight")
        is_linear = module != name and isinstance(shapes.get_submodule(module), torch.nn.Linear)
        count = weight.numel() // (dp_size if ".experts." in name else 1)
        if quant_config and (weight.dim() == 3 or (is_linear and is_renamed)):
            # The scheme is unknown for stacked experts and renamed modules. Assume the fewest bits,
            # so that a model that may fit is never refused.
            bits += count * fewest_bits
        else:
            scheme = quant_config.scheme_of(module) if quant_config and is_linear else None
            bits += count * (scheme.bits if scheme else float_bits)
    is_tied = getattr(model.hf_config, "tie_word_embeddings", False)
    if (
        is_tied
        and isinstance(quant_config, OnlineQuantConfig)
        and quant_config.head_scheme("lm_head")
    ):
        # The quantized LM head's own copy.
        bits += 8 * model.get_vocab_size() * model.get_hidden_size()
    return bits // 8


def _on_meta(model: ModelConfig) -> torch.nn.Module:
    import transformers

    config = copy.deepcopy(model.hf_config)
    auto_class: Any = transformers.AutoModelForCausalLM
    if model.is_multimodal_model:
        auto_class = transformers.AutoModelForImageTextToText
    elif model.runner_type == "pooling":
        auto_class = transformers.AutoModel
    with torch.device("meta"):
        shapes: torch.nn.Module = auto_class.from_config(
            config, trust_remote_code=model.trust_remote_code
        )
    return shapes


def _activation_bytes(config: VllmConfig) -> int:
    """An upper bound on a step's activations: a layer's widest tensors, and 3 copies of logits."""
    model = config.model_config
    scheduler = config.scheduler_config
    text = model.hf_text_config
    hidden = model.get_hidden_size()
    dense = _size(text, "intermediate_size") or 4 * hidden
    expert = _size(text, "moe_intermediate_size") or dense
    latent_heads = model.get_num_attention_heads(config.parallel_config) * model.use_mla
    widest = max(
        3 * dense,
        _size(text, "num_experts_per_tok") * (3 * expert + 2 * hidden),
        3 * latent_heads * model.get_head_size(),  # queries, absorbed queries and outputs
        # A Mamba layer is twice the hidden size.
        8 * hidden * (model.is_hybrid or model.is_attention_free),
    )
    layer = scheduler.max_num_batched_tokens * (widest + 8 * hidden) * _itemsize(model)
    rows = scheduler.max_num_seqs if model.runner_type == "generate" else 0
    return int(layer + 3 * rows * model.get_vocab_size() * 4) + multimodal_bytes(config)


def _size(config: object, *names: str) -> int:
    """The first of these attributes of `config` that is an integer, or 0."""
    sizes = (getattr(config, name, None) for name in names)
    return next((size for size in sizes if isinstance(size, int)), 0)


def _itemsize(model: ModelConfig) -> int:
    assert isinstance(model.dtype, torch.dtype)
    return model.dtype.itemsize


def _gib(size: int) -> str:
    size = max(size, 0)
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
