"""Norms, rope, SwiGLU and the output head. Importing this registers them with vLLM."""

from functools import partial

from torch import Tensor
from vllm import ir
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.rotary_embedding import (
    DynamicNTKScalingRotaryEmbedding,
    RotaryEmbedding,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_cann.device import current_backend
from vllm_cann.distributed.finegrained_tp import FineGrainedTPLMHead
from vllm_cann.model_loader.packing import PackedEmbeddingMethod
from vllm_cann.quantization.linear import QuantizedLinearMethod


def _norm_is_whole(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    return variance_size is None and (weight is None or weight.shape == x.shape[-1:])


def _sum_norm_is_whole(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    return _norm_is_whole(x, weight, epsilon, variance_size)


# These are registered on vLLM's IR operators, which its layers and their subclasses all call.
@ir.ops.rms_norm.register_impl("cann", supports_args=_norm_is_whole)
def _rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    return current_backend().rms_norm(x, weight, epsilon)


@ir.ops.fused_add_rms_norm.register_impl("cann", supports_args=_sum_norm_is_whole)
def _add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    return current_backend().add_rms_norm(x, x_residual, weight, epsilon)


# This may overwrite its inputs, as vLLM's rope layers do on a GPU.
@ir.ops.rotary_embedding.register_impl("cann")
def _rope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    flat_query, flat_key = (x.reshape(positions.numel(), -1) for x in (query, key))
    new_query, new_key = current_backend().rope(
        positions.flatten(), flat_query, flat_key, head_size, cos_sin_cache, is_neox
    )
    return new_query.view(query.shape), new_key.view(key.shape)


@DynamicNTKScalingRotaryEmbedding.register_oot
class CannDynamicNTKRope(DynamicNTKScalingRotaryEmbedding):
    """Up to the trained length, beyond which a launch is refused, dynamic NTK scales nothing.
    vLLM would scale every request by the size of its table."""

    def _compute_cos_sin_cache(self) -> Tensor:
        return RotaryEmbedding._compute_cos_sin_cache(self)


@SiluAndMul.register_oot
class CannSiluAndMul(SiluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        return current_backend().swiglu(x)


@LogitsProcessor.register_oot
class CannLogitsProcessor(LogitsProcessor):
    """Gives logits in float32: in bfloat16 the likeliest ones would be up to 0.125 apart."""

    def _get_logits(
        self,
        hidden_states: Tensor,
        lm_head: VocabParallelEmbedding,
        embedding_bias: Tensor | None,
        skip_gather: bool = False,
    ) -> Tensor | None:
        if not (isinstance(lm_head, FineGrainedTPLMHead) and lm_head.part):
            return super()._get_logits(hidden_states, lm_head, embedding_bias, skip_gather)
        multiply = partial(self._apply_head, lm_head, embedding_bias=embedding_bias)
        return lm_head.logits_by(multiply, hidden_states)[:, : self.org_vocab_size]

    def _apply_head(
        self, lm_head: VocabParallelEmbedding, hidden_states: Tensor, embedding_bias: Tensor | None
    ) -> Tensor:
        method = lm_head.quant_method
        assert isinstance(method, PackedEmbeddingMethod | QuantizedLinearMethod)
        logits = method.logits(lm_head, hidden_states, embedding_bias)
        if adapt := getattr(lm_head, "adapt_logits", None):  # LoRA
            adapt(logits, hidden_states)
        return logits
