"""The base classes of simulated operators."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import SupportedChips

Results = Tensor | Sequence[Tensor | None] | None
Blocks = tuple[Sequence[Tensor], Tensor] | None
OPERATORS: dict[str, "Operator"] = {}


class Call(SimpleNamespace):
    """An operator's arguments under the names in its schema, with defaults filled in."""


class Operator:
    """The model of one operator: its limits and its arithmetic.

    Subclass it as `class RmsNorm(Operator, name="npu::npu_rms_norm", chips=...)`. Before `check`
    runs, the dispatcher refuses dtypes that the chip lacks, and tensors whose device or format
    contradicts `on_host` or `in_nz`.
    """

    on_host: ClassVar[tuple[str, ...]] = ()  # tensors that must be CPU tensors
    in_nz: ClassVar[tuple[str, ...]] = ()  # tensors that may be NZ; all others must not be
    overwrites: ClassVar[tuple[str, ...]] = ()  # tensors written, though the schema does not say so
    # CANN copies a strided tensor before the kernel, and copies it back if the kernel writes it.
    reads_strided: ClassVar[tuple[str, ...]] = ()  # tensors that it uses in place instead
    only_writes: ClassVar[tuple[str, ...]] = ()  # tensors that it only copies back
    uses_part_of: ClassVar[tuple[str, ...]] = ()  # caches and tables, whose copy is a whole copy
    reads_transposed: ClassVar[bool] = False  # true of every matmul
    crosses_devices = False

    chips: ClassVar[SupportedChips | None] = (
        None  # given with `name`; torch's own operators have none
    )

    def __init_subclass__(
        cls, name: str | None = None, chips: SupportedChips | None = None
    ) -> None:
        if name:
            assert chips, f"{name} must list the chips that have it"
            cls.chips = chips
            cls.reads_transposed |= "matmul" in name
            OPERATORS[name] = cls()

    def may_be_on_host(self, name: str, tensor: Tensor) -> bool:
        return False

    def save_host_state(self, call: Call) -> None:
        """Add to the call any state of the host that the kernel takes at its launch."""

    def check(self, call: Call, chip: Chip) -> None:
        """Limits on shapes, types, strides, formats and host values. Reads no device memory."""

    def takes_strided(self, call: Call, name: str) -> bool:
        """Whether CANN uses the strided tensor `name` without a copy."""
        return name in self.reads_strided

    def runs_on_ai_cpu(self, call: Call, chip: Chip) -> bool:
        """Whether CANN gives the call to the slow general cores. Reads no device memory."""
        return False

    def whole_copy_bytes(self, call: Call, chip: Chip) -> int:
        """The size of a contiguous tensor that CANN copies in full, to use only a part of it."""
        return 0

    def check_values(self, call: Call, chip: Chip) -> None:
        """Limits on device values, such as masks and indices. Gets `compute`'s tensors."""

    def blocks_used(self, call: Call, chip: Chip) -> Blocks:
        """The caches that the call touches only in part, and the blocks that it touches.

        This lets a KV transfer fill one request's blocks while kernels use other blocks.
        """
        return None

    def compute(self, call: Call, chip: Chip) -> Results:
        """Compute the results, on CPU tensors that alias device memory (NZ in logical order).

        Each result is cast into the output that torch_npu allocated for it. None leaves that output
        unchanged. An operator without outputs writes into its arguments.
        """
        raise NotImplementedError

    def dry_run_results(self, call: Call) -> Results:
        """The integer results of a dry run, where zeros would mislead. Reads only integers."""
        return None


def round_robin(scores: Tensor, count: int) -> Tensor:
    """`count` column indices for each row, spread evenly over the columns."""
    return torch.arange(scores.shape[:-1].numel() * count) % scores.shape[-1]


class Group(NamedTuple):
    """A communicator, as a call's arguments describe it."""

    name: str
    size: int
    rank: int | None  # None if the call does not give it


class Collective(Operator):
    """An operator that exchanges data with every rank of a communicator."""

    counted_as: ClassVar[str]
    needs_own_group: ClassVar[bool] = True  # which no other collective uses

    def group(self, call: Call) -> Group:
        return Group(call.group_ep, call.ep_world_size, call.ep_rank_id)

    def signature(self, call: Call, chip: Chip) -> str:
        """A description of the call, which must be equal on all ranks."""
        raise NotImplementedError

    def pack(self, call: Call, chip: Chip) -> list[tuple[Tensor, Tensor]]:
        """For each rank, int32 labels [rows, 2] and uint8 rows. Only rows count as traffic."""
        raise NotImplementedError

    def unpack(self, call: Call, chip: Chip, arrived: list[tuple[Tensor, Tensor]]) -> Results:
        """Compute the results from each rank's labels and flattened rows. Replaces `compute`."""
        raise NotImplementedError

    def buffer_bytes(self, call: Call, chip: Chip) -> int:
        """The smallest HCCL buffer that holds the call."""
        return 0
