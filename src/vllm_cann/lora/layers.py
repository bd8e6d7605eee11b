"""LoRA on vLLM's layers.

vLLM's own wrappers fix a layout for their Triton kernels, need its modular kernel for experts, and
rename the parameters of what they wrap. These hook into a layer, and leave the model as it is.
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
from vllm_cann.model_loader.quant_tracker import outputs_by_shard
from vllm_cann.moe.method import held_experts
from vllm_cann.ops.lora import LoRAMapping, LoRAWeights, StackedLoRAShape, StackedLoRAWeights
from vllm_cann.ops.moe import ExpertOwners
from vllm_cann.quantization.norm_quant import RMSNormQuant

Factors = tuple[Tensor, Tensor]  # a and b as in an adapter's file, with the scaling in b
Terms = dict[StackedLoRAWeights, list[LoRAWeights]]


class SlotBuffer:
    """The slot of each row of a step, at a fixed address. It is sent only when it changes."""

    def __init__(self, rows: int, slot_count: int) -> None:
        self._ops, self._slot_count = current_backend(), slot_count
        self._host = np.full(rows, -1, np.int32)
        self._device = self._ops.to_device(self._host.copy(), torch.int32)
        self._views: dict[int, LoRAMapping] = {}
        self.lora_rows = 0  # all of the step's, or 0 if none has an adapter

    def put(self, slots: NDArray[np.int32]) -> None:
        self.lora_rows = len(slots) if slots.max(initial=-1) >= 0 else 0
        padded = np.full_like(self._host, -1)
        padded[: len(slots)] = slots
        if not np.array_equal(padded, self._host):
            self._host[:] = padded
            self._ops.upload(torch.from_numpy(self._host), self._device)

    def first(self, rows: int) -> LoRAMapping:
        """The same object for each layer, so that a back end can share what it derives."""
        if rows not in self._views:
            self._views[rows] = LoRAMapping(
                self._device[:rows], self._host[:rows], self._slot_count
            )
        return self._views[rows]


class PunicaWrapper:
    """What vLLM's manager hands to every layer: which adapter each row of the step has."""

    def __init__(self, tokens: int, max_batches: int, device: object, lora_config: LoRAConfig):
        self.tokens = SlotBuffer(tokens, lora_config.max_loras)
        self.samples = SlotBuffer(tokens, lora_config.max_loras)  # drafts are sampled after too


def _current_pass() -> BatchDescriptor | None:
    return get_forward_context().batch_descriptor if is_forward_context_available() else None


def _adapted_tokens() -> int:
    """All the tokens of the current pass, or 0 if it is one for the base model alone."""
    batch = _current_pass()
    return batch.num_tokens if batch and batch.num_active_loras else 0


@dataclass(frozen=True)
class LoRATarget:
    """The outputs of a layer that one pair of factors changes."""

    bank: StackedLoRAWeights
    start: int
    width: int  # in the adapter's file
    # What this rank keeps of the factors: one of so many equal runs of inputs, and these outputs.
    input_part: tuple[int, int] = (0, 1)
    kept_outputs: Tensor | slice = field(default_factory=lambda: slice(None))

    @property
    def inputs(self) -> int:
        return self.bank.shape.inputs * self.input_part[1]

    def fits(self, a: Tensor, b: Tensor) -> bool:
        return a.shape[-1] == self.inputs and b.shape[-2:] == (self.width, a.shape[-2])

    def check(self, name: str, a: Tensor, b: Tensor) -> None:
        shape, rank = self.bank.shape, a.shape[-2]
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
        """Of factors that have a first dimension for groups."""
        self.check(name, a, b)
        part, parts = self.input_part
        term = LoRAWeights(a.chunk(parts, -1)[part], b[:, self.kept_outputs], self.start)
        terms.setdefault(self.bank, []).append(term)


