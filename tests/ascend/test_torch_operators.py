"""torch's own operators: what each chip refuses, and the device's work that a call causes."""

import pytest
import torch
import torch_npu
from torch import bool as boolean
from torch import float32, int8, int32, int64, uint8

from vllm_cann.backends.ascend import AscendBackend
from vllm_cann.kv_cache.mamba import clear_and_copy

ALL, P310, NONE = "a2 a3 310p", "310p", ""


def z(*shape, dtype=float32):
    return torch.zeros(shape, dtype=dtype, device="npu")


def index(*shape):
    return z(*shape, dtype=int64)


# A name, the chips on which the call runs on the AI CPU, and the call.
ROUTES = [
    ("cumsum widens", ALL, lambda: z(4, dtype=int32).cumsum(0)),
    ("cumsum int32", NONE, lambda: z(4, dtype=boolean).cumsum(0, dtype=int32)),
    ("sum int32", P310, lambda: z(4, dtype=boolean).sum(0, dtype=int32)),
    ("sum of booleans", P310, lambda: z(4, dtype=boolean).sum(0)),
    ("sum int64", NONE, lambda: z(4, dtype=int32).sum(0)),
    ("cast", P310, lambda: z(4).long()),
    ("promotion", P310, lambda: z(4) * index(4)),
    ("divide by a number", P310, lambda: z(4, dtype=int32) // 2),
    ("divide by a tensor", NONE, lambda: z(4, dtype=int32) // (z(1, dtype=int32) + 2)),
    ("masked_fill int64", ALL, lambda: index(4).masked_fill_(z(4, dtype=boolean), 1)),
    ("shift", ALL, lambda: z(4, dtype=int32) >> 1),
    ("index_copy int64", P310, lambda: index(4).index_copy_(0, index(1), index(1))),
    ("index_copy int8", ALL, lambda: z(4, dtype=int8).index_copy_(0, index(1), z(1, dtype=int8))),
    ("unequal indices", ALL, lambda: z(4, 4)[index(2, 1), index(2, 3)]),
    ("equal indices", NONE, lambda: z(4, 4)[index(2, 3), index(2, 3)]),
    ("put few", NONE, lambda: z(4).index_put_((index(100),), z(100))),
    ("put many", P310, lambda: z(4).index_put_((index(101),), z(101))),
    ("put and add", NONE, lambda: z(4).index_put_((index(101),), z(101), accumulate=True)),
    ("put long rows", P310, lambda: z(4, 129).index_put_((index(1),), z(1, 129))),
    ("scatter", NONE, lambda: z(3, 47_999).scatter_add_(1, index(3, 2), z(3, 2))),
    ("scatter long rows", P310, lambda: z(3, 48_000).scatter_add_(1, index(3, 2), z(3, 2))),
    ("scatter few rows", P310, lambda: z(2, 8).scatter_add_(1, index(2, 2), z(2, 2))),
    ("gather few", NONE, lambda: z(8, 100_000).gather(1, index(8, 250))),
    ("gather many", P310, lambda: z(8, 100_000).gather(1, index(8, 251))),
    ("copy into columns", NONE, lambda: z(4, 4, 8)[..., :2].copy_(z(4, 4, 2))),
    ("copy into a corner", ALL, lambda: z(4, 4, 8)[:, :2, :2].copy_(z(4, 2, 2))),
]


@pytest.mark.parametrize(("name", "chips", "call"), ROUTES, ids=[row[0] for row in ROUTES])
def test_calls_on_the_ai_cpu_are_counted(simulator, chip, name, chips, call):
    with simulator.counting() as counts:
        call()
    assert counts.ai_cpu.total() == (chip.name in chips.split())


@pytest.mark.parametrize(
    ("chips", "words", "call"),
    [
        (P310, "index_fill for float32", lambda: z(4).index_fill_(0, index(1), 1)),
        (ALL, "index_fill for int8", lambda: z(4, dtype=int8).index_fill_(0, index(1), 1)),
        (ALL, "max.dim for int32", lambda: z(2, 2, dtype=int32).max(1)),
        (ALL, "masked_fill for uint8", lambda: z(2, dtype=uint8).masked_fill_(z(2) > 0, 1)),
        (ALL, "arange for uint8", lambda: torch.arange(2, dtype=uint8, device="npu")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_dtype_that_the_chip_lacks_is_refused(chip, chips, words, call):
    if chip.name not in chips.split():
        call()
        return
    with pytest.raises(RuntimeError, match=rf"this chip has no {words}.*CANN"):
        call()


def test_more_than_8_axes_are_refused():
    z(*[1] * 8).neg()
    with pytest.raises(RuntimeError, match=r"at most 8 axes.*CANN"):
        z(*[1] * 9).neg()


def test_copies_of_strided_tensors_count_as_kernels(simulator):
    x, rows = z(16, 32).half(), index(1)
    left = x[:, :16]
    for call, copies, whole_bytes in (
        (lambda: x @ x.T, 0, 0),
        (lambda: left.contiguous(), 0, 0),  # the call itself is the copy
        (lambda: left + left, 2, 0),
        (lambda: left.mul_(2), 2, 0),  # there and back
        (lambda: left.index_select(0, rows), 1, left.nbytes),
    ):
        with simulator.counting() as counts:
            call()
        assert (counts.kernels["contiguous"], counts.kernels.total()) == (copies, copies + 1)
        assert counts.whole_copies.total() == whole_bytes


def test_states_are_cleared_and_moved_without_a_whole_copy(simulator, chip):
    state = z(24, 8) + torch.arange(1.0, 25, device="npu")[:, None]
    sources, targets = torch.tensor([[0], [3]], dtype=int32).numpy()
    backend = AscendBackend(chip, 0, nz_mode=2)
    with simulator.counting() as counts:
        clear_and_copy(backend, [state], [1, *range(4, 23)], sources, targets)
    assert state.sum(1).tolist() == [8, 0, 24, 8, *[0] * 19, 192]
    assert not counts.ai_cpu and not counts.whole_copies
    if chip.name != "310p":
        with simulator.counting() as counts:
            state.index_fill_(0, index(1), 0)
        assert counts.whole_copies == {"aten::index_fill_": state.nbytes}


def test_the_calls_that_vllm_ascend_makes_at_its_start_are_accepted(chip):
    x, weight = torch.arange(14.0).view(2, 7).split([4, 3], 1)
    (total,) = torch._foreach_add([x.npu()], [x.npu()])
    assert total.cpu().equal(2 * x)
    if chip.name != "310p":
        sums = z(4, 3) + 1
        torch_npu._npu_matmul_add_fp32(x.half().npu(), weight.half().npu(), sums)
        assert sums.cpu().equal(x.T @ weight + 1)
