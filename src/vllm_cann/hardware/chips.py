"""What each Ascend chip can do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class Operators:
    """The operators that only some chips have. A field is true if this chip has the operator."""

    mla: bool  # MLA, with its cache and rope operators
    sparse_attention: bool  # the lightning indexer, and MLA over the positions that it selects
    moe_routing: bool  # top-k gating, and the permutation of tokens
    grouped_matmul_swiglu_quant: bool  # else W8A8 experts use `npu_quant_grouped_matmul_dequant`
    weight_only_grouped_matmul: bool  # quantized experts on float activations
    norm_quant: bool  # an RMS norm that is fused with the quantization of its result
    quantized_kv_attention: bool  # attention that reads an int8 KV cache
    rotary_mul: bool  # rope for any head size
    top_k_top_p: bool
    mla_prolog: bool  # MLA's projections, norms, rope and cache write in one operator
    qkv_norm_rope_cache: bool  # the norms of queries and keys, rope and the cache write in one
    gemma_rms_norm: bool
    clipped_swiglu: bool
    matmul_reduce_scatter: bool
    dequant_swiglu_quant: bool
    float32_matmul: bool
    quant_matmul_int32_result: bool
    quant_matmul_float_bias: bool
    quant_matmul_group_scales: bool


@dataclass(frozen=True, kw_only=True)
class Features:
    """The other ways in which chips differ."""

    datadist: bool  # CANN's LLMDataDist, and HIXL, which Mooncake uses
    ge: bool  # CANN's graph engine can convert its attention
    fusion_patterns: bool  # npugraph_ex's patterns use only operators that it has
    nz_weights_only: bool  # its matmuls read weights in NZ, and quantized ones as [outputs, inputs]
    # Matmuls need multiples of 16, dynamic quantization rows of 32, and SwiGLU rows of 64.
    needs_aligned_shapes: bool
    fast_all_to_all: bool  # it beats sending every token to every rank
    super_pods: bool  # hosts share one HCCS network


@dataclass(frozen=True, kw_only=True)
class MC2Limits:
    """The limits of MC2, the operators that dispatch tokens to experts and combine the results."""

    group_sizes: Sequence[int]  # in ranks, as documented
    max_tokens: int  # that one rank may send in a call
    takes_mask: bool  # of the real tokens; such a chip's combine also adds the shared experts
    packs_rows: bool  # in the HCCL buffer; else each expert has room for every token
    hidden_sizes: range  # as documented; the simulator allows smaller ones
    max_experts_per_rank: int | None


@dataclass(frozen=True, kw_only=True)
class HcclLimits:
    """The limits of HCCL, the library of collectives."""

    spans_hosts: bool
    max_all_to_all_ranks: int | None
    is_send_certain: bool  # false if its documentation disagrees on send and receive
    connects_first: bool  # a group must connect before device memory is allocated
    has_aiv: bool  # HCCL_OP_EXPANSION_MODE=AIV
    rdma_timeouts: range  # of HCCL_RDMA_TIMEOUT
    exec_timeouts: range  # of HCCL_EXEC_TIMEOUT, without AIV


@dataclass(frozen=True, kw_only=True)
class Chip:
    """One kind of Ascend chip. No field has a default, so a new chip must answer each."""

    name: str
    soc_names: tuple[str, ...]  # how SOC_VERSION begins; the first is a whole name
    soc_versions: range  # of `torch_npu.npu.get_soc_version()`
    pci_id: int
    devices_per_node: int
    memory: int  # of one device, in the largest model
    bandwidth: float  # of that memory, in bytes a second, as published
    dtypes: tuple[str, ...]  # the 16-bit floats that it computes in, the preferred one first
    weight_bits: tuple[int, ...]  # of the integer weights that it multiplies
    kv_cache_layout: str  # chips with the same name here can exchange KV blocks
    attention: Literal["atb", "fused_infer"]  # ATB's operators read an NZ cache, and the other ND
    operators: Operators
    features: Features
    mc2: MC2Limits | None
    hccl: HcclLimits
    block_sizes: tuple[int, ...]  # the preferred one first
    largest_head: int  # head sizes are multiples of 16 up to this
    largest_paged_head: int  # the same over a KV cache, where larger heads take a slower path
    block_elements: int  # the most that block size * head size may be
    # The limits of one call to attention. None means no limit.
    most_requests: int
    most_tokens: int | None
    most_heads_per_kv_head: int | None
    streams: int
    graph_events: int | None  # that all graphs may hold; None if CANN falls back on software events
    vector_buffer_bytes: int  # on each vector core; it limits the heads of fused rope

    def block_sizes_for(self, head_size: int) -> list[int]:
        """The block sizes that attention takes with this head size.

        Empty if it cannot take the head size at all.
        """
        if head_size % 16 or head_size > self.largest_paged_head:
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
    kv_cache_layout="A2 and A3",
    attention="fused_infer",
    operators=Operators(
        mla=True,
        sparse_attention=True,
        moe_routing=True,
        grouped_matmul_swiglu_quant=True,
        weight_only_grouped_matmul=True,
        norm_quant=True,
        quantized_kv_attention=True,
        rotary_mul=True,
        top_k_top_p=True,
        mla_prolog=True,
        qkv_norm_rope_cache=True,
        gemma_rms_norm=True,
        clipped_swiglu=True,
        matmul_reduce_scatter=True,
        dequant_swiglu_quant=True,
        float32_matmul=True,
        quant_matmul_int32_result=True,
        quant_matmul_float_bias=True,
        quant_matmul_group_scales=True,
    ),
    features=Features(
        datadist=True,
        ge=True,
        fusion_patterns=True,
        nz_weights_only=False,
        needs_aligned_shapes=False,
        fast_all_to_all=False,
        super_pods=False,
    ),
    block_sizes=(128, 256, 384, 512),
    largest_head=256,
    largest_paged_head=512,
    block_elements=512 * 256,
    most_requests=4096,
    most_tokens=65536,
    most_heads_per_kv_head=64,
    streams=1984,
    graph_events=None,
    vector_buffer_bytes=192 * 2**10,
    hccl=HcclLimits(
        spans_hosts=True,
        max_all_to_all_ranks=None,
        is_send_certain=True,
        connects_first=False,
        has_aiv=True,
        rdma_timeouts=range(5, 20 + 1),
        exec_timeouts=range(2**31),
    ),
    mc2=MC2Limits(
        group_sizes=(16, 32, 64, 128, 256),
        max_tokens=256,
        takes_mask=False,
        packs_rows=True,
        hidden_sizes=range(32, 7168 + 1, 32),
        max_experts_per_rank=24,
    ),
)
A3 = replace(
    A2,
    name="a3",
    soc_names=("Ascend910_9391", "Ascend910_93"),
    soc_versions=range(250, 260),
    pci_id=0xD803,
    devices_per_node=16,
    features=replace(A2.features, fast_all_to_all=True, super_pods=True),
    mc2=MC2Limits(
        group_sizes=range(2, 768 + 1),
        max_tokens=512,
        takes_mask=True,
        packs_rows=False,
        hidden_sizes=range(1024, 8192 + 1),
        max_experts_per_rank=None,
    ),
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
    kv_cache_layout="310P",
    attention="atb",
    operators=Operators(
        mla=False,
        sparse_attention=False,
        moe_routing=False,
        grouped_matmul_swiglu_quant=False,
        weight_only_grouped_matmul=False,
        norm_quant=False,
        quantized_kv_attention=False,
        rotary_mul=False,
        top_k_top_p=False,
        mla_prolog=False,
        qkv_norm_rope_cache=False,
        gemma_rms_norm=False,
        clipped_swiglu=False,
        matmul_reduce_scatter=False,
        dequant_swiglu_quant=False,
        float32_matmul=False,
        quant_matmul_int32_result=False,
        quant_matmul_float_bias=False,
        quant_matmul_group_scales=False,
    ),
    features=Features(
        datadist=False,
        ge=False,
        fusion_patterns=False,
        nz_weights_only=True,
        needs_aligned_shapes=True,
        fast_all_to_all=False,
        super_pods=False,
    ),
    block_sizes=(128, 64),
    largest_head=256,
    largest_paged_head=256,
    block_elements=16384,
    most_requests=2000,
    most_tokens=None,
    most_heads_per_kv_head=None,
    streams=992,
    graph_events=1023,
    vector_buffer_bytes=256 * 2**10,
    hccl=HcclLimits(
        spans_hosts=False,
        max_all_to_all_ranks=4,
        is_send_certain=False,
        connects_first=True,
        has_aiv=False,
        rdma_timeouts=range(5, 24 + 1),
        exec_timeouts=range(1, 17340 + 1),
    ),
    mc2=None,
)
CHIPS = {chip.name: chip for chip in (P310, A2, A3)}
