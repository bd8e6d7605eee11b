"""The interface that every drafting method implements."""

from abc import ABC, abstractmethod

from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_cann.distributed.dp_sync import DPSyncState
from vllm_cann.model_runner.request_state import InputBatch
from vllm_cann.model_runner.spec_decode.rejection_sampler import VerifyResult


class Speculator(ABC):
    """A drafting method. It stores its draft tokens in `SpecDecodeState`.

    An idle DP rank calls it too, with an empty batch.
    """

    def update(self, step: SchedulerOutput) -> None:  # noqa: B027
        """Note the requests that come and go with a step, even if that step does not run."""

    def extend_dp_state(self, dp_state: DPSyncState, batch: InputBatch) -> DPSyncState:
        """Add what the DP ranks must agree on before the draft passes."""
        return dp_state

    def observe(self, output: Tensor) -> Tensor:
        """Save what drafting needs from the target's output, and return the LM head's input."""
        return output

    @abstractmethod
    def start(
        self, batch: InputBatch, verify_result: VerifyResult | None, dp_state: DPSyncState
    ) -> None:
        """Launch the drafting work that does not need the verification result on the host.

        If `verify_result` is None, no draft tokens are wanted.
        """

    def finish(self) -> bool:
        """Launch the remaining work, and return whether there was any.

        Requests may have finished or been preempted since `start`.
        """
        return False
