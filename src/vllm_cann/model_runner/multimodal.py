"""Encoding images, video and audio, and merging the results into a step's token embeddings."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.config.multimodal import (
    AudioDummyOptions,
    ImageDummyOptions,
    MultiModalDummyOptions,
    VideoDummyOptions,
)
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.multimodal.processing import TimingContext
from vllm.v1.attention.backends.utils import compute_mm_prefix_ranges
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.outputs import ECConnectorOutput
from vllm.v1.worker.cpu.ec_connector import get_ec_connector
from vllm.v1.worker.cpu.encoder_cache import EncoderCache
from vllm.v1.worker.cpu.encoder_runner import EncoderRunner

from vllm_cann.model_runner.request_state import CachedRequest, InputBatch, RequestState
from vllm_cann.ops import Backend

_TESTED_ENCODERS = "Qwen2_5_VL", "Qwen3VL", "Idefics3", "SmolVLM"
_SMALL_ITEMS = MultiModalDummyOptions(
    image=ImageDummyOptions(width=224, height=224),
    video=VideoDummyOptions(width=224, height=224, num_frames=2),
    audio=AudioDummyOptions(length=16000),
)


class MultiModalRunner:
    """The multimodal encoder, its cache, and the `inputs_embeds` buffer that they fill."""

    def __init__(self, config: VllmConfig, ops: Backend, model: Any) -> None:
        self._config = config
        self._model = model
        self.cache = EncoderCache()
        tokens = config.scheduler_config.max_num_batched_tokens
        size = config.model_config.get_inputs_embeds_size()
        dtype: Any = config.model_config.dtype
        is_timed = config.observability_config.enable_mm_processor_stats
        self.encoder = EncoderRunner(model, tokens, size, self.cache, dtype, ops.device, is_timed)
        # A second runner builds the mask of multimodal tokens on the host, to avoid a device sync.
        self._host_encoder = EncoderRunner(model, 0, size, self.cache, dtype, torch.device("cpu"))
        self.embeddings: Tensor | None = self.encoder.inputs_embeds  # a fixed address, for graphs
        self.connector = get_ec_connector(config, self.cache)
        self.transfers: ECConnectorOutput | None = None  # the connector's output for the last step
        ropes = (layer for layer in model.modules() if isinstance(layer, MRotaryEmbedding))
        self._table_rows = min((len(rope.cos_sin_cache) for rope in ropes), default=2**31)
        self._refusals: WeakKeyDictionary[CachedRequest, str] = WeakKeyDictionary()

    def update(self, step: SchedulerOutput, requests: RequestState) -> None:
        for new in step.scheduled_new_reqs:
            if new.mm_features and self._config.model_config.uses_mrope:
                self._assign_mrope_positions(new, requests[new.req_id])
            if new.mm_features and self._config.model_config.is_mm_prefix_lm:
                requests[new.req_id].image_spans = compute_mm_prefix_ranges([new.mm_features])[0]
        self.encode(step)

    def encode(self, step: SchedulerOutput) -> None:
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self.cache.remove_request(request_id)
        for item in step.free_encoder_mm_hashes:
            self.cache.free_encoder_cache(item)
        for new in step.scheduled_new_reqs:
            self.cache.add_request(new.req_id, new.mm_features)
        for request_id, updates in step.encoder_input_updates.items():
            self.cache.update_encoder_inputs(request_id, updates)
        with self.connector.maybe_get_output(step) as self.transfers:
            if get_pp_group().is_first_rank:  # later stages need only the positions
                self._run_encoder(step)

    def _run_encoder(self, step: SchedulerOutput) -> None:
        names, items = self.encoder.prepare_mm_inputs(step.scheduled_encoder_inputs)
        if items:
            with self.encoder.timed_encoder_operation(step.scheduled_encoder_inputs):
                encoded = self.encoder.execute_mm_encoder(items)
            self.cache.encoder_outputs.update(zip(names, encoded, strict=True))

    def embed(self, batch: InputBatch, token_ids: Tensor) -> None:
        """Fill `embeddings` for the batch.

        Padding rows keep stale values that no real token reads.
        """
        # Qwen3-VL clears its deepstack features in `forward` only if it has some, which it never
        # has during capture. A replayed graph therefore does not clear them.
        if clear := getattr(self._model, "_clear_deepstack_input_embeds", None):
            clear(len(self.encoder.inputs_embeds))
        counts = np.diff(batch.query_start_loc)
        mm_embeddings, is_multimodal = self._host_encoder.gather_mm_embeddings(
            batch.req_ids,
            batch.num_tokens,
            counts,
            batch.query_start_loc,
            np.array([request.prefill_len for request in batch.requests]),
            batch.seq_lens - counts,
        )
        self.encoder.get_inputs_embeds(token_ids[: batch.num_tokens], mm_embeddings, is_multimodal)

    def profile_run(self) -> None:
        """Encode as many of the largest items as a step may have, and fill the encoder cache."""
        if budget := self._budget():
            self.encoder.profile_encoder_cache(budget.get_dummy_encoder_profile_inputs(), budget)

    def try_encoder(self) -> None:
        """Encode one small item of each modality, so that an unsupported encoder fails at start."""
        name = self._config.model_config.architecture.removesuffix("ForConditionalGeneration")
        if name in _TESTED_ENCODERS or not (budget := self._budget()):
            return
        for modality in budget.mm_max_toks_per_item:
            given = budget.processor.get_dummy_inputs(
                budget.max_model_len, {modality: 1}, _SMALL_ITEMS
            )
            item = budget.processor.apply(given, TimingContext(enabled=False))["mm_kwargs"][
                modality
            ][0]
            assert item is not None
            self.encoder.execute_mm_encoder([(modality, item)])

    def _budget(self) -> MultiModalBudget | None:
        skips = self._config.model_config.get_multimodal_config().skip_mm_profiling
        if skips or not get_pp_group().is_first_rank:
            return None
        return MultiModalBudget(self._config, MULTIMODAL_REGISTRY, enable_cache=False)

    def refusals(self, batch: InputBatch) -> dict[str, str]:
        """Error messages for the batch's invalid requests, by request id."""
        if not self._refusals:
            return {}
        return {r.req_id: self._refusals[r] for r in batch.requests if r in self._refusals}

    def _assign_mrope_positions(self, new: NewRequestData, request: CachedRequest) -> None:
        """Compute a request's M-RoPE positions, and refuse the request if they exceed the rope
        table.

        A video's positions follow its timestamps, so a client can make them arbitrarily large.
        """
        given, shift = self._model.get_mrope_input_positions(new.prefill_token_ids, new.mm_features)
        positions = given.numpy()
        rows = self._table_rows
        last = max(int(positions.max()), int(shift) + self._config.model_config.max_model_len - 1)
        if positions.min() >= 0 and last < rows:
            request.rope_positions = positions
            request.rope_shift = int(shift)
            return
        # Clip the positions: the request still runs in this step, and its blocks before the video
        # stay in the prefix cache.
        request.rope_positions = positions.clip(0, rows - 1)
        self._refusals[request] = (
            f"The video's frames lie too far apart in time: this model has positions 0 to "
            f"{rows - 1}, and the request needs {positions.min()} to {last}. Check the video's "
            "fps, or send a shorter one."
        )
