"""vLLM's layers, for layouts in which they are divided otherwise than it would divide them."""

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


def register_layers(layout: ParallelState) -> None:
    """Only those that it needs: other workers keep vLLM's own."""
    if layout.tp.size > 1:
        _register(VocabParallelEmbedding, _Embedding)
    if layout.owns_moe_comm:
        _register(RoutedExperts, PlacedExperts)
        if layout.config.model_config.using_transformers_backend():
            _register_for_transformers()
    if layout.regrouped or layout.replicates_shared_experts:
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


def require_layers(layout: ParallelState, model: torch.nn.Module, is_last_stage: bool) -> None:
    """An option must not pass a model by because its layers have other names."""
    mixtures = (layer for layer in model.modules() if isinstance(layer, MoERunner))
    if layout.owns_moe_comm and not all(
        getattr(layer, "can_mix", False) and isinstance(layer.routed_experts, PlacedExperts)
        for layer in mixtures
    ):
        raise LaunchError(
            "This model has experts of its own kind, which only tensor and pipeline parallelism "
            "can divide. Remove --enable-expert-parallel, --data-parallel-size and the options "
            "for shared experts."
        )
    found = {getattr(layer, "part", None) for layer in model.modules()}
    wanted = layout.regrouped.keys() - (set() if is_last_stage else {"lmhead"})
    if layout.config.parallel_config.pipeline_parallel_size > 1:
        wanted -= {"mlp"}  # most stages have no dense layer
    if part := min(wanted - found, default=None):
        raise LaunchError(f"This model has no layer for {part}_tensor_parallel_size. Remove it.")


def _layout() -> ParallelState:
    layout = get_parallel_state()
    assert layout is not None
    return layout


class _Embedding(VocabParallelEmbedding):
    """vLLM's masks the ids through torch.compile, which no graph can record."""

    def forward(self, input_: Tensor) -> Tensor:
        if self.tp_size == 1 or self.parallel_group or self.num_added_embeddings:
            return super().forward(input_)  # type: ignore[no-any-return]
        wanted = input_.long() - self.shard_indices.padded_org_vocab_start_index
        nearest = wanted.clamp(0, self.num_embeddings_per_partition - 1)
        rows = self.quant_method.embedding(self, nearest)
        rows = rows * (wanted == nearest).to(rows.dtype)[..., None]
        return _layout().tp.all_reduce(rows) if self.reduce_results else rows


class FineGrainedTPLinear(torch.nn.Module):
    """A linear layer that neighbouring DP ranks divide, or that every TP rank holds whole."""

    part: str | None = None
    peers: CommGroup | None = None

    def __init__(self, *args: Any, prefix: str = "", **kwargs: Any) -> None:
        layout = _layout()
        if layout.replicates_shared_experts and _SHARED_EXPERT.search(prefix):
            kwargs["disable_tp"] = True
        for part, group in layout.regrouped.items():
            if part in _PARTS and _PARTS[part].search(prefix):
                self.part, self.peers = part, CommGroup(group.device_group)
        super().__init__(*args, prefix=prefix, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        """vLLM's constructors take no group, but cut the weights by these."""
        if self.peers is not None:
            place = {"tp_rank": self.peers.rank, "tp_size": self.peers.size}
            value = (place | {"reduce_results": False}).get(name, value)
        super().__setattr__(name, value)


class _MergedLinear(FineGrainedTPLinear, MergedColumnParallelLinear):
    def forward(self, input_: Tensor) -> Any:
        if self.peers and (this := get_forward_metadata()):
            input_ = self.peers.all_gather(padded(input_, this.most_tokens))
        return super().forward(input_)


class _RowLinear(FineGrainedTPLinear, RowParallelLinear):
    def forward(self, input_: Tensor) -> Any:
        if not (self.peers and (this := get_forward_metadata())):
            return super().forward(input_)
        if self.part == "oproj":  # from all columns of its own rows, to its columns of all rows
            columns = padded(input_, this.most_tokens).chunk(self.peers.size, 1)
            input_ = self.peers.all_to_all(torch.cat(columns))
        result: Any = super().forward(input_)
        out = self.peers.reduce_scatter(result[0] if self.return_bias else result)[: this.tokens]
        return (out, result[1]) if self.return_bias else out


class _InHeadGroup(VocabParallelEmbedding):
    """Comes between `ParallelLMHead`, which takes no group, and its base class, which does."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, parallel_group=_layout().regrouped.get("lmhead"))


class FineGrainedTPLMHead(ParallelLMHead, _InHeadGroup):
    """Neighbouring DP ranks each hold a part of the vocabulary, and must call it together."""

    rows = 0  # that each of them brings, with padding

    @property
    def part(self) -> str | None:
        return "lmhead" if self.parallel_group else None

    def logits_by(self, multiply: Any, hidden: Tensor) -> Tensor:
        assert self.parallel_group is not None
        peers = CommGroup(self.parallel_group.device_group)
        parts = peers.all_to_all(multiply(peers.all_gather(padded(hidden, self.rows))))
        return torch.cat([part[: len(hidden)] for part in parts.chunk(peers.size)], 1)
