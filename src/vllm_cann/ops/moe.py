"""Routing tokens to experts, and running them.

A layer is `route`, `sort`, two grouped matmuls and `combine`. The steps are separate so that
sorted rows can be sent to the ranks that hold their experts. No step reads a result on the host.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional

from vllm_cann.ops.quant import (
    INT8_DYNAMIC,
    INT8_PER_TOKEN,
    QuantizedActivation,
    QuantizedLinear,
    QuantizedWeight,
    QuantSpec,
    fake_quantize,
)
from vllm_cann.ops.types import UnsupportedError

# One matrix for each expert, from `MoEOps.pack` or `MoEOps.pack_quantized`.
PackedExperts = Tensor | QuantizedLinear
# A matmul's input. It is quantized only if it was made for `next_weights` that accept that.
Rows = Tensor | QuantizedActivation


@dataclass(frozen=True)
class Routing:
    """How a token's logits become its experts and their weights."""

    top_k: int
    sigmoid: bool = False  # score by sigmoid instead of a softmax over all experts
    bias: Tensor | None = None  # [experts]: added to scores to choose, but not to weigh
    # Experts lie in equal groups, and only the best `top_groups` are open to a token. A group is
    # as good as its best expert, or with a bias, as its best two together.
    groups: int = 1
    top_groups: int = 1
    one_per_group: bool = False  # instead: the best of each of `top_k` groups, without a bias
    renormalize: bool = False  # the chosen scores then sum to 1
    scale: float = 1.0  # multiplies the weights last, as does the chosen expert's factor
    factors: Tensor | None = None  # [experts]

    def problem(self, experts: int) -> str | None:
        """Why this routing is invalid for so many experts, or None if it is valid."""
        groups = self.top_k if self.one_per_group else self.groups
        if groups < 1 or experts % groups:
            return f"{experts} experts do not form {groups} equal groups"
        if not 1 <= self.top_groups <= groups:
            return f"{self.top_groups} of {groups} groups cannot be chosen"
        most = experts // self.groups * self.top_groups
        if not 1 <= self.top_k <= most:
            return f"{self.top_k} experts cannot be chosen out of {most}"
        return None


class TokenPermutation(NamedTuple):
    """Where sorting put each token's choices. An expert's rows keep the order of their tokens."""

    counts: Tensor  # int64 [experts]: the rows of each
    places: Tensor  # int32 [tokens * top_k]: the row of each choice, or -1 if it has none


class ExpertOwners(NamedTuple):
    """The token that each sorted row belongs to."""

    tokens: Tensor  # int32 [rows]


class FusedDispatcher(Protocol):
    def __call__(
        self,
        x: Tensor,
        weights: Tensor,
        physical_ids: Tensor,
        is_real: Tensor,
        num_physical_experts: int,
        next_weights: PackedExperts,
        run: Callable[[Rows, Tensor], Tensor],
        shared: Tensor | None,
        needs_finite_padding: bool,
    ) -> Tensor:
        """Dispatch tokens to their experts' ranks, call `run`, and sum the results and `shared`.

        Each rank holds an equal, contiguous range of the physical experts. `run` gets the rows and
        counts of this rank's range. Real tokens come before padding, whose results may be NaN
        unless `needs_finite_padding` is set.
        """


