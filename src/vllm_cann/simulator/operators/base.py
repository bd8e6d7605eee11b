"""What the simulator knows of one operator."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import ClassVar

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import Chips

Results = Tensor | Sequence[Tensor | None] | None
Blocks = tuple[Sequence[Tensor], Tensor] | None
OPERATORS: dict[str, "Operator"] = {}


class Call(SimpleNamespace):
    """An operator's arguments under the names in its schema, with defaults filled in."""


class Operator:
    """Subclass it as `class RmsNorm(Operator, name="npu::npu_rms_norm", chips=...)`.

    Before `check`, the dispatcher has refused what no operator takes: a type that the chip lacks,
    and a tensor whose device or format is not as the three tuples below say.
    """

    on_host: ClassVar[tuple[str, ...]] = ()  # tensors that must be CPU tensors
    in_nz: ClassVar[tuple[str, ...]] = ()  # tensors that may be NZ; all others must not be
    overwrites: ClassVar[tuple[str, ...]] = ()  # tensors written, though the schema does not say so
    crosses_devices = False

    chips: ClassVar[Chips | None] = None  # given with `name`; torch's own operators have none

    def __init_subclass__(cls, name: str | None = None, chips: Chips | None = None) -> None:
        if name:
            assert chips, f"{name} must list the chips that have it"
            cls.chips = chips
            OPERATORS[name] = cls()

    def may_be_on_host(self, name: str, tensor: Tensor) -> bool:
        return False

    def freeze(self, call: Call) -> None:
        """Add to the call any state of the host that the kernel takes at its launch."""

    def check(self, call: Call, chip: Chip) -> None:
        """Limits on shapes, types, strides, formats and host values. Reads no device memory."""

    def check_values(self, call: Call, chip: Chip) -> None:
        """Limits on what device memory holds, such as masks and indices. Tensors as `compute`'s."""

    def blocks_used(self, call: Call, chip: Chip) -> Blocks:
        """Tensors of which it touches only some places in dimension 0, and those places. So a
        transfer may fill one request's blocks while kernels work on those of others."""
        return None

    def compute(self, call: Call, chip: Chip) -> Results:
        """The arithmetic, on CPU tensors that alias the device's memory, NZ ones by logical index.

        Each result is rounded into the output that torch_npu made for it, and None leaves that one
        alone. An operator that returns nothing writes into its arguments.
        """
        raise NotImplementedError

    def sketch(self, call: Call) -> Results:
        """In a dry run: the integer results that zeros would misstate. Reads only integers."""
        return None


def in_turn(scores: Tensor, count: int) -> Tensor:
    """So many choices for each row, spread evenly over the columns."""
    return torch.arange(scores.shape[:-1].numel() * count) % scores.shape[-1]


class Collective(Operator):
    """An operator that trades data with every rank of the communicator named in `group_ep`."""

    counted_as: ClassVar[str]

    def terms(self, call: Call, chip: Chip) -> str:
        """The call in words, which all ranks must agree on."""
        raise NotImplementedError

    def pack(self, call: Call, chip: Chip) -> list[tuple[Tensor, Tensor]]:
        """For each rank, int32 labels [rows, 2], which are not counted, and uint8 rows."""
        raise NotImplementedError

    def unpack(self, call: Call, chip: Chip, arrived: list[tuple[Tensor, Tensor]]) -> Results:
        """In the place of `compute`. What each rank packed for this one has arrived flat."""
        raise NotImplementedError

    def buffer_bytes(self, call: Call, chip: Chip) -> int:
        """The least that HCCL_BUFFSIZE must give."""
        return 0
