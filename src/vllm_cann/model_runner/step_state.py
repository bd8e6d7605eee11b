"""The parts of the model runner that are sized for a KV cache."""

from vllm.model_executor.models.interfaces import requires_raw_input_tokens

from vllm_cann.config.rope import long_rope_threshold
from vllm_cann.distributed.parallel_state import ParallelState
from vllm_cann.kv_cache.allocator import CacheGroup
from vllm_cann.model_runner.encoder_decoder import EncoderDecoderRunner
from vllm_cann.model_runner.graphs import GraphManager
from vllm_cann.model_runner.input_buffers import ExtraInputs, InputBuffers
from vllm_cann.model_runner.loaded_model import LoadedModel
from vllm_cann.model_runner.mamba import MambaStates
from vllm_cann.model_runner.multimodal import MultiModalRunner
from vllm_cann.model_runner.pooling import PoolerRunner, takes_token_types
from vllm_cann.model_runner.request_state import RequestState
from vllm_cann.model_runner.sample import Sampler
from vllm_cann.model_runner.sample.lm_head import LMHeadRunner, create_lm_head_runner
from vllm_cann.model_runner.spec_decode.model_speculator import ModelSpeculator
from vllm_cann.model_runner.spec_decode.runner import SpecDecodeRunner
from vllm_cann.ops import Backend


class StepState:
    """The requests, buffers, graphs and sampler that every step uses."""

    def __init__(
        self,
        parallel_state: ParallelState,
        ops: Backend,
        loaded: LoadedModel,
        groups: list[CacheGroup],
    ) -> None:
        config = parallel_state.config
        model_config = config.model_config
        limits = config.scheduler_config
        model = loaded.model
        pp = loaded.pp
        num_drafts = config.num_speculative_tokens
        is_pooling_model = model_config.runner_type == "pooling"
        encoder_len = limits.max_num_encoder_input_tokens
        self.req_states = RequestState(
            ops, limits.max_num_seqs, model_config.max_model_len, groups, num_drafts, encoder_len
        )
        has_states = any(group.is_mamba for group in groups)
        self.mamba = MambaStates(ops, self.req_states, num_drafts) if has_states else None
        self.multimodal: MultiModalRunner | None = None
        if model_config.is_encoder_decoder:
            self.multimodal = EncoderDecoderRunner(config, ops, model, self.req_states)
        elif model_config.supports_multimodal_inputs:
            self.multimodal = MultiModalRunner(config, ops, model)
        self.pooling = PoolerRunner(config, ops, model) if is_pooling_model and pp.is_last else None
        extras = ExtraInputs(
            rope_axes=model_config.mrope_num_dims if model_config.uses_mrope else 0,
            token_types=takes_token_types(model_config, model),
            lookaheads=self.multimodal is not None and model_config.is_mm_prefix_lm,
            embeddings=self.multimodal.embeddings if self.multimodal and pp.is_first else None,
            ids_beside_embeddings=requires_raw_input_tokens(model),
            decode_query_len=1 + num_drafts,
            long_rope_threshold=long_rope_threshold(model_config),
            mamba=self.mamba,
        )
        # The first is for the whole batch. Under DBO, each of the two ubatches has its own too.
        buffers = [
            InputBuffers(ops, self.req_states, limits.max_num_batched_tokens, extras)
            for _ in range(3 if parallel_state.uses_dbo else 1)
        ]
        self.buffers = buffers[0]
        self.graph_manager = GraphManager(parallel_state, ops, pp.forward, buffers)
        self.spec_decode: SpecDecodeRunner | None = None
        if num_drafts:
            self.spec_decode = SpecDecodeRunner(
                parallel_state, ops, self.req_states, loaded.draft_model, pp.is_last
            )
        # Only the last pipeline stage of a generative model samples.
        self.lm_head: LMHeadRunner | None = None
        self.sampler: Sampler | None = None
        if pp.is_last and not is_pooling_model:
            token_ids = self.req_states.token_ids
            self.lm_head = create_lm_head_runner(model_config, model, token_ids, self.buffers)
            may_capture = ops.launches_are_costly and bool(config.compilation_config.cudagraph_mode)
            dp_rank = config.parallel_config.data_parallel_index
            self.sampler = Sampler(
                model_config, ops, self.lm_head.logits, token_ids, may_capture, dp_rank
            )

    @property
    def draft_model_speculator(self) -> ModelSpeculator | None:
        speculator = self.spec_decode.speculator if self.spec_decode else None
        return speculator if isinstance(speculator, ModelSpeculator) else None