class MoEOps(ABC):
    """A back end's operators for MoE layers."""

    logits_dtype: torch.dtype | None = None  # that saves `route` a cast; None is the model's dtype

    # Weights

    @abstractmethod
    def pack(self, weights: Tensor) -> Tensor:
        """As `Backend.pack_weight`, for [experts, outputs, inputs]. Raises `UnsupportedError`."""

    @abstractmethod
    def unpack(self, packed: Tensor) -> Tensor:
        """A plain copy. `Backend.plain_alias` takes packed experts too."""

    @abstractmethod
    def repack(self, packed: Tensor, weights: Tensor) -> None:
        """Overwrite `packed`, at its address. `weights` may be its plain alias."""

    @abstractmethod
    def pack_quantized(
        self, weights: Sequence[QuantizedWeight], dtype: torch.dtype
    ) -> QuantizedLinear:
        """Pack one weight for each expert. They differ only in values, scales and offsets.

        They have no bias and no static input spec. Raises `UnsupportedError`.
        """

    @abstractmethod
    def memory_by_expert(self, packed: PackedExperts) -> list[Tensor]:
        """The weights' memory, as int8 matrices with one row for each expert.

        Copying an expert's rows copies the expert. Raises `UnsupportedError`.
        """

    # Operators

    def fused_dispatcher(self, group: ProcessGroup, others: list[ProcessGroup]) -> FusedDispatcher:
        """The MC2 dispatcher for `group`. The unused groups in `others` get smaller buffers."""
        raise UnsupportedError("this device has no MC2")

    def place(
        self, chosen: Tensor, replica_indices: Tensor, table: Tensor, is_identity: bool = False
    ) -> Tensor:
        """Map chosen experts to physical ones: table[replica index, expert]. All are int32.

        Set `is_identity` if the last row holds only the number of experts, and the others map each
        expert to itself. `chosen` may then be overwritten.
        """
        return table[replica_indices[:, None], chosen]

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Weights of some float type and int32 experts, both [tokens, top_k], in any order.

        The experts are valid whatever the logits hold.
        """

    @abstractmethod
    def sort(
        self,
        x: Tensor,
        chosen: Tensor,
        experts: int,
        next_weights: PackedExperts | None = None,
        held: range | None = None,
    ) -> tuple[Rows, TokenPermutation]:
        """Copy each token once for each expert that it chose, and sort the copies by expert.

        The rows may be quantized for `next_weights`. Only experts in `held` get rows and counts.
        The unused rows at the end are undefined, and so are the results computed from them.
        """

    @abstractmethod
    def owners(self, chosen: Tensor, order: TokenPermutation) -> ExpertOwners: ...

    @abstractmethod
    def multiply(self, rows: Rows, packed: PackedExperts, counts: Tensor) -> Tensor:
        """Each expert's rows @ its matrix.T. Quantized weights first quantize the rows."""

    def bias_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type of the biases of experts that compute in `dtype`."""
        return dtype

    @abstractmethod
    def add_bias(self, rows: Tensor, bias: Tensor, counts: Tensor) -> Tensor:
        """Add to each expert's dense rows its row of `bias`. May overwrite `rows`."""

    def linear(
        self, rows: Rows, packed: PackedExperts, bias: Tensor | None, counts: Tensor
    ) -> Tensor:
        """`multiply`, and then `add_bias` if there is a bias."""
        product = self.multiply(rows, packed, counts)
        return product if bias is None else self.add_bias(product, bias, counts)

    @abstractmethod
    def swiglu(self, x: Tensor, next_weights: PackedExperts | None = None) -> Rows:
        """`Backend.swiglu`. The result may be quantized for the next experts or linear layer."""

    def multiply_swiglu(
        self,
        rows: Rows,
        packed: PackedExperts,
        counts: Tensor,
        next_weights: PackedExperts | None = None,
    ) -> Rows:
        """`swiglu` of `multiply`."""
        return self.swiglu(self.multiply(rows, packed, counts), next_weights)

    @abstractmethod
    def combine(
        self, rows: Tensor, order: TokenPermutation, weights: Tensor, has_gaps: bool = False
    ) -> Tensor:
        """Each token's rows, weighted and summed.

        Set `has_gaps` if some choices may have no row. The unused rows may then be overwritten.
        """


@dataclass(frozen=True)
class _Dequantized(QuantizedLinear):
    matrices: Tensor
    input_spec: QuantSpec | None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {"matrices": self.matrices}


