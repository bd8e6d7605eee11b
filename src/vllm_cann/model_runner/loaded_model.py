"""Loading the model, and attaching the features that need no KV cache."""

from typing import Any

from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import set_eagle3_aux_hidden_state_layers

from vllm_cann.config.naming import architecture_of
from vllm_cann.config.spec_decode import METHODS_WITHOUT_MODEL
from vllm_cann.distributed.finegrained_tp import require_layers
from vllm_cann.distributed.flashcomm import enable_flashcomm
from vllm_cann.distributed.parallel_state import ParallelState
from vllm_cann.kv_cache.allocator import KVCacheAllocator
from vllm_cann.layers.convolution import wrap_convolutions
from vllm_cann.layers.long_rope import replace_long_ropes
from vllm_cann.layers.mamba import refusing_unsupported_mamba
from vllm_cann.layers.qk_norm import fuse_qk_norms_with_rope
from vllm_cann.model_loader.loader import load_model
from vllm_cann.model_loader.packing import PackedWeights
from vllm_cann.model_runner.lora import create_lora_runner
from vllm_cann.model_runner.pp import PPHandler
from vllm_cann.model_runner.spec_decode.loading import check_draft_model, load_draft_model
from vllm_cann.model_runner.unsupported import refusing_unsupported_operators
from vllm_cann.moe.eplb import EPLBController
from vllm_cann.ops import Backend


class LoadedModel:
    """The model of this rank, with its draft model and everything that wraps their layers."""

    def __init__(
        self, parallel_state: ParallelState, ops: Backend, kv_caches: KVCacheAllocator
    ) -> None:
        config = parallel_state.config
        architecture = architecture_of(config.model_config)
        check_draft_model(config)
        with refusing_unsupported_operators(architecture), refusing_unsupported_mamba(architecture):
            self.model: Any = load_model(config)
        kv_caches.fit_block_size_to_mamba_state()
        replace_long_ropes(self.model, config.model_config)
        wrap_convolutions(self.model)
        self.weights = PackedWeights(self.model)
        with refusing_unsupported_operators(architecture), kv_caches.noting_draft_layers():
            self.draft_model = _load_draft_model(config, self.model)
        if config.model_config.is_attention_free:  # only a drafter has attention layers to fit
            kv_caches.fit_block_size_to_mamba_state()
        for model in (self.model, self.draft_model):
            if model is not None:
                fuse_qk_norms_with_rope(model)
        self.lora = create_lora_runner(config, ops, self.model)
        self.pp = PPHandler(config, ops, self.model)
        require_layers(parallel_state, self.model, self.pp.is_last)
        if parallel_state.uses_flashcomm:
            enable_flashcomm(self.model, parallel_state.tp, self.pp.is_last)
        self.eplb: EPLBController | None = None
        if parallel_state.options.eplb_config.counts_load and parallel_state.placement is not None:
            self.eplb = EPLBController(parallel_state, self.model)


def _load_draft_model(config: VllmConfig, model: Any) -> Any:
    options, pp_group = config.speculative_config, get_pp_group()
    if options is None or options.method in METHODS_WITHOUT_MODEL:
        return None
    if options.uses_aux_hidden_states:
        set_eagle3_aux_hidden_state_layers(model, options, pp_group.world_size > 1)
    return load_draft_model(config, model) if pp_group.is_last_rank else None
