"""Each operator's model gives the right result for a valid call, and refuses each wrong one."""

import re
from operator import attrgetter

import pytest
import torch
import torch_npu
from torch import inf
from torch.utils._pytree import tree_leaves

from tests.ascend import moe_calls, quantized_calls, wrong_calls, wrong_quantized_calls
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
    (
        "clipped_swiglu",
        {"x": torch.tensor([[9.0, -9.0, -9.0, 0.5]]), "alpha": 0.0},
        "",
        [torch.tensor([[3.5 * -6, -4.5 * 1.5]])],
    ),
    ("swiglu", {}, "", [torch.nn.functional.silu(X[:, :32]) * X[:, 32:]]),
    ("rope", {}, "", [turned(ROPE_Q), turned(ROPE_K)]),
    ("rope", ROPE_TND, "query key", [turned(ROPE_Q)[0], turned(ROPE_K)[0]]),
    ("rotary_mul", {}, "", [turned(ROPE_Q)]),
    ("rotary_mul", INTERLEAVE | {"rotary_mode": "interleave"}, "", [interleaved(turned(ROPE_Q))]),
    ("top", {}, "", [LOGITS.where(KEPT, -inf)]),
    ("top", {"p": None, "k": ints([2, 3, 1])}, "", [LOGITS.where(KEPT, -inf)]),
    ("top", {"p": None, "k": ints([0, 4, 2000])}, "", [LOGITS]),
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
    ("by_request", {}, "", [attended(CHUNK[:3])[0].reshape(1, 3, -1)]),
    ("sinks", {}, "", [torch.tensor([[0.75], [1.0]]).expand(3, 2, 64)]),
    ("out", {}, "out", attended(CHUNK)),
    ("flash", {}, "out", attended()[:1]),
    ("flash", {"mask": nz(FLASH_MASK * 2)}, "out", attended()[:1]),  # overflows to -inf
    ("decode", {}, "out", attended(LAST)[:1]),
    ("splitfuse", {}, "out", attended(CHUNK)[:1]),
    *quantized_calls.RESULTS,
    *moe_calls.RESULTS,
]
CALLS = VALID | quantized_calls.VALID | moe_calls.VALID
REFUSALS = wrong_calls.REFUSALS + wrong_quantized_calls.REFUSALS + moe_calls.REFUSALS


def run(name, changes):
    torch.npu.config.allow_internal_format = True
    operator, _, valid = CALLS[name]
    arguments = {key: place(argument) for key, argument in (valid | changes).items()}
    returned = attrgetter(operator)(torch_npu)(**arguments)
    torch.npu.synchronize()
    return returned, arguments


@pytest.mark.parametrize(
    ("name", "changes", "writes", "expected"), RESULTS, ids=[row[0] for row in RESULTS]
)
def test_a_valid_call_gives_the_right_result(chip, name, changes, writes, expected):
    if chip.name not in CALLS[name][1]:
        pytest.skip(f"not a call for the {chip}")
    returned, arguments = run(name, changes)
    found = tree_leaves([arguments[key] for key in writes.split()] or returned)[: len(expected)]
    for tensor, wanted in zip(found, expected, strict=True):
        if wanted is not None:
            atol, rtol = (3e-3, 2e-3) if tensor.is_floating_point() else (0, 0)
            torch.testing.assert_close(tensor.cpu().double(), wanted.double(), atol=atol, rtol=rtol)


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


def test_a_static_product_in_float16_keeps_19_bits_of_its_scale():
    fine = torch.tensor([quantized_calls.FINE])
    eights = quantized_calls.transposed(nz(z(32, 32, dtype=torch.int8) + 8))
    sum_of_1024 = {"x1": z(1, 32, dtype=torch.int8) + 4, "x2": eights}

    def product(**changes):
        return run("matmul", sum_of_1024 | changes)[0].cpu().unique().item()

    assert product(scale=fine) == product(scale=quantized_calls.float_bits(fine)) == 1024
    assert product(scale=fine.repeat(32), pertoken_scale=torch.ones(1)) == 1025


def test_a_captured_int8_decode_takes_new_lengths_from_an_update(chip):
    if chip.name == "310p":
        pytest.skip(f"not a call for the {chip}")
    npu = torch.npu
    arguments = {name: place(argument) for name, argument in quantized_calls.DECODE.items()}
    workspace = torch_npu._npu_fused_infer_attention_score_get_max_workspace(**arguments)
    out = [torch.empty_like(arguments["query"]), torch.empty(1, device="npu")]

    def decode(lengths):
        changes = {"actual_seq_lengths_kv": lengths, "workspace": workspace, "out": out}
        torch_npu.npu_fused_infer_attention_score.out(**arguments | changes)

    graph, side = npu.NPUGraph(), npu.Stream()
    with npu.graph(graph):
        npu.graph_task_group_begin(npu.current_stream())
        decode([1, 1])
        group = npu.graph_task_group_end(npu.current_stream())
    for first, second in (130, 5), (7, 2):
        with npu.stream(side):
            npu.graph_task_update_begin(side, group)
            decode([first, second])
            npu.graph_task_update_end(side)
        npu.current_stream().wait_stream(side)
        graph.replay()
        wanted, _ = quantized_calls.decoded([(0, first), (130, 130 + second)])
        torch.testing.assert_close(out[0].cpu().float(), wanted, atol=3e-3, rtol=2e-3)


def test_torch_s_own_operators_move_and_convert_int8():
    def round_trip(stored, blocks):
        floats = (torch.cat([stored.index_select(0, blocks), stored[1:2]]).half() - 3) * 0.7
        return floats.round().clamp(-60, 60).to(torch.int8)

    stored, blocks = quantized_calls.WEIGHT, ints([5, 0])
    assert round_trip(stored.npu(), blocks.npu()).cpu().equal(round_trip(stored, blocks))
