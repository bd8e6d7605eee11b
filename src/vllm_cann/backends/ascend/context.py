"""The base of the Ascend back end: the device and the state that its operator families share."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch_npu import npu

from vllm_cann.backends.ascend.graphs import Capture
from vllm_cann.backends.ascend.pages import AscendPages
from vllm_cann.hardware import Chip
from vllm_cann.ops import Backend

T = TypeVar("T")


@contextmanager
def _without_private_formats() -> Iterator[None]:
    npu.config.allow_internal_format = False
    try:
        yield
    finally:
        npu.config.allow_internal_format = True


class AscendContext(Backend):
    causal_mask: Tensor | None  # fused infer attention's mask, on chips with that operator

    def __init__(self, chip: Chip, index: int, nz_mode: int) -> None:
        """`nz_mode` selects the weights in NZ format: 0 none, 1 quantized ones, 2 all."""
        self.chip = chip
        self.device = torch.device("npu", index)
        self.nz_mode = 2 if chip.features.nz_weights_only else nz_mode
        npu.set_device(self.device)
        self._stream = npu.current_stream()  # cached, because the query takes up to 0.1 ms
        npu.config.allow_internal_format = True
        npu.set_compile_mode(jit_compile=False)  # or the 310P compiles a kernel for each new shape
        self.pages: AscendPages = AscendPages(self._stream, chip)
        self.capture_in_progress: Capture | None = None
        self._derived: dict[Hashable, Any] | None = None  # the cache of `once_a_pass`

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        outer = self._derived
        self._derived = {}
        try:
            yield
        finally:
            self._derived = outer

    def wrap_convolution(self, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """While private formats are allowed, torch_npu compiles a convolution for each new shape,
        and returns its result in such a format."""
        return _without_private_formats()(forward)

    def once_a_pass(self, make: Callable[..., T], *arguments: Any) -> T:
        """Call `make` once per forward pass for these arguments, which are compared by identity."""
        if self._derived is None:
            return make(*arguments)
        key = make, *map(id, arguments)
        # Keep the arguments alive, so that no other object gets their ids.
        if key not in self._derived:
            self._derived[key] = make(*arguments), arguments
        value: T = self._derived[key][0]
        return value

    def call_untraced(
        self,
        function: Callable[..., list[Tensor]],
        inputs: list[Tensor],
        shapes: list[tuple[int, ...]],
    ) -> list[Tensor]:
        """Call a function whose results have these shapes. A compiler must not look into it."""
        return function(*inputs)
