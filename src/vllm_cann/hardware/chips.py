"""What each Ascend chip can do."""

from dataclasses import dataclass, replace

GIB = 2**30


@dataclass(frozen=True)
class Chip:
    name: str
    soc_names: tuple[str, ...]  # how SOC_VERSION begins; the first is a whole name
    soc_versions: range  # of `torch_npu.npu.get_soc_version()`
    pci_id: int
    devices_per_node: int
    memory: int  # of one device, in the largest model
    bandwidth: float  # of that memory, in bytes a second, as published
    dtypes: tuple[str, ...]  # the 16-bit floats that it computes in, the preferred one first
    weight_bits: tuple[int, ...]  # of the integer weights that it multiplies
    # The 310P: matrices and caches are in NZ, attention comes from ATB, and fewer operators are
    # fused. The A2 and A3 have fused infer attention.
    is_inference_series: bool
    block_sizes: tuple[int, ...]  # the preferred one first
    largest_head: int  # head sizes are multiples of 16 up to this
    block_elements: int  # the most that block size * head size may be
    most_requests: int  # in one call to attention; likewise the next two, where they are limited
    most_tokens: int | None = None
    most_heads_per_kv_head: int | None = None
    streams: int = 2048
    has_broadcast: bool = True  # in HCCL
    reduces_int64: bool = True
    has_int32_sums: bool = True  # as the result of an integer product
    has_fast_all_to_all: bool = False  # so that it beats sending every token to every rank
    has_super_pods: bool = False  # of hosts that share one HCCS network
    mc2_ranks: int | None = None  # the fewest that MC2 sends tokens between, if the chip has it
    mc2_tokens: int = 0  # the most that one rank may send in a call
    mc2_equal_tokens: bool = False  # whether all ranks must pass the same number
    mc2_hidden_sizes: range = range(0)  # as documented; the simulator allows smaller ones
    mc2_experts_per_rank: int | None = None  # the most, where that is limited

    def block_sizes_for(self, head_size: int) -> list[int]:
        """Empty if attention cannot take the head size at all."""
        if head_size % 16 or head_size > self.largest_head:
            return []
        return [size for size in self.block_sizes if size * head_size <= self.block_elements]

    def __str__(self) -> str:
        return f"Ascend {self.name.upper()}"


A2 = Chip(
    name="a2",
    soc_names=("Ascend910B1", "Ascend910B"),
    soc_versions=range(220, 226),
    pci_id=0xD802,
    devices_per_node=8,
    memory=64 * GIB,
    bandwidth=1.6e12,
    dtypes=("bfloat16", "float16"),
    weight_bits=(8, 4),
    is_inference_series=False,
    block_sizes=(128, 256, 384, 512),
    largest_head=496,
    block_elements=512 * 496,
    most_requests=4096,
    most_tokens=65536,
    most_heads_per_kv_head=64,
    mc2_ranks=16,
    mc2_tokens=256,
    mc2_hidden_sizes=range(32, 7168 + 1, 32),
    mc2_experts_per_rank=24,
)
A3 = replace(
    A2,
    name="a3",
    soc_names=("Ascend910_9391", "Ascend910_93"),
    soc_versions=range(250, 256),
    pci_id=0xD803,
    devices_per_node=16,
    has_fast_all_to_all=True,
    has_super_pods=True,
    mc2_ranks=2,
    mc2_tokens=512,
    mc2_equal_tokens=True,
    mc2_hidden_sizes=range(1024, 8192 + 1),
    mc2_experts_per_rank=None,
)
P310 = Chip(
    name="310p",
    soc_names=("Ascend310P3", "Ascend310P"),
    soc_versions=range(200, 206),
    pci_id=0xD500,
    devices_per_node=8,
    memory=48 * GIB,
    bandwidth=204e9,
    dtypes=("float16",),
    weight_bits=(8,),
    is_inference_series=True,
    block_sizes=(128, 64),
    largest_head=256,
    block_elements=16384,
    most_requests=2000,
    has_broadcast=False,
    reduces_int64=False,
    has_int32_sums=False,
)
CHIPS = {chip.name: chip for chip in (P310, A2, A3)}
