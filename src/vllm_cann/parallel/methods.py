"""Which way tokens take to their experts. Every rank must come to the same answer."""

from dataclasses import dataclass
from enum import StrEnum

from vllm_cann.hardware import Chip


class Method(StrEnum):
    ALL_GATHER = "all_gather"  # every rank sees every token
    ALL_TO_ALL = "all_to_all"  # a token goes only to its experts, by counts that the host reads
    MC2 = "mc2"  # likewise in one operator, which a graph can hold


@dataclass(frozen=True)
class MethodRule:
    chip: Chip | None
    expert_ranks: int  # 1 without expert parallelism
    tensor_ranks: int
    slots: int  # experts on each rank
    hidden_size: int
    largest_graph: int  # in tokens; without graphs, the most requests
    needs_every_token: bool = False  # LoRA, or routing that gives each rank a choice of each token
    forced: Method | None = None

    @property
    def mc2_capacity(self) -> int:
        """The most tokens of a DP rank that MC2 takes, or 0 where it is never used."""
        chip = self.chip
        if not (chip and chip.mc2_ranks) or self.expert_ranks < chip.mc2_ranks:
            return 0
        is_suited = not self.needs_every_token and self.slots <= (
            chip.mc2_experts_per_rank or self.slots
        )
        is_suited &= self.hidden_size in chip.mc2_hidden_sizes
        if not (self.forced is Method.MC2 or (self.forced is None and is_suited)):
            return 0
        share = -(-self.largest_graph // self.tensor_ranks)
        return min(share, chip.mc2_tokens) * self.tensor_ranks

    def method(self, most_tokens: int) -> Method:
        """Given the tokens of the DP rank that has the most."""
        if most_tokens <= self.mc2_capacity:
            return Method.MC2
        if self.forced in (Method.ALL_GATHER, Method.ALL_TO_ALL):
            return self.forced
        is_fast = self.chip is not None and self.chip.has_fast_all_to_all
        if is_fast and self.expert_ranks > 1 and not self.needs_every_token:
            return Method.ALL_TO_ALL
        return Method.ALL_GATHER
