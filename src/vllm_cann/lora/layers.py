"""LoRA on vLLM's layers.

vLLM's own wrappers fix a layout for their Triton kernels, need its modular kernel for MoE, and
rename the parameters that they wrap. These classes use forward hooks instead, so the model's
modules and parameter names stay unchanged.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from vllm.config import LoRAConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.forward_context import (
    BatchDescriptor,
    get_forward_context,
    is_forward_context_available,
)
from vllm.lora.layers.base import BaseLayerWithLoRA
from vllm.model_executor.layers.linear import RowParallelLinear

from vllm_cann.device import current_backend
from vllm_cann.model_loader.quant_layer_trackers import outputs_by_shard
from vllm_cann.moe.method import held_experts
from vllm_cann.ops.lora import LoRAMapping, LoRAWeights, StackedLoRAShape, StackedLoRAWeights
from vllm_cann.ops.moe import ExpertOwners
from vllm_cann.quantization.norm_quant import RMSNormQuant

Factors = tuple[Tensor, Tensor]  # lora_A and lora_B, with the scaling folded into lora_B
Terms = dict[StackedLoRAWeights, list[LoRAWeights]]


class SlotBuffer:
    """The LoRA slot of each row of a step, at a fixed address. It is uploaded only on change."""

    def __init__(self, rows: int, slot_count: int) -> None:
        self._ops = current_backend()
        self._slot_count = slot_count
        self._host = np.full(rows, -1, np.int32)
        self._device = self._ops.to_device(self._host.copy(), torch.int32)
        self._views: dict[int, LoRAMapping] = {}
        self.lora_rows = 0  # the step's number of rows, or 0 if no row uses an adapter

    def put(self, slots: NDArray[np.int32]) -> None:
        self.lora_rows = len(slots) if slots.max(initial=-1) >= 0 else 0
        padded = np.full_like(self._host, -1)
        padded[: len(slots)] = slots
        if not np.array_equal(padded, self._host):
            self._host[:] = padded
            self._ops.upload(torch.from_numpy(self._host), self._device)

    def first(self, rows: int) -> LoRAMapping:
        """The mapping of the first `rows` rows.

        Every layer gets the same object, so that a back end can cache what it derives from it.
        """
        if rows not in self._views:
            self._views[rows] = LoRAMapping(
                self._device[:rows], self._host[:rows], self._slot_count
            )
        return self._views[rows]


class PunicaWrapper:
    """The row-to-slot mappings that vLLM's LoRA manager gives to every layer."""

    def __init__(self, tokens: int, max_batches: int, device: object, lora_config: LoRAConfig):
        self.tokens = SlotBuffer(tokens, lora_config.max_loras)
        # With drafts, any token may be sampled.
        self.samples = SlotBuffer(tokens, lora_config.max_loras)


def _current_batch_desc() -> BatchDescriptor | None:
    return get_forward_context().batch_descriptor if is_forward_context_available() else None


def _num_lora_tokens() -> int:
    """The forward pass's number of tokens, or 0 if the pass runs without LoRA."""
    batch = _current_batch_desc()
    return batch.num_tokens if batch and batch.num_active_loras else 0


@dataclass(frozen=True)
class LoRATarget:
    """The range of a layer's outputs that one pair of LoRA matrices changes."""

    stack: StackedLoRAWeights
    start: int
    width: int  # the number of outputs in the adapter's file
    # This TP rank's shard: (index, count) of equal parts of the inputs, and the outputs to keep.
    input_part: tuple[int, int] = (0, 1)
    kept_outputs: Tensor | slice = field(default_factory=lambda: slice(None))

    @property
    def inputs(self) -> int:
        return self.stack.shape.inputs * self.input_part[1]

    def fits(self, a: Tensor, b: Tensor) -> bool:
        return a.shape[-1] == self.inputs and b.shape[-2:] == (self.width, a.shape[-2])

    def check(self, name: str, a: Tensor, b: Tensor) -> None:
        shape = self.stack.shape
        rank = a.shape[-2]
        if not self.fits(a, b):
            raise ValueError(
                f"{name} has factors of {[*a.shape[-2:]]} and {[*b.shape[-2:]]}, where the model "
                f"needs [rank, {self.inputs}] and [{self.width}, rank]. Use it with the model "
                "that it was trained on."
            )
        if not 0 < rank <= shape.rank:
            flag = "--max-expert-lora-rank" if shape.groups > 1 else "--max-lora-rank"
            raise ValueError(f"{name} has rank {rank}, and {flag} is {shape.rank}.")

    def put(self, terms: Terms, name: str, a: Tensor, b: Tensor) -> None:
        """Add this rank's shard of `a` and `b` to `terms`. Their first dimension is the group."""
        self.check(name, a, b)
        part, parts = self.input_part
        term = LoRAWeights(a.chunk(parts, -1)[part], b[:, self.kept_outputs], self.start)
        terms.setdefault(self.stack, []).append(term)


