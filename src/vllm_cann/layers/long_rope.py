"""LongRoPE that chooses the short or the long factors for each request by its length.

vLLM chooses one set for the whole server. Here the table has the rows for the short factors,
followed by those for the long factors. A long request's positions are offset past the short rows,
so both kinds of request can share a batch and a graph.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.config import ModelConfig
from vllm.model_executor.layers.rotary_embedding import Phi3LongRoPEScaledRotaryEmbedding

from vllm_cann.config.rope import cannot_switch_factors, long_rope_threshold
from vllm_cann.device import current_backend
from vllm_cann.errors import LaunchError


class LongRope(nn.Module):
    """The replacement for the LongRoPE layer of vLLM's native models."""

    cos_sin_cache: Tensor

    def __init__(self, rope: Phi3LongRoPEScaledRotaryEmbedding, config: ModelConfig) -> None:
        super().__init__()
        self.head_size = rope.head_size
        parameters = config.hf_text_config.rope_parameters
        threshold = long_rope_threshold(config)
        scale = _attention_factor(parameters, rope)
        short_rows = threshold or config.max_model_len
        parts = [_rows(rope, short_rows, rope.short_factor, parameters.get("short_mscale", scale))]
        if threshold:
            long_scale = parameters.get("long_mscale", scale)
            parts.append(_rows(rope, config.max_model_len, rope.long_factor, long_scale))
        table = torch.cat(parts).to(rope.get_buffer("long_short_cos_sin_cache").dtype)
        self.register_buffer("cos_sin_cache", table.to(current_backend().device), persistent=False)

    def forward(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        flat_query, flat_key = (x.reshape(positions.numel(), -1) for x in (query, key))
        new_query, new_key = current_backend().rope(
            positions.flatten(), flat_query, flat_key, self.head_size, self.cos_sin_cache, True
        )
        return new_query.view(query.shape), new_key.view(key.shape)


class TransformersLongRope(nn.Module):
    """The replacement for the module that gives a transformers model its cosines and sines."""

    cos: Tensor
    sin: Tensor

    def __init__(self, rope: Any, config: ModelConfig, threshold: int) -> None:
        super().__init__()
        dtype: Any = config.dtype
        with torch.device("cpu"):
            fresh = type(rope)(rope.config)  # vLLM has fixed the factors of `rope` to one set
            like = torch.zeros(1, dtype=dtype)
            short = fresh(like, torch.arange(threshold)[None])
            long = fresh(like, torch.arange(config.max_model_len)[None])
        if not isinstance(short, tuple):  # some models return complex numbers
            raise LaunchError(cannot_switch_factors(config))
        for at, name in enumerate(("cos", "sin")):
            table = torch.cat([short[at][0], long[at][0]])
            self.register_buffer(name, table.to(current_backend().device), persistent=False)

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        cos = functional.embedding(position_ids, self.cos)
        sin = functional.embedding(position_ids, self.sin)
        return cos, sin


def replace_long_ropes(model: nn.Module, config: ModelConfig) -> None:
    threshold = long_rope_threshold(config)
    replacements: dict[nn.Module, nn.Module] = {}
    for layer in model.modules():
        if isinstance(layer, Phi3LongRoPEScaledRotaryEmbedding):
            replacements[layer] = LongRope(layer, config)
        elif threshold and _is_transformers_long_rope(layer):
            replacements[layer] = TransformersLongRope(layer, config, threshold)
    if threshold and not replacements:
        raise LaunchError(cannot_switch_factors(config))
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if layer in replacements:
            model.set_submodule(name, replacements[layer])


def _is_transformers_long_rope(layer: Any) -> bool:
    if not hasattr(layer, "original_inv_freq"):
        return False
    return bool(layer.config.rope_parameters.get("rope_type") == "longrope")


def _attention_factor(parameters: dict[str, Any], rope: Phi3LongRoPEScaledRotaryEmbedding) -> float:
    """The attention factor as transformers computes it.

    vLLM ignores both `attention_factor` and `factor`.
    """
    if (given := parameters.get("attention_factor")) is not None:
        return float(given)
    original = rope.original_max_position_embeddings
    factor = parameters.get("factor") or rope.max_position_embeddings / original
    return math.sqrt(1 + math.log(max(factor, 1), original))


def _rows(
    rope: Phi3LongRoPEScaledRotaryEmbedding, count: int, factors: list[float], scale: float
) -> Tensor:
    with torch.device("cpu"):
        exponents = torch.arange(0, rope.rotary_dim, 2, dtype=torch.float32) / rope.rotary_dim
        wavelengths = torch.tensor(factors, dtype=torch.float32) * rope.base**exponents
        angles = torch.outer(torch.arange(count, dtype=torch.float32), 1 / wavelengths)
    return torch.cat([angles.cos(), angles.sin()], 1) * scale
