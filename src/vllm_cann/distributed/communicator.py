"""The device communicator through which vLLM's layers call collectives."""

from functools import cached_property
from typing import Any

from torch import Tensor
from torch.distributed.constants import default_pg_timeout
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.utils import get_distributed_timeout_or_none

from vllm_cann.distributed.comm_group import CommGroup, connect_on_host
from vllm_cann.distributed.dp_sync import get_forward_metadata


class Communicator(DeviceCommunicatorBase):
    """vLLM's communicator interface, implemented with a `CommGroup`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        assert self.device_group is not None
        timeout = get_distributed_timeout_or_none() or default_pg_timeout
        connect_on_host(self.device_group, timeout.total_seconds())

    @cached_property
    def _comm_group(self) -> CommGroup:
        assert self.device_group is not None
        return CommGroup(self.device_group)

    def all_reduce(self, input_: Tensor) -> Tensor:
        if (metadata := get_forward_metadata()) and metadata.uses_flashcomm:
            return input_  # the next norm reduce-scatters it
        return self._comm_group.all_reduce(input_)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        return self._comm_group.all_gather(input_, dim)

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        return self._comm_group.reduce_scatter(input_.movedim(dim, 0)).movedim(0, dim).contiguous()
