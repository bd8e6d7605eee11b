"""The sizes of latent attention (MLA) and of its indexer, and which of them each device takes."""

from typing import NamedTuple

from vllm_cann.hardware.chips import Chip

_ASCEND_SIZES = 512, 128, 64, 128
_ASCEND_HEADS = 1, 2, 4, 8, 16, 32, 64, 128
_CPU_MULTIPLE = 16
SIZE_KEYS = "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
_ABSORBED_KEYS = "qk_nope_head_dim", "v_head_dim"  # sparse attention's kernel never sees these
_ASCEND_INDEX_HEADS = 64
_ASCEND_INDEX_SIZE = 128
_ASCEND_TOPK = *range(1, 2049), *range(3072, 8193, 1024)
_ASCEND_INT8_TOPK = 2048


class MLAShape(NamedTuple):
    """The sizes of an MLA layer. The fields after `heads` are in the order of `SIZE_KEYS`."""

    heads: int
    kv_lora_rank: int  # of a latent
    qk_nope_head_dim: int  # the part of a query or key that rope leaves alone
    qk_rope_head_dim: int
    v_head_dim: int

    def problem_on(self, chip: Chip | None, is_sparse: bool = False) -> str | None:
        """Why the chip cannot run MLA of this shape, or None if it can. No chip means the cpu."""
        if chip is not None and not chip.operators.mla:
            return f"the {chip} has no latent attention (MLA)"
        if chip is not None and is_sparse and not chip.operators.sparse_attention:
            return f"the {chip} has no sparse attention"
        for key, size, fixed in zip(SIZE_KEYS, self[1:], _ASCEND_SIZES, strict=True):
            if chip is not None and size != fixed and not (is_sparse and key in _ABSORBED_KEYS):
                return f"{key} is {size}, but MLA on the {chip} supports only {fixed}"
            if size <= 0 or size % _CPU_MULTIPLE:
                return f"{key} is {size}, but MLA supports only multiples of {_CPU_MULTIPLE}"
        if chip is not None and self.heads not in _ASCEND_HEADS:
            return (
                f"each device gets {self.heads} heads, but MLA on the {chip} needs a power of two "
                f"up to {_ASCEND_HEADS[-1]}"
            )
        return None


class IndexerShape(NamedTuple):
    """The sizes of sparse attention's indexer, under their names in config.json."""

    index_n_heads: int
    index_head_dim: int
    index_topk: int

    def problem_on(self, chip: Chip | None, is_quantized: bool = False) -> str | None:
        """As `MLAShape.problem_on`. `is_quantized` means that the indexer's cache is int8."""
        heads, size, topk = self
        if chip is not None and not chip.operators.sparse_attention:
            return f"the {chip} has no sparse attention"
        for key, value in self._asdict().items():
            if not isinstance(value, int) or value < 1:
                return f"{key} is {value!r}, where a positive whole number belongs"
        if size % _CPU_MULTIPLE:
            return f"index_head_dim is {size}, but it must be a multiple of {_CPU_MULTIPLE}"
        if chip is None:
            return None
        limit = f"but the indexer on the {chip} supports"
        if size != _ASCEND_INDEX_SIZE:
            return f"index_head_dim is {size}, {limit} only {_ASCEND_INDEX_SIZE}"
        if heads > _ASCEND_INDEX_HEADS:
            return f"index_n_heads is {heads}, {limit} at most {_ASCEND_INDEX_HEADS}"
        if is_quantized and topk > _ASCEND_INT8_TOPK:
            return f"index_topk is {topk}, {limit} at most {_ASCEND_INT8_TOPK} with an int8 cache"
        if topk not in _ASCEND_TOPK:
            return f"index_topk is {topk}, {limit} up to 2048, and multiples of 1024 up to 8192"
        return None