def _kept_rows(
    full_sizes: Sequence[int], local_sizes: Sequence[int], rank: int, ranks: int
) -> Tensor:
    """The rows that a TP rank keeps of fused projections.

    If there are more ranks than KV heads, several ranks keep the same rows.
    """
    runs = zip(accumulate(full_sizes, initial=0), full_sizes, local_sizes, strict=False)
    return torch.cat(
        [
            torch.arange(local, device="cpu") + start + rank * (full // local) // ranks * local
            for start, full, local in runs
        ]
    )


class LayerWithLoRA(BaseLayerWithLoRA):
    """The stacked LoRA weights of one layer, as vLLM's manager sees them.

    It is not a submodule of the model.
    """

    punica_wrapper: Any  # this module's `PunicaWrapper`, not vLLM's
    is_reached = True

    def __init__(self, config: LoRAConfig) -> None:
        super().__init__()
        self._config = config
        self.stacks: list[StackedLoRAWeights] = []

    def _allocate(
        self, inputs: int, outputs: int, terms: int = 1, groups: int = 1, rank: int | None = None
    ) -> LoRATarget:
        config = self._config
        dtype = self._config.lora_dtype
        assert isinstance(dtype, torch.dtype)
        sizes = config.max_loras, inputs, outputs, terms, rank or config.max_lora_rank
        self.stacks.append(current_backend().lora.allocate(StackedLoRAShape(*sizes, dtype, groups)))
        return LoRATarget(self.stacks[-1], 0, outputs)

    def take(self, name: str, factors: dict[str, Factors]) -> Terms:
        """Remove from `factors` this layer's matrices under `name`, and return them sharded."""
        terms: Terms = {}
        for key, target in self._targets(name, name in factors).items():
            if key in factors:
                a, b = factors.pop(key)
                target.put(terms, key, a[None], b[None])
        return terms

    def _targets(self, name: str, is_whole: bool) -> dict[str, LoRATarget]:
        return {name: LoRATarget(self.stacks[0], 0, self.stacks[0].shape.outputs)}

    def store(self, slot: int, terms: Terms) -> None:
        for stack in self.stacks:
            stack.store(slot, terms.get(stack, ()))

    # Methods that vLLM's manager calls

    def set_lora(self, index: int, lora_a: Any, lora_b: Any) -> None:
        self.store(index, lora_a)

    def reset_lora(self, index: int) -> None:
        self.store(index, {})


class LinearWithLoRA(LayerWithLoRA):
    """LoRA on a linear layer.

    `is_reached` becomes true when a forward pass at start calls the layer with one row per token.
    Some layers are never called and only have their weights read, such as MLA's kv_b_proj and
    Mamba's conv1d.
    """

    is_reached = False

    def __init__(self, config: LoRAConfig, layer: Any, parts: Sequence[str]) -> None:
        """`parts` names the projections that the layer fuses."""
        super().__init__(config)
        is_fused = len(full_sizes := [*outputs_by_shard(layer).values()]) > 1
        local_sizes = (
            getattr(layer, "output_partition_sizes", full_sizes)
            if layer.tp_size > 1
            else full_sizes
        )
        full_sizes, local_sizes = (
            sizes if is_fused else [sum(sizes)] for sizes in (full_sizes, local_sizes)
        )
        self._parts = parts if len(parts) <= len(full_sizes) else ()
        splits_inputs = isinstance(layer, RowParallelLinear)
        input_part = (layer.tp_rank, layer.tp_size) if splits_inputs else (0, 1)
        inputs = layer.input_size // input_part[1]
        stack = self._allocate(inputs, sum(local_sizes), max(1, len(self._parts))).stack

        def target(start: int, end: int) -> LoRATarget:
            kept = _kept_rows(
                full_sizes[start:end], local_sizes[start:end], layer.tp_rank, layer.tp_size
            )
            return LoRATarget(
                stack, sum(local_sizes[:start]), sum(full_sizes[start:end]), input_part, kept
            )

        # If there are fewer names than projections, the first name covers several.
        edges = [0, *range(len(full_sizes) + 1 - len(self._parts), len(full_sizes) + 1)]
        self._fused_target = target(0, len(full_sizes))
        self._by_part = [*starmap(target, pairwise(edges))]
        layer.register_forward_hook(self._forward_hook)
        if layer.tp_size > 1 and getattr(layer, "reduce_results", False):
            layer.reduce_results = False  # reduce only after this rank's LoRA term is added
            layer.register_forward_hook(_sum_over_ranks)

    def _targets(self, name: str, is_whole: bool) -> dict[str, LoRATarget]:
        if is_whole:
            return {name: self._fused_target}
        parent = name.removesuffix(name.rpartition(".")[2])
        return {parent + part: t for part, t in zip(self._parts, self._by_part, strict=True)}

    def _forward_hook(self, layer: nn.Module, inputs: tuple[Any, ...], result: Any) -> None:
        batch = _current_batch_desc()
        (stack,) = self.stacks
        out: Tensor = result[0] if isinstance(result, tuple) else result
        if not (batch and inputs and out.numel() == batch.num_tokens * stack.shape.outputs):
            return
        self.is_reached = True
        if tokens := _num_lora_tokens():
            rows = inputs[0].reshape(tokens, -1).to(stack.shape.dtype)
            stack.add(out.view(tokens, -1), rows, self.punica_wrapper.tokens.first(tokens))


def _sum_over_ranks(layer: nn.Module, inputs: object, result: Any) -> Any:
    if isinstance(result, tuple):
        return tensor_model_parallel_all_reduce(result[0]), *result[1:]
    return tensor_model_parallel_all_reduce(result)


class EmbeddingWithLoRA(LayerWithLoRA):
    def __init__(self, config: LoRAConfig, layer: Any) -> None:
        super().__init__(config)
        self._allocate(layer.org_vocab_size, layer.embedding_dim)
        layer.register_forward_hook(self._forward_hook)

    def _forward_hook(self, layer: nn.Module, inputs: tuple[Tensor], out: Tensor) -> None:
        slots = self.punica_wrapper.tokens
        # A multimodal model embeds its tokens before the forward pass.
        tokens = _num_lora_tokens() if _current_batch_desc() else slots.lora_rows
        if tokens and inputs[0].numel() == tokens:
            self.stacks[0].add(out.view(tokens, -1), inputs[0].reshape(tokens), slots.first(tokens))


class LMHeadWithLoRA(LayerWithLoRA):
    """LoRA on the LM head.

    Its rows are always the samples, because vLLM refuses prompt logprobs with an adapted head.
    """

    def __init__(self, config: LoRAConfig, layer: Any) -> None:
        super().__init__(config)
        full = self._allocate(layer.embedding_dim, layer.num_embeddings_per_partition)
        local = slice(
            layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index
        )
        self._target = replace(full, width=layer.org_vocab_size, kept_outputs=local)
        layer.adapt_logits = self._add

    def _targets(self, name: str, is_whole: bool) -> dict[str, LoRATarget]:
        return {name: self._target}

    def _add(self, logits: Tensor, hidden: Tensor) -> None:
        self.stacks[0].add(logits, hidden, self.punica_wrapper.samples.first(len(hidden)))


class MoEWithLoRA(LayerWithLoRA):
    """LoRA on routed experts, from per-expert matrices or from PEFT's stacked ones."""

    def __init__(self, config: LoRAConfig, layer: Any) -> None:
        super().__init__(config)
        experts = layer.routed_experts
        hidden = experts.hidden_size
        inner = experts.intermediate_size_per_partition
        moe = experts.moe_config
        rank = config.max_expert_lora_rank
        self._count = moe.num_logical_experts
        self._local_experts = held_experts(experts)
        self._is_interleaved = getattr(experts, "is_interleaved_in_checkpoint", False)
        full = inner * moe.tp_size
        tp_shard = (moe.tp_rank, moe.tp_size)
        both = self._allocate(hidden, 2 * inner, 2, len(self._local_experts), rank)
        kept = _kept_rows([full] * 2, [inner] * 2, *tp_shard)
        self._gate_up = replace(both, width=2 * full, kept_outputs=kept)
        gate = replace(both, width=full, kept_outputs=kept[:inner])
        self._down = replace(
            self._allocate(inner, hidden, 1, len(self._local_experts), rank), input_part=tp_shard
        )
        self._parts = {  # keyed by the usual name and by the checkpoint's name
            ("gate_proj", experts.ckpt_gate_proj_name): gate,
            ("up_proj", experts.ckpt_up_proj_name): replace(gate, start=inner),
            ("down_proj", experts.ckpt_down_proj_name): self._down,
        }
        layer.register_forward_pre_hook(partial(self._forward_pre_hook, experts.quant_method))

    def take(self, name: str, factors: dict[str, Factors]) -> Terms:
        terms: Terms = {}
        # PEFT wraps the layer once for each parameter, gate and up first.
        if wrapped := factors.pop(f"{name}.base_layer", None):
            self._put_gate_up(terms, name, *self._unstack(name, *wrapped))
        if name in factors:
            a, b = self._unstack(name, *factors.pop(name))
            is_down = wrapped or not self._gate_up.fits(a, b)
            (self._down.put if is_down else self._put_gate_up)(terms, name, a, b)
        if terms:
            return terms
        for spellings, target in self._parts.items():
            pairs: list[Factors | None] = []
            for expert in range(self._count):
                usual, other = (f"{name}.{expert}.{part}" for part in spellings)
                pairs.append(pair := factors.pop(key := usual if usual in factors else other, None))
                if pair:
                    target.check(key, *pair)
            if any(pairs):
                target.put(
                    terms, name, *(factor[self._local_experts] for factor in _stack_experts(pairs))
                )
        return terms

    def _put_gate_up(self, terms: Terms, name: str, a: Tensor, b: Tensor) -> None:
        if self._is_interleaved:
            b = torch.cat([b[:, ::2], b[:, 1::2]], 1)
        self._gate_up.put(terms, name, a, b)

    def _unstack(self, name: str, a: Tensor, b: Tensor) -> Factors:
        if len(a) % self._count or b.shape[1] != len(a):
            raise ValueError(f"{name} lacks LoRA matrices for some of {self._count} experts.")
        a = a.unflatten(0, (self._count, -1))
        b = b.unflatten(1, (-1, self._count)).permute(2, 0, 1)
        return a[self._local_experts], b[self._local_experts]

    def _forward_pre_hook(self, method: Any, *_: object) -> None:
        method.hook = self._add if _num_lora_tokens() else None  # without a hook, kernels fuse more

    def _add(
        self, weight_name: str, rows: Tensor, result: Tensor, owners: ExpertOwners, counts: Tensor
    ) -> Tensor:
        stack = self.stacks[weight_name == "w2"]
        slots = self.punica_wrapper.tokens
        stack.add_grouped(result, rows, slots.first(_num_lora_tokens()), owners.tokens, counts)
        return result


def _stack_experts(pairs: Sequence[Factors | None]) -> Factors:
    """Stack the experts' matrices, with zeros for missing experts and for smaller ranks."""
    widest = max(filter(None, pairs), key=lambda pair: len(pair[0]))
    a, b = (factor.new_zeros(len(pairs), *factor.shape) for factor in widest)
    for expert, pair in enumerate(pairs):
        if pair:
            a[expert, : len(pair[0])], b[expert, :, : len(pair[0])] = pair
    return a, b


def disable_norm_quant_fusion(model: nn.Module) -> None:
    """Turn off norm and quant fusion in passes with LoRA, which needs the norm's float output."""
    for norm in model.modules():
        if isinstance(norm, RMSNormQuant) and norm.next_linear is not None:

            def choose(norm: Any, _: object, next_linear: object = norm.next_linear) -> None:
                norm.next_linear = None if _num_lora_tokens() else next_linear

            norm.register_forward_pre_hook(choose)
