"""Replacements for vLLM's layers where the plugin shards them differently.

Fine-grained TP shards a layer (o_proj, a dense MLP or the LM head) across adjacent DP ranks.
"""

import re
from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_cann.device import current_backend
from vllm_cann.distributed.comm_group import CommGroup, padded
from vllm_cann.distributed.dp_sync import get_forward_metadata
from vllm_cann.distributed.parallel_state import ParallelState, get_parallel_state
from vllm_cann.errors import LaunchError
from vllm_cann.moe.placement import PlacedExperts

_PARTS = {
    "oproj": re.compile(r"\.self_attn\.o_proj$"),
    "mlp": re.compile(r"\.mlp\.(gate_up|down)_proj$"),
}
_SHARED_EXPERT = re.compile(r"\.shared_experts?\.")


def register_layers(state: ParallelState) -> None:
    """Register the replacement layers that this launch needs. The others remain vLLM's."""
    if state.tp.size > 1:
        _register(VocabParallelEmbedding, _Embedding)
    if state.owns_moe_comm:
        _register(RoutedExperts, PlacedExperts)
        if state.config.model_config.using_transformers_backend():
            _register_for_transformers()
    if state.regrouped or state.replicates_shared_experts:
        _register(RowParallelLinear, _RowLinear)
        _register(MergedColumnParallelLinear, _MergedLinear)
        _register(ParallelLMHead, FineGrainedTPLMHead)


@cache
def _register(theirs: Any, ours: type) -> None:
    theirs.register_oot(ours)


@cache
def _register_for_transformers() -> None:
    from vllm.model_executor.models.transformers.moe import TransformersRoutedExperts as Theirs

    Theirs.register_oot(type("PlacedTransformersExperts", (PlacedExperts, Theirs), {}))


def require_layers(state: ParallelState, model: torch.nn.Module, is_last_stage: bool) -> None:
    """Refuse a model that lacks the layers to which the parallel options apply."""
    moe_layers = (layer for layer in model.modules() if isinstance(layer, MoERunner))
    if state.owns_moe_comm and not all(
        getattr(layer, "supports_custom_dispatch", False)
        and isinstance(layer.routed_experts, PlacedExperts)
        for layer in moe_layers
    ):
        raise LaunchError(
            "This model has experts of its own kind, which only tensor and pipeline parallelism "
            "can shard. Remove --enable-expert-parallel, --data-parallel-size and the options "
            "for shared experts."
        )
    found = {getattr(layer, "part", None) for layer in model.modules()}
    wanted = state.regrouped.keys() - (set() if is_last_stage else {"lmhead"})
    if state.config.parallel_config.pipeline_parallel_size > 1:
        wanted -= {"mlp"}  # most stages have no dense layer
    if part := min(wanted - found, default=None):
        raise LaunchError(f"This model has no layer for {part}_tensor_parallel_size. Remove it.")


def _state() -> ParallelState:
    state = get_parallel_state()
    assert state is not None
    return state


class _Embedding(VocabParallelEmbedding):
    """An embedding without the torch.compile call in vLLM's masking, which no graph can capture."""

    def forward(self, input_: Tensor) -> Tensor:
        if self.tp_size == 1 or self.parallel_group or self.num_added_embeddings:
            return super().forward(input_)  # type: ignore[no-any-return]
        shard = self.shard_indices.padded_org_vocab_start_index, self.num_embeddings_per_partition
        nearest, is_own = current_backend().find_in_shard(input_, *shard)
        rows = self.quant_method.embedding(self, nearest)
        rows = rows * is_own.to(rows.dtype)[..., None]
        return _state().tp.all_reduce(rows) if self.reduce_results else rows


class FineGrainedTPLinear(torch.nn.Module):
    """A linear layer that is sharded across adjacent DP ranks, or replicated on every TP rank."""

    part: str | None = None
    comm_group: CommGroup | None = None

    def __init__(self, *args: Any, prefix: str = "", **kwargs: Any) -> None:
        state = _state()
        if state.replicates_shared_experts and _SHARED_EXPERT.search(prefix):
            kwargs["disable_tp"] = True
        for part, group in state.regrouped.items():
            if part in _PARTS and _PARTS[part].search(prefix):
                self.part = part
                self.comm_group = CommGroup(group.device_group)
        super().__init__(*args, prefix=prefix, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        """Override the rank and size by which vLLM's constructors, which take no group, shard."""
        if self.comm_group is not None:
            place = {"tp_rank": self.comm_group.rank, "tp_size": self.comm_group.size}
            value = (place | {"reduce_results": False}).get(name, value)
        super().__setattr__(name, value)


class _MergedLinear(FineGrainedTPLinear, MergedColumnParallelLinear):
    def forward(self, input_: Tensor) -> Any:
        if self.comm_group and (metadata := get_forward_metadata()):
            input_ = self.comm_group.all_gather(padded(input_, metadata.most_tokens))
        return super().forward(input_)


class _RowLinear(FineGrainedTPLinear, RowParallelLinear):
    def forward(self, input_: Tensor) -> Any:
        if not (self.comm_group and (metadata := get_forward_metadata())):
            return super().forward(input_)
        # From all columns of this rank's rows to this rank's columns of all rows.
        if self.part == "oproj":
            columns = padded(input_, metadata.most_tokens).chunk(self.comm_group.size, 1)
            input_ = self.comm_group.all_to_all(torch.cat(columns))
        result: Any = super().forward(input_)
        out = self.comm_group.reduce_scatter(result[0] if self.return_bias else result)[
            : metadata.tokens
        ]
        return (out, result[1]) if self.return_bias else out


class _InHeadGroup(VocabParallelEmbedding):
    """A base that passes the LM head's group on, since `ParallelLMHead` takes no group."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, parallel_group=_state().regrouped.get("lmhead"))


class FineGrainedTPLMHead(ParallelLMHead, _InHeadGroup):
    """An LM head whose vocabulary is sharded across adjacent DP ranks, which must all call it."""

    rows = 0  # rows that each rank contributes, including padding

    @property
    def part(self) -> str | None:
        return "lmhead" if self.parallel_group and not self.disable_tp else None

    def logits_by(self, multiply: Any, hidden: Tensor) -> Tensor:
        assert self.parallel_group is not None
        comm_group = CommGroup(self.parallel_group.device_group)
        parts = comm_group.all_to_all(multiply(comm_group.all_gather(padded(hidden, self.rows))))
        return torch.cat([part[: len(hidden)] for part in parts.chunk(comm_group.size)], 1)
