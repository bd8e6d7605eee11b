"""What a way of drafting must provide."""

from abc import ABC, abstractmethod

from torch import Tensor

from vllm_cann.distributed.dp_sync import DPSyncState
from vllm_cann.model_runner.request_state import InputBatch
from vllm_cann.model_runner.spec_decode.rejection_sampler import VerifyResult


class Speculator(ABC):
    """It stores its drafts in the ledger. An idle DP rank calls it too, with an empty batch."""

    def extend_dp_state(self, needs: DPSyncState, batch: InputBatch) -> DPSyncState:
        """Add what DP ranks must agree on for its passes."""
        return needs

    def observe(self, output: Tensor) -> Tensor:
        """Keep what it needs of the model's output, and return the part that the head reads."""
        return output

    @abstractmethod
    def start(self, batch: InputBatch, verdict: VerifyResult | None, dp_state: DPSyncState) -> None:
        """Do what can be queued without the verdict on the host. None asks for no drafts."""

    def finish(self) -> bool:
        """Do the rest, and say if there was any. Requests may have left since `start`."""
        return False
