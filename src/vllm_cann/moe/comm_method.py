"""Choosing how tokens are sent to their experts. Every rank must make the same choice."""

from bisect import bisect_right
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from vllm.utils.math_utils import cdiv, round_up

from vllm_cann.hardware import Chip
from vllm_cann.hardware.devices import HCCL_BUFFER_MEGABYTES


class MoECommMethod(StrEnum):
    ALL_GATHER = "all_gather"  # every rank gets every token
    ALL_TO_ALL = "all_to_all"  # a token goes only to its experts' ranks; the host reads the counts
    MC2 = "mc2"  # all-to-all as one operator, which a graph can capture


@dataclass(frozen=True)
class MoECommSelector:
    """The facts about a launch that decide the communication method for each batch size."""

    chip: Chip | None
    expert_ranks: int  # 1 without expert parallelism
    tensor_ranks: int
    slots: int  # physical experts per rank
    hidden_size: int
    largest_graph: int  # in tokens; without graphs, the maximum number of requests
    top_k: int = 8
    buffer_bytes: int = HCCL_BUFFER_MEGABYTES * 2**20
    needs_every_token: bool = False  # set for LoRA, or if routing picks an expert on every rank
    forced: MoECommMethod | None = None

    @property
    def mc2_share(self) -> int:
        """The tokens per rank that MC2 should handle, or 0 if MC2 is never used."""
        limits = self.chip.mc2 if self.chip else None
        if limits is None or self.expert_ranks not in limits.group_sizes:
            return 0
        is_suited = not self.needs_every_token and self.hidden_size in limits.hidden_sizes
        is_suited &= self.slots <= (limits.max_experts_per_rank or self.slots)
        if not (self.forced is MoECommMethod.MC2 or (self.forced is None and is_suited)):
            return 0
        return min(cdiv(self.largest_graph, self.tensor_ranks), limits.max_tokens)

    @cached_property
    def mc2_capacity(self) -> int:
        """The most tokens per DP rank for which MC2 is used, given the HCCL buffer's size."""
        shares = range(1, self.mc2_share + 1)
        return bisect_right(shares, self.buffer_bytes, key=self.mc2_bytes) * self.tensor_ranks

    def mc2_bytes(self, share: int) -> int:
        """The HCCL buffer size for `share` tokens per rank, from torch_npu's documentation."""
        row = 2 * self.hidden_size
        ranks = self.expert_ranks
        if self.chip and self.chip.mc2 and self.chip.mc2.packs_rows:
            return 2 * (share * ranks * min(self.slots, self.top_k) * row + 2 * 2**20)
        places = ranks * self.slots * round_up(round_up(row, 32) + 64, 512)
        return 2 * share * (places + self.top_k * round_up(row, 512))

    def method(self, most_tokens: int) -> MoECommMethod:
        """The method for a step whose largest DP rank has `most_tokens` tokens."""
        if most_tokens <= self.mc2_capacity:
            return MoECommMethod.MC2
        if self.forced in (MoECommMethod.ALL_GATHER, MoECommMethod.ALL_TO_ALL):
            return self.forced
        is_fast = self.chip is not None and self.chip.features.fast_all_to_all
        if is_fast and self.expert_ranks > 1 and not self.needs_every_token:
            return MoECommMethod.ALL_TO_ALL
        return MoECommMethod.ALL_GATHER
