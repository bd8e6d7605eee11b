"""vLLM's collectives, as its layers call them."""

from functools import cached_property

import torch
from torch import Tensor
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

from vllm_cann.distributed.comm_group import CommGroup
from vllm_cann.distributed.dp_sync import get_forward_metadata


class Communicator(DeviceCommunicatorBase):
    @cached_property
    def _peers(self) -> CommGroup:
        assert self.device_group is not None
        return CommGroup(self.device_group)

    def all_reduce(self, input_: Tensor) -> Tensor:
        if (this := get_forward_metadata()) and this.uses_flashcomm:
            return input_  # the next norm sums it
        return self._peers.all_reduce(input_)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        gathered = self._peers.all_gather(input_)
        return torch.cat(gathered.chunk(self._peers.size), dim) if dim % input_.dim() else gathered

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        return self._peers.reduce_scatter(input_.movedim(dim, 0)).movedim(0, dim).contiguous()
