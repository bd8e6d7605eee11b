"""Loading a draft model next to its target model."""

import copy
from collections import OrderedDict
from typing import Any

from torch import nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed.parallel_state import single_pp_stage
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_cann.config.rope import draft_long_rope_threshold
from vllm_cann.errors import LaunchError
from vllm_cann.layers.long_rope import replace_long_ropes
from vllm_cann.model_loader.draft import DraftModelLoader
from vllm_cann.model_loader.loader import load_model
from vllm_cann.model_loader.packing import PackedWeights
from vllm_cann.model_loader.quarot import DraftRotations, QuaRot
from vllm_cann.quantization.config import DRAFT_MODEL
from vllm_cann.quantization.norm_quant import fuse_norms_with_quant
from vllm_cann.quantization.registry import draft_model_config


def check_draft_model(config: VllmConfig) -> None:
    """Check the draft checkpoint before the target is loaded, which may take many minutes."""
    if (spec := config.speculative_config) and spec.uses_target_hidden_states:
        DraftModelLoader(config)
        QuaRot(config)


def load_draft_model(config: VllmConfig, target: nn.Module) -> nn.Module:
    """Load the draft model and pack its weights.

    The target's weights must already be packed, and its layers not yet wrapped for LoRA.
    """
    spec: Any = config.speculative_config
    shared: dict[str, Any] = {}
    with single_pp_stage():
        if spec.uses_target_hidden_states:
            model, shared = DraftModelLoader(config).build(_shareable_layers(config, target))
            fuse_norms_with_quant(model)
        else:
            with set_current_vllm_config(draft_config := draft_model_config(config)):
                model = load_model(draft_config, DRAFT_MODEL)
    if draft_long_rope_threshold(config):
        replace_long_ropes(model, spec.draft_model_config)
    PackedWeights(model)
    for name, layer in shared.items():
        model.set_submodule(name, _share_weights(layer))
    model.rotations = DraftRotations()
    if spec.uses_target_hidden_states:
        model.rotations = QuaRot(config).attach(model, shares_head="lm_head" in shared)
    return model


def _shareable_layers(config: VllmConfig, target: nn.Module) -> dict[bool, Any]:
    """The target's LM head (key True) and embedding (key False, absent on later PP stages)."""
    size = config.model_config.get_vocab_size()
    layers = dict[bool, Any]()
    for layer in target.modules():
        if isinstance(layer, VocabParallelEmbedding) and layer.org_vocab_size == size:
            layers.setdefault(isinstance(layer, ParallelLMHead), layer)
    if not layers:
        raise LaunchError(
            f"{config.model_config.architecture} has no output head that a drafter can share. "
            'Use "method": "ngram" or "draft_model" in --speculative-config.'
        )
    return layers | {True: layers.get(True) or layers[False]}


def _share_weights(layer: nn.Module) -> nn.Module:
    """A copy of `layer` that shares its weights, also after reloads, but not its LoRA hooks."""
    alias = copy.copy(layer)
    alias._forward_hooks = OrderedDict()
    alias._forward_pre_hooks = OrderedDict()
    return alias
