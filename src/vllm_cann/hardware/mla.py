"""The sizes of latent attention (MLA), and which of them each device takes."""

from typing import NamedTuple

from vllm_cann.hardware.chips import Chip

_ASCEND_SIZES = 512, 128, 64, 128
_ASCEND_HEADS = 1, 2, 4, 8, 16, 32, 64, 128
_CPU_MULTIPLE = 16
SIZE_KEYS = "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"


class MLAShape(NamedTuple):
    """The sizes of an MLA layer. The fields after `heads` are in the order of `SIZE_KEYS`."""

    heads: int
    kv_lora_rank: int  # of a latent
    qk_nope_head_dim: int  # the part of a query or key that rope leaves alone
    qk_rope_head_dim: int
    v_head_dim: int

    def problem_on(self, chip: Chip | None) -> str | None:
        """Why the chip cannot run MLA of this shape, or None if it can. No chip means the cpu."""
        if chip is not None and not chip.operators.mla:
            return f"the {chip} has no latent attention (MLA)"
        for key, size, fixed in zip(SIZE_KEYS, self[1:], _ASCEND_SIZES, strict=True):
            if chip is not None and size != fixed:
                return f"{key} is {size}, but MLA on the {chip} supports only {fixed}"
            if size <= 0 or size % _CPU_MULTIPLE:
                return f"{key} is {size}, but MLA supports only multiples of {_CPU_MULTIPLE}"
        if chip is not None and self.heads not in _ASCEND_HEADS:
            return (
                f"each device gets {self.heads} heads, but MLA on the {chip} needs a power of two "
                f"up to {_ASCEND_HEADS[-1]}"
            )
        return None
