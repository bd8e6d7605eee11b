"""The base of the CPU back end: what its operator families need to launch kernels."""

import torch
from torch import Tensor

from vllm_cann.backends.cpu import calls
from vllm_cann.backends.cpu.graphs import GraphRecorder
from vllm_cann.backends.cpu.library import Argument, Call, KernelLibrary, typed
from vllm_cann.backends.cpu.memory import WeightArena
from vllm_cann.ops import Backend


class CpuContext(Backend):
    device = torch.device("cpu")

    def __init__(self, library: KernelLibrary) -> None:
        self.library = library
        self.arena = WeightArena()
        self._recorder: GraphRecorder | None = None  # during a capture

    def launch(self, kernel: str, *arguments: Argument) -> None:
        self.submit(Call(kernel, arguments))

    def pack_panels(self, packed: Tensor, weight: Tensor) -> None:
        """Pack a matrix without compressing it, as the kernels of LoRA and MLA need."""
        self.launch("pack", packed, *typed(calls.source_for(packed, weight)), *packed.shape)

    def submit(self, call: Call) -> None:
        if self._recorder is None:
            self.library.run(self.library.encode(call))
        else:
            self._recorder.add(call)
