"""`--quantization w8a8` and `w4a8`: rounding float weights, with no calibration."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import torch
from torch import Tensor

from vllm_cann.errors import LaunchError
from vllm_cann.ops import GROUP, Rounding
from vllm_cann.quantization.fp8 import (
    FloatSource,
    Fp8,
    tile_of,
)
from vllm_cann.quantization.scheme import Scheme
from vllm_cann.settings import Settings

_W8A8 = Scheme("w8a8", 8, Rounding.FINE, is_on_load=True)
# They run once for a picture, so their weights cost no time, and their activations have outliers.
_TOWERS = {"visual", "vision_model", "vision_tower", "connector", "multi_modal_projector"}
_ELEMENTS_AT_A_TIME = 1 << 17  # so that every pass over them stays in the processor's cache
# What a group's largest weight may become. Past -8 it is clipped, for finer steps elsewhere.
_INT4_TRIALS = (-8.0, -7.4, -8.6, -6.9)


class OnLoad(FloatSource):
    scheme: ClassVar[Scheme]

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> Any:
        is_asked_of_fp8 = user_quant == cls.name and hf_quant_cfg.get("quant_method") == Fp8.name
        return cls.name if is_asked_of_fp8 else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "OnLoad":
        if config.get("quant_method") == Fp8.name:
            return cls(tile_of(config))
        raise LaunchError(
            f"--quantization {cls.name} is for float checkpoints, and config.json has a "
            "quantization_config. Remove the flag."
        )

    def schemes(self) -> set[Scheme]:
        return {self.scheme}

    def scheme_of(self, module: str) -> Scheme | None:
        return None if _TOWERS.intersection(module.split(".")) else self.scheme

    def head_scheme(self, module: str) -> Scheme | None:
        chip = Settings.from_environment().chip
        if chip and not chip.has_int32_sums:  # for float32 logits it would keep 16 bits anyway
            return None
        return _W8A8  # at 4 bits it would lose as much accuracy as all other layers


class W8A8(OnLoad):
    name, scheme = "w8a8", _W8A8


class W4A8(OnLoad):
    name, scheme = "w4a8", Scheme("w4a8", 4, Rounding.FINE, is_on_load=True)


def bits_on_load(inputs: int, bits: int) -> int:
    """8 where the inputs make no whole groups."""
    return 8 if inputs % GROUP else bits


def quantize(weight: Tensor, bits: int) -> tuple[Tensor, Tensor, int]:
    """Values, scales and their bits."""
    outputs, inputs = weight.shape
    bits = bits_on_load(inputs, bits)
    size = GROUP if bits == 4 else inputs
    values = torch.empty(outputs, inputs, dtype=torch.int8, device=weight.device)
    scales = torch.empty(outputs, inputs // size, dtype=torch.float32, device=weight.device)
    if weight.is_meta:
        return values, scales, bits
    step = max(1, _ELEMENTS_AT_A_TIME // inputs)

    def round_rows(first: int) -> None:
        rows = slice(first, first + step)
        groups = weight[rows].float().reshape(-1, size)
        rounded, steps = _to_int4(groups) if bits == 4 else _to_int8(groups)
        values[rows], scales[rows] = rounded.view(-1, inputs), steps.view(-1, inputs // size)

    with ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(round_rows, range(0, outputs, step)))
    return values, scales, bits


def _to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True) / 127
    return (rows / scales.clamp(1e-30)).round_(), scales


def _to_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Tries a few roundings of each group, and keeps the best, with its least-squares scale."""
    columns = groups.T.contiguous()  # sums down columns are many times faster than along rows
    high, low = columns.amax(0), columns.amin(0)
    # A signed scale gives the largest weight the end of the range that has one more step.
    largest = high.where(high > -low, low)
    unit = columns / largest.where(largest != 0, 1)
    trials = largest.new_tensor(_INT4_TRIALS)
    fits, norms = largest.new_empty(2, len(trials), len(largest))
    for number, trial in enumerate(_INT4_TRIALS):
        rounded = (unit * trial).round_().clamp_(-8, 7)
        fits[number], norms[number] = (rounded * unit).sum(0), rounded.square_().sum(0)
    scales = fits / norms.clamp_(1)
    best = (fits * scales).max(0, keepdim=True).indices
    rounded = (unit * trials[best]).round_().clamp_(-8, 7)
    return rounded.T.contiguous(), scales.gather(0, best) * largest
