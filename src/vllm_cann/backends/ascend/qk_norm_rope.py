"""The split of a QKV projection, its two norms and rope, in one kernel.

The operator also writes a KV cache, but only in a tiled layout. Attention over such a cache of
floats is not documented, and takes another kernel than the one that vllm-ascend relies on. So the
write is skipped, and the keys and values are returned for the usual cache write.
"""

from dataclasses import replace

import torch
import torch_npu
from torch import Tensor

from vllm_cann.backends.ascend.formats import TILE
from vllm_cann.backends.ascend.guards import survives_refusals
from vllm_cann.ops import Backend, QKNorms

HEAD_SIZE = 128
# The kernel moves one head at a time, which suits only steps that are bound by their launches.
MAX_TOKENS = 512
_MAX_HEADS_PER_KV_HEAD = 38  # with more, CANN may give the keys no core
_BLOCK_SIZE = 32
_TOLERANCE = 0.1  # a few roundings to bfloat16, of values up to 4


def fits(norms: QKNorms, table: Tensor, halves: bool) -> bool:
    return (
        halves
        and norms.head_size == table.shape[1] == HEAD_SIZE
        and norms.query_weight.dtype in (torch.float16, torch.bfloat16)
        and norms.heads <= _MAX_HEADS_PER_KV_HEAD * norms.kv_heads
    )


def skipped_slots(positions: Tensor) -> Tensor:
    return torch.full(positions.shape[-1:], -1, dtype=torch.int64, device=positions.device)


def run(norms: QKNorms, qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor) -> list[Tensor]:
    tokens = len(qkv)
    heads = norms.heads, norms.kv_heads, norms.kv_heads
    query = qkv.new_empty(tokens, norms.widths[0])
    # CANN wants room for every token, though it stores none.
    cache = qkv.new_empty(-(-tokens // _BLOCK_SIZE), norms.widths[1] // TILE, _BLOCK_SIZE, TILE)
    _, key, value = torch_npu.npu_qkv_rms_norm_rope_cache(
        qkv,
        norms.query_weight,
        norms.key_weight,
        cos.view(tokens, HEAD_SIZE),
        sin.view(tokens, HEAD_SIZE),
        slots,
        query,
        cache,
        cache,
        (1, tokens, sum(heads), HEAD_SIZE),
        heads,
        epsilon=norms.epsilon,
        is_output_qkv=True,
    )
    return [query, key, value]


def find_fault(ops: Backend, norms: QKNorms) -> str | None:
    """Compare the kernel with the separate operators, on the device.

    CANN implements the returned keys and values, but does not list them among its supported cases.
    """
    if not survives_refusals():
        return "the operator cannot be tried with TASK_QUEUE_ENABLE=2."
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        values = torch.rand(shape, generator=generator, device="cpu") * 2 - 1
        return values.to(norms.query_weight.dtype).to(ops.device)

    tokens = 67  # several blocks, and more tokens than cores
    norms = replace(norms, query_weight=noise(HEAD_SIZE), key_weight=noise(HEAD_SIZE))
    positions = torch.arange(tokens, device=ops.device)
    arguments = positions, noise(tokens, sum(norms.widths)), norms, noise(tokens, HEAD_SIZE), True
    separate = torch.cat(Backend.qk_norm_rope(ops, *arguments), 1)
    try:
        errors = (torch.cat(ops.qk_norm_rope(*arguments), 1) - separate).abs()
        is_wrong = ((errors > _TOLERANCE) | errors.isnan()).any().item()
    except RuntimeError as error:
        return f"CANN refused the operator: {error}"
    return "the operator's results are wrong." if is_wrong else None
