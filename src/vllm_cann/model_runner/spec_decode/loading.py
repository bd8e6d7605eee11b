"""Building a drafter's model beside its target."""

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

from vllm_cann.config.rope import drafters_long_rope_threshold
from vllm_cann.errors import LaunchError
from vllm_cann.layers.long_rope import replace_long_ropes
from vllm_cann.model_loader.draft import DraftModelLoader
from vllm_cann.model_loader.loader import load_model
from vllm_cann.model_loader.packing import PackedWeights
from vllm_cann.quantization.config import DRAFT_MODEL
from vllm_cann.quantization.norm_quant import fuse_norms_with_quant
from vllm_cann.quantization.registry import draft_model_config


def check_draft_model(config: VllmConfig) -> None:
    """Fail before the target is loaded, which may take many minutes."""
    if (spec := config.speculative_config) and spec.uses_target_hidden_states:
        DraftModelLoader(config)


def load_draft_model(config: VllmConfig, target: nn.Module) -> nn.Module:
    """With its weights packed. The target's must be packed already, and have no adapters yet."""
    spec: Any = config.speculative_config
    borrowed: dict[str, Any] = {}
    with single_pp_stage():
        if spec.uses_target_hidden_states:
            model, borrowed = DraftModelLoader(config).build(_lenders(config, target))
            fuse_norms_with_quant(model)
        else:
            with set_current_vllm_config(own := draft_model_config(config)):
                model = load_model(own, DRAFT_MODEL)
    if drafters_long_rope_threshold(config):
        replace_long_ropes(model, spec.draft_model_config)
    PackedWeights(model)
    for name, layer in borrowed.items():
        model.set_submodule(name, _twin(layer))
    return model


def _lenders(config: VllmConfig, target: nn.Module) -> dict[bool, Any]:
    """The target's head (True) and its embedding, which a later pipeline stage may lack."""
    size, lenders = config.model_config.get_vocab_size(), dict[bool, Any]()
    for layer in target.modules():
        if isinstance(layer, VocabParallelEmbedding) and layer.org_vocab_size == size:
            lenders.setdefault(isinstance(layer, ParallelLMHead), layer)
    if not lenders:
        raise LaunchError(
            f"{config.model_config.architecture} has no output head that a drafter can share. "
            'Use "method": "ngram" or "draft_model" in --speculative-config.'
        )
    return lenders | {True: lenders.get(True) or lenders[False]}


def _twin(layer: nn.Module) -> nn.Module:
    """The same weights, through every update, but not the adapters that the layer will get."""
    twin = copy.copy(layer)
    twin._forward_hooks, twin._forward_pre_hooks = OrderedDict(), OrderedDict()
    return twin