class ReferenceMoE(MoEOps):
    def pack(self, weights: Tensor) -> Tensor:
        return weights.clone()

    def unpack(self, packed: Tensor) -> Tensor:
        return packed.clone()

    def repack(self, packed: Tensor, weights: Tensor) -> None:
        packed.copy_(weights)

    def pack_quantized(
        self, weights: Sequence[QuantizedWeight], dtype: torch.dtype
    ) -> QuantizedLinear:
        requested = weights[0].input_spec
        input_spec = INT8_PER_TOKEN if requested == INT8_DYNAMIC else requested
        return _Dequantized(torch.stack([weight.dequantize() for weight in weights]), input_spec)

    def memory_by_expert(self, packed: PackedExperts) -> list[Tensor]:
        assert isinstance(packed, Tensor | _Dequantized)
        return [
            (packed if isinstance(packed, Tensor) else packed.matrices).flatten(1).view(torch.int8)
        ]

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(1)
        merit = scores if routing.bias is None else scores + routing.bias
        groups = merit.unflatten(
            1, (routing.top_k if routing.one_per_group else routing.groups, -1)
        )
        if routing.one_per_group:
            chosen = groups.argmax(2) + torch.arange(routing.top_k) * groups.shape[2]
        else:
            worth = groups.topk(1 if routing.bias is None else 2).values.sum(2)
            closed = worth.argsort(dim=1, descending=True)[:, routing.top_groups :]
            groups = groups.scatter(
                1, closed[..., None].expand(-1, -1, groups.shape[2]), -torch.inf
            )
            chosen = groups.flatten(1).topk(routing.top_k).indices
        weights = scores.gather(1, chosen)
        if routing.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        if routing.factors is not None:
            weights = weights * routing.factors[chosen]
        return weights * routing.scale, chosen.int()

    def sort(
        self,
        x: Tensor,
        chosen: Tensor,
        experts: int,
        next_weights: PackedExperts | None = None,
        held: range | None = None,
    ) -> tuple[Rows, TokenPermutation]:
        held, numbers = held or range(experts), chosen.flatten()
        is_absent = (numbers < held.start) | (numbers >= held.stop)
        choices = numbers.masked_fill(is_absent, experts).argsort(stable=True)
        counts = numbers.bincount(minlength=experts)[held.start : held.stop]
        order = TokenPermutation(counts, choices.argsort().int().masked_fill(is_absent, -1))
        return x[choices // chosen.shape[1]], order

    def owners(self, chosen: Tensor, order: TokenPermutation) -> ExpertOwners:
        places = order.places.masked_fill(order.places < 0, chosen.numel())
        return ExpertOwners((places.argsort() // chosen.shape[1]).int())

    def multiply(self, rows: Rows, packed: PackedExperts, counts: Tensor) -> Tensor:
        assert isinstance(rows, Tensor) and isinstance(packed, Tensor | _Dequantized)
        inputs = rows.float()
        matrices = packed if isinstance(packed, Tensor) else packed.matrices
        if isinstance(packed, _Dequantized) and packed.input_spec is not None:
            inputs = fake_quantize(inputs, packed.input_spec)
        parts = zip(
            torch.split(inputs[: counts.sum()], counts.tolist()), matrices.float(), strict=True
        )
        results = torch.cat([part @ matrix.T for part, matrix in parts]).to(rows.dtype)
        return functional.pad(results, (0, 0, 0, len(rows) - len(results)))

    def add_bias(self, rows: Tensor, bias: Tensor, counts: Tensor) -> Tensor:
        by_row = bias.float().repeat_interleave(counts, 0)
        return (rows + functional.pad(by_row, (0, 0, 0, len(rows) - len(by_row)))).to(rows.dtype)

    def swiglu(self, x: Tensor, next_weights: PackedExperts | None = None) -> Rows:
        gate, up = x.float().chunk(2, 1)
        return (functional.silu(gate) * up).to(x.dtype)

    def combine(
        self, rows: Tensor, order: TokenPermutation, weights: Tensor, has_gaps: bool = False
    ) -> Tensor:
        by_token = functional.pad(rows, (0, 0, 0, 1))[order.places].view(*weights.shape, -1).float()
        return (by_token * weights[..., None]).sum(1).to(rows.dtype)
