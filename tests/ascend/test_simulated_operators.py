"""Each operator's model gives the right result for a valid call, and refuses each wrong one."""

import re
from operator import attrgetter

import pytest
import torch
import torch_npu
from torch import inf
from torch.utils._pytree import tree_leaves

from tests.ascend.valid_calls import (
    ANGLES,
    CACHES,
    CHUNK,
    FLASH_MASK,
    GAMMA,
    LAST,
    LOGITS,
    MASK,
    ROPE_K,
    ROPE_Q,
    VALID,
    K,
    Q,
    V,
    X,
    ints,
    nz,
    place,
    tiles,
    z,
)
from tests.ascend.wrong_calls import REFUSALS


def normed(x):
    inverse_rms = (x.float().norm(dim=-1, keepdim=True) ** 2 / 64 + 0.1) ** -0.5
    return [torch.nn.functional.rms_norm(x.float(), [64], GAMMA.float(), 0.1), inverse_rms]


def turned(x):
    pairs = torch.complex(*x.float().chunk(2, -1)) * torch.exp(1j * ANGLES[..., :32])
    return torch.cat((pairs.real, pairs.imag), -1)


def interleaved(x):
    return torch.stack(x.chunk(2, -1), -1).flatten(-2)


def attended(rows=slice(None), before=inf, after=0):
    """One dense attention over both requests, as output and log-sum-exp."""
    token = torch.arange(135)
    ahead, same_request = token - token[:, None], (token < 130) == (token < 130)[:, None]
    scores = torch.einsum("qhd,khd->qhk", Q.float(), K.float()[:, [0, 0, 1, 1]]) * 0.5
    weights = scores.exp() * (same_request & (ahead >= -before) & (ahead <= after))[:, None]
    total = weights.sum(-1, keepdim=True)
    output = torch.einsum("qhk,khd->qhd", weights / total, V.float()[:, [0, 0, 1, 1]])
    return [output[rows], total.log()[rows]]


def written(new):
    cache = z(4, 128, 2, 16)
    cache[1, 2], cache[0, 7], cache[3, 0] = new[:3]
    return cache


KEPT = torch.tensor([[0, 1, 0, 1], [0, 1, 1, 1], [0, 1, 0, 0]]).bool()
ROPE_TND = {name: tensor[0] for name, tensor in VALID["rope"][2].items()} | {"layout": "TND"}
INTERLEAVE = {name: interleaved(tensor) for name, tensor in VALID["rotary_mul"][2].items()}
WINDOW = {"sparse_mode": 4, "pre_tokens": 2, "next_tokens": 0}

# A valid call, a change to it, the arguments that it writes (or else its results) and their values.
RESULTS = [
    ("norm", {}, "", normed(X)),
    ("add_norm", {}, "", [*normed(X + X.flip(0)), X + X.flip(0)]),
    ("swiglu", {}, "", [torch.nn.functional.silu(X[:, :32]) * X[:, 32:]]),
    ("rope", {}, "", [turned(ROPE_Q), turned(ROPE_K)]),
    ("rope", ROPE_TND, "query key", [turned(ROPE_Q)[0], turned(ROPE_K)[0]]),
    ("rotary_mul", {}, "", [turned(ROPE_Q)]),
    ("rotary_mul", INTERLEAVE | {"rotary_mode": "interleave"}, "", [interleaved(turned(ROPE_Q))]),
    ("top", {}, "", [LOGITS.where(KEPT, -inf)]),
    ("top", {"p": None, "k": ints([2, 3, 1])}, "", [LOGITS.where(KEPT, -inf)]),
    ("scatter", {}, CACHES, [written(K), written(V)]),
    ("cache_nd", {}, CACHES, [written(K), written(V)]),
    ("cache_nz", {}, CACHES, [tiles(written(new).flatten(2)) for new in (K, V)]),
    ("fresh", {"softmax_lse_flag": True}, "", attended()),
    ("fresh", {"sparse_mode": 0, "atten_mask": None}, "", attended(after=inf)[:1]),
    ("fresh", WINDOW | {"next_tokens": 3}, "", attended(before=2, after=3)[:1]),
    (
        "paged",
        {"block_table": ints([[3, 1], [2, -1]]), "atten_mask": MASK.bool()},
        "",
        attended(CHUNK)[:1],
    ),
    ("paged", WINDOW, "", attended(CHUNK, before=2)[:1]),
    ("out", {}, "out", attended(CHUNK)),
    ("flash", {}, "out", attended()[:1]),
    ("flash", {"mask": nz(FLASH_MASK * 2)}, "out", attended()[:1]),  # overflows to -inf
    ("decode", {}, "out", attended(LAST)[:1]),
    ("splitfuse", {}, "out", attended(CHUNK)[:1]),
]


def run(name, changes):
    torch.npu.config.allow_internal_format = True
    operator, _, valid = VALID[name]
    arguments = {key: place(argument) for key, argument in (valid | changes).items()}
    returned = attrgetter(operator)(torch_npu)(**arguments)
    torch.npu.synchronize()
    return returned, arguments


@pytest.mark.parametrize(
    ("name", "changes", "writes", "expected"), RESULTS, ids=[row[0] for row in RESULTS]
)
def test_a_valid_call_gives_the_right_result(chip, name, changes, writes, expected):
    if chip.name not in VALID[name][1]:
        pytest.skip(f"not a call for the {chip}")
    returned, arguments = run(name, changes)
    found = tree_leaves([arguments[key] for key in writes.split()] or returned)[: len(expected)]
    for tensor, wanted in zip(found, expected, strict=True):
        torch.testing.assert_close(tensor.cpu().float(), wanted.float(), atol=3e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("name", "chips", "refusal", "changes"),
    REFUSALS,
    ids=[f"{row[0]}: {row[2]}" for row in REFUSALS],
)
def test_a_wrong_call_is_refused(chip, name, chips, refusal, changes):
    if chip.name not in chips:
        pytest.skip(f"not a limit of the {chip}")
    with pytest.raises(RuntimeError, match=rf"{re.escape(refusal)}.*\[source: "):
        run(name, changes)
