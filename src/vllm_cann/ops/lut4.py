"""lut4: 4-bit weights whose codes index a table of 16 unevenly spaced int8 values."""

from functools import cache

import torch
from torch import Tensor

from vllm_cann.ops.quant import GROUP, LUT4_VALUES

_BINS_PER_UNIT = 128  # as in csrc/cpu/lut4.cpp, which also fixes the number of trials
# Where a trial puts a group's largest weight. Beyond the table it clips, and the rest gain
# precision. A negative scale mirrors the table, so both ends are tried.
_TRIALS = (*(-100 - 2.5 * step for step in range(20)), *(92 + 3.5 * step for step in range(12)))


@cache
def lut4_table() -> Tensor:
    return torch.tensor(LUT4_VALUES, dtype=torch.int8, device="cpu")


@cache
def rounded_by_trial() -> Tensor:
    """[bins, trials]: the value that a weight gets, for each share of its group's largest."""
    bins = torch.arange(-_BINS_PER_UNIT, _BINS_PER_UNIT + 1, device="cpu").float()
    trials = bins.new_tensor(_TRIALS)
    return lut4_table()[_nearest(bins[:, None] / _BINS_PER_UNIT * trials)].float()


def search_lut4(weight: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Round each group by every trial, and fit a scale to each result by weighted least squares.

    The scale with the least error is kept, and the weights are rounded again with it.
    """
    groups = torch.unflatten(weight.float(), 1, (-1, GROUP))
    high, low = groups.amax(2, keepdim=True), groups.amin(2, keepdim=True)
    largest = high.where(high > -low, low)
    unit = (groups / largest).nan_to_num(0)
    rounded = rounded_by_trial()[(unit * _BINS_PER_UNIT).round().long() + _BINS_PER_UNIT]
    weighted = rounded * importance.view(-1, GROUP, 1)
    fits = (weighted * unit[..., None]).sum(2)
    scales = (fits / (weighted * rounded).sum(2)).nan_to_num(1)
    best = scales.gather(2, (scales * fits).argmax(2, keepdim=True))
    codes = _nearest(unit / best) - 8
    return codes.flatten(1).to(torch.int8), (best * largest)[..., 0]


def _nearest(x: Tensor) -> Tensor:
    """The index of the table's nearest value."""
    table = lut4_table().float()
    return torch.bucketize(x, (table[1:] + table[:-1]) / 2)
