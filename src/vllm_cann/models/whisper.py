"""Whisper, with the layers that the back ends implement in place of plain torch ones."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models import whisper
from vllm.model_executor.models.utils import WeightsMapper

from vllm_cann.quantization.scheme import BIAS, SCALES, WEIGHT


def _with_quantized_key_biases(
    weights: Iterable[tuple[str, Tensor]],
) -> Iterator[tuple[str, Tensor]]:
    """Give each quantized `k_proj` that has no bias a zero one, as it is fused with layers that do.

    vLLM adds such biases too, but after all other tensors, when these layers are packed already.
    """
    quantized, biased = set(), set()
    for name, tensor in weights:
        module, _, leaf = name.rpartition(".")
        if module.endswith(".k_proj"):
            if leaf == WEIGHT and not tensor.is_floating_point():
                quantized.add(module)
            elif leaf == BIAS:
                biased.add(module)
            elif leaf == SCALES and module not in biased:  # a layer's scales come last
                yield f"{module}.{BIAS}", tensor.new_zeros(len(tensor), 1)
            elif leaf == "bias" and module in quantized:
                continue
        yield name, tensor


class WhisperForConditionalGeneration(whisper.WhisperForConditionalGeneration):
    hf_to_vllm_mapper = whisper.WhisperForConditionalGeneration.hf_to_vllm_mapper | WeightsMapper(
        weights_transforms=[_with_quantized_key_biases]
    )

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        config = self.config
        decoder: Any = self.model.decoder
        # torch's embedding could not read the table once the tied LM head has packed it.
        decoder.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.d_model)
        self.proj_out = self.proj_out.tie_weights(decoder.embed_tokens)
        # vLLM's class indexes the table, which would break a graph on the CPU.
        decoder.embed_positions = nn.Embedding(config.max_target_positions, config.d_model)
        # vLLM finds the plugin's class by exact name, and Whisper has a subclass.
        for layer in self.model.encoder.layers:
            own: Any = layer.self_attn
            own.attn = MMEncoderAttention(own.num_heads, own.head_dim, own.scaling)
