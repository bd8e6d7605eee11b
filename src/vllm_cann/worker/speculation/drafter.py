"""What a way of drafting must provide."""

from abc import ABC, abstractmethod

from torch import Tensor

from vllm_cann.parallel.passes import Needs
from vllm_cann.worker.requests import Batch
from vllm_cann.worker.speculation.verification import Verdict


class Drafter(ABC):
    """It stores its drafts in the ledger. An idle DP rank calls it too, with an empty batch."""

    def with_needs(self, needs: Needs, batch: Batch) -> Needs:
        """Add what DP ranks must agree on for its passes."""
        return needs

    def observe(self, output: Tensor) -> Tensor:
        """Keep what it needs of the model's output, and return the part that the head reads."""
        return output

    @abstractmethod
    def start(self, batch: Batch, verdict: Verdict | None, agreed: Needs) -> None:
        """Do what can be queued without the verdict on the host. None asks for no drafts."""

    def finish(self) -> bool:
        """Do the rest, and say if there was any. Requests may have left since `start`."""
        return False
