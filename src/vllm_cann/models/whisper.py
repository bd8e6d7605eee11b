"""Whisper, with the layers that the back ends implement in place of plain torch ones."""

from typing import Any

from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models import whisper


class WhisperForConditionalGeneration(whisper.WhisperForConditionalGeneration):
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