def _kept_rows(wholes: Sequence[int], owns: Sequence[int], rank: int, ranks: int) -> Tensor:
    """Of projections that lie end to end. Ranks that outnumber the KV heads keep the same."""
    runs = zip(accumulate(wholes, initial=0), wholes, owns, strict=False)
    return torch.cat(
        [
            torch.arange(own, device="cpu") + start + rank * (whole // own) // ranks * own
            for start, whole, own in runs
        ]
    )


class LayerWithLoRA(BaseLayerWithLoRA):
    """Holds a layer's banks for vLLM's manager. It is no part of the model."""

    punica_wrapper: Any  # ours
    is_reached = True

    def __init__(self, config: LoRAConfig) -> None:
        super().__init__()
        self._config = config
        self.banks: list[StackedLoRAWeights] = []

    def _allocate(
        self, inputs: int, outputs: int, terms: int = 1, groups: int = 1, rank: int | None = None
    ) -> LoRATarget:
        config, dtype = self._config, self._config.lora_dtype
        assert isinstance(dtype, torch.dtype)
        sizes = config.max_loras, inputs, outputs, terms, rank or config.max_lora_rank
        self.banks.append(current_backend().lora.allocate(StackedLoRAShape(*sizes, dtype, groups)))
        return LoRATarget(self.banks[-1], 0, outputs)

    def take(self, name: str, factors: dict[str, Factors]) -> Terms:
        """Remove from an adapter's `factors` those of this layer, were it called `name`."""
        terms: Terms = {}
        for key, target in self._targets(name, name in factors).items():
            if key in factors:
                a, b = factors.pop(key)
                target.put(terms, key, a[None], b[None])
        return terms

    def _targets(self, name: str, is_whole: bool) -> dict[str, LoRATarget]:
        return {name: LoRATarget(self.banks[0], 0, self.banks[0].shape.outputs)}

    def store(self, slot: int, terms: Terms) -> None:
        for bank in self.banks:
            bank.store(slot, terms.get(bank, ()))

    # What vLLM's manager calls

    def set_lora(self, index: int, lora_a: Any, lora_b: Any) -> None:
        self.store(index, lora_a)

    def reset_lora(self, index: int) -> None:
        self.store(index, {})


class LinearWithLoRA(LayerWithLoRA):
    """The pass at start shows whether the model calls it with a row for each token. Some are only
    read for their weights, such as MLA's kv_b_proj and Mamba's conv1d."""

    is_reached = False

    def __init__(self, config: LoRAConfig, layer: Any, parts: Sequence[str]) -> None:
        """`parts` names the projections that the layer fuses."""
        super().__init__(config)
        is_fused = len(wholes := [*outputs_by_shard(layer).values()]) > 1
        owns = getattr(layer, "output_partition_sizes", wholes) if layer.tp_size > 1 else wholes
        wholes, owns = (sizes if is_fused else [sum(sizes)] for sizes in (wholes, owns))
        self._parts = parts if len(parts) <= len(wholes) else ()
        splits_inputs = isinstance(layer, RowParallelLinear)
        input_part = (layer.tp_rank, layer.tp_size) if splits_inputs else (0, 1)
        inputs = layer.input_size // input_part[1]
        bank = self._allocate(inputs, sum(owns), max(1, len(self._parts))).bank

        def target(start: int, end: int) -> LoRATarget:
            kept = _kept_rows(wholes[start:end], owns[start:end], layer.tp_rank, layer.tp_size)
            return LoRATarget(bank, sum(owns[:start]), sum(wholes[start:end]), input_part, kept)

        # With fewer names than projections, the first name spans several.
        edges = [0, *range(len(wholes) + 1 - len(self._parts), len(wholes) + 1)]
        self._whole, self._by_part = target(0, len(wholes)), [*starmap(target, pairwise(edges))]
        layer.register_forward_hook(self._after)
        if layer.tp_size > 1 and getattr(layer, "reduce_results", False):
            layer.reduce_results = False  # until this rank's part of the adapter is in
            layer.register_forward_hook(_sum_over_ranks)

    def _targets(self, name: str, is_whole: bool) -> dict[str, LoRATarget]:
        if is_whole:
            return {name: self._whole}
        parent = name.removesuffix(name.rpartition(".")[2])
        return {parent + part: t for part, t in zip(self._parts, self._by_part, strict=True)}

    def _after(self, layer: nn.Module, inputs: tuple[Any, ...], result: Any) -> None:
        batch, (bank,) = _current_pass(), self.banks
        out: Tensor = result[0] if isinstance(result, tuple) else result
        if not (batch and inputs and out.numel() == batch.num_tokens * bank.shape.outputs):
            return
        self.is_reached = True
        if tokens := _adapted_tokens():
            rows = inputs[0].reshape(tokens, -1).to(bank.shape.dtype)
            bank.add(out.view(tokens, -1), rows, self.punica_wrapper.tokens.first(tokens))


def _sum_over_ranks(layer: nn.Module, inputs: object, result: Any) -> Any:
    if isinstance(result, tuple):
        return tensor_model_parallel_all_reduce(result[0]), *result[1:]
    return tensor_model_parallel_all_reduce(result)


class EmbeddingWithLoRA(LayerWithLoRA):
    def __init__(self, config: LoRAConfig, layer: Any) -> None:
        super().__init__(config)
        self._allocate(layer.org_vocab_size, layer.embedding_dim)
        layer.register_forward_hook(self._after)

    def _after(self, layer: nn.Module, inputs: tuple[Tensor], out: Tensor) -> None:
        slots = self.punica_wrapper.tokens
        # A model that takes pictures looks its tokens up before the pass.
        tokens = _adapted_tokens() if _current_pass() else slots.lora_rows
        if tokens and inputs[0].numel() == tokens:
            self.banks[0].add(out.view(tokens, -1), inputs[0].reshape(tokens), slots.first(tokens))


class LMHeadWithLoRA(LayerWithLoRA):
    """Its rows are the sampled tokens: vLLM refuses to score prompts when the head is adapted."""

    def __init__(self, config: LoRAConfig, layer: Any) -> None:
        super().__init__(config)
        whole = self._allocate(layer.embedding_dim, layer.num_embeddings_per_partition)
        own = slice(
            layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index
        )
        self._target = replace(whole, width=layer.org_vocab_size, kept_outputs=own)
        layer.adapt_logits = self._add

    def _targets(self, name: str, is_whole: bool) -> dict[str, LoRATarget]:
        return {name: self._target}

    def _add(self, logits: Tensor, hidden: Tensor) -> None:
        self.banks[0].add(logits, hidden, self.punica_wrapper.samples.first(len(hidden)))


class MoEWithLoRA(LayerWithLoRA):
    """It takes factors for each expert, or PEFT's stacked ones for the whole layer."""

    def __init__(self, config: LoRAConfig, layer: Any) -> None:
        super().__init__(config)
        experts = layer.routed_experts
        hidden, inner = experts.hidden_size, experts.intermediate_size_per_partition
        moe, rank = experts.moe_config, config.max_expert_lora_rank
        self._count, self._held = moe.num_logical_experts, held_experts(experts)
        whole, place = inner * moe.tp_size, (moe.tp_rank, moe.tp_size)
        both = self._allocate(hidden, 2 * inner, 2, len(self._held), rank)
        kept = _kept_rows([whole] * 2, [inner] * 2, *place)
        self._gate_up = replace(both, width=2 * whole, kept_outputs=kept)
        gate = replace(both, width=whole, kept_outputs=kept[:inner])
        self._down = replace(
            self._allocate(inner, hidden, 1, len(self._held), rank), input_part=place
        )
        self._parts = {  # each by its usual name, and by the checkpoint's
            ("gate_proj", experts.ckpt_gate_proj_name): gate,
            ("up_proj", experts.ckpt_up_proj_name): replace(gate, start=inner),
            ("down_proj", experts.ckpt_down_proj_name): self._down,
        }
        layer.register_forward_pre_hook(partial(self._before, experts.quant_method))

    def take(self, name: str, factors: dict[str, Factors]) -> Terms:
        terms: Terms = {}
        # PEFT wraps the layer once for each parameter, gate and up first.
        if wrapped := factors.pop(f"{name}.base_layer", None):
            self._gate_up.put(terms, name, *self._unstack(name, *wrapped))
        if name in factors:
            a, b = self._unstack(name, *factors.pop(name))
            is_down = wrapped or not self._gate_up.fits(a, b)
            (self._down if is_down else self._gate_up).put(terms, name, a, b)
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
                target.put(terms, name, *(factor[self._held] for factor in _stack(pairs)))
        return terms

    def _unstack(self, name: str, a: Tensor, b: Tensor) -> Factors:
        if len(a) % self._count or b.shape[1] != len(a):
            raise ValueError(f"{name} does not have factors for each of {self._count} experts.")
        a, b = a.unflatten(0, (self._count, -1)), b.unflatten(1, (-1, self._count)).permute(2, 0, 1)
        return a[self._held], b[self._held]

    def _before(self, method: Any, *_: object) -> None:
        method.hook = self._add if _adapted_tokens() else None  # without one, it fuses more

    def _add(
        self, product: str, rows: Tensor, result: Tensor, owners: ExpertOwners, counts: Tensor
    ) -> Tensor:
        bank, slots = self.banks[product == "w2"], self.punica_wrapper.tokens
        bank.add_grouped(result, rows, slots.first(_adapted_tokens()), owners.tokens, counts)
        return result


def _stack(pairs: Sequence[Factors | None]) -> Factors:
    """Zeros stand for the experts that have none, and for the ranks that some lack."""
    widest = max(filter(None, pairs), key=lambda pair: len(pair[0]))
    a, b = (factor.new_zeros(len(pairs), *factor.shape) for factor in widest)
    for expert, pair in enumerate(pairs):
        if pair:
            a[expert, : len(pair[0])], b[expert, :, : len(pair[0])] = pair
    return a, b


def keep_norms_from_rounding(model: nn.Module) -> None:
    """In a pass with adapters, that is: they read a norm's floats, not its rounded result."""
    for norm in model.modules():
        if isinstance(norm, RMSNormQuant) and norm.next_linear is not None:

            def choose(norm: Any, _: object, reader: object = norm.next_linear) -> None:
                norm.next_linear = None if _adapted_tokens() else reader

            norm.register_forward_pre_hook(choose)
