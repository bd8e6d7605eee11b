"""Running an encoder-decoder model's encoder, and caching its output for cross-attention."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import CrossAttention
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_cann.model_runner.multimodal import MultiModalRunner
from vllm_cann.model_runner.request_state import CachedRequest, InputBatch, RequestState
from vllm_cann.ops import Backend
from vllm_cann.ops.kv_cache import slot_mapping


class EncoderDecoderRunner(MultiModalRunner):
    """Fills each request's cross-attention cache before its first step.

    vLLM's runner passes the encoder's output to the model's `forward`, which stores it. Here the
    decoder only ever reads that cache, so its inputs are the same in every step and in graphs.
    """

    def __init__(
        self, config: VllmConfig, ops: Backend, model: Any, requests: RequestState
    ) -> None:
        super().__init__(config, ops, model)
        self.embeddings = None  # the decoder takes token ids
        self._ops = ops
        self._requests = requests
        self._layers: list[Any] = [
            layer
            for layer in model.modules()
            if isinstance(getattr(layer, "attn", None), CrossAttention)
        ]

    def embed(self, batch: InputBatch, token_ids: Tensor) -> None:
        pass

    def _run_encoder(self, step: SchedulerOutput) -> None:
        scheduled = step.scheduled_encoder_inputs
        if not scheduled:
            return
        _, items = self.encoder.prepare_mm_inputs(scheduled)
        with self.encoder.timed_encoder_operation(scheduled):
            outputs = self.encoder.execute_mm_encoder(items)
        requests = [self._requests[request_id] for request_id in scheduled]
        for request, output in zip(requests, outputs, strict=True):
            request.encoder_len = len(output)
        self._write_caches(torch.cat(outputs), requests)

    def _write_caches(self, encoded: Tensor, requests: list[CachedRequest]) -> None:
        rows = np.repeat([r.req_index for r in requests], [r.encoder_len for r in requests])
        positions = np.concatenate([np.arange(request.encoder_len) for request in requests])
        slots: dict[str, Tensor] = {}
        for group, table in zip(self._requests.groups, self._requests.block_tables, strict=True):
            if group.is_cross:
                blocks = table[rows, positions // group.page_size]
                host_slots = slot_mapping(blocks, positions, group.page_size, 1)
                slots |= dict.fromkeys(group.layers, self._ops.to_device(host_slots, torch.int32))
        for layer in self._layers:
            attention = layer.attn
            projected, _ = layer.kv_proj(encoded)
            key, value = projected.view(len(encoded), 2, -1, attention.head_size).unbind(1)
            self._ops.write_cache(key, value, attention.kv_cache, slots[attention.layer_name])
