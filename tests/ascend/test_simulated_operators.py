"""Each operator's model gives the right result for a valid call, and refuses each wrong one."""

import re
from operator import attrgetter

import pytest
import torch
import torch_npu
from torch import bfloat16, float32, inf, int8, int32, int64
from torch.utils._pytree import tree_leaves


def z(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype)


def noise(*shape):
    seeded = torch.Generator().manual_seed(sum(shape))
    return (torch.rand(shape, generator=seeded) * 2 - 1).half()


def ints(values):
    return torch.tensor(values, dtype=int32)


def each(names, value):
    return dict.fromkeys(names.split(), value)


# A tensor in a table goes to the device as it is. These make arguments that need more.
def host(values, dtype=int32):
    return lambda: torch.tensor(values, dtype=dtype)


def nz(tensor):
    return lambda: torch_npu.npu_format_cast(tensor.npu(), 29)


def strided(*shape, dtype=torch.float16):
    return lambda: z(*shape, 2, dtype=dtype).npu()[..., 0]


def huge(*shape):
    return lambda: torch.empty(shape, dtype=torch.float16, device="npu")


def causal(hidden, dtype=torch.float16):
    return torch.ones(2048, 2048, dtype=dtype).triu(1) * hidden


def tiles(matrices):
    return torch.stack(matrices.split(16, -1), 1)


def paged(tokens):
    """Request 0 has 130 tokens in blocks 3 and 1, and request 1 has 5 in block 2."""
    cache = torch.full((4, 128, 32), torch.nan).half()
    cache[3], cache[1, :2], cache[2, :5] = tokens.flatten(1).split([128, 2, 5])
    return cache


def outs(*tensors):
    return {"out": lambda: [place(tensor) for tensor in tensors]}


X, GAMMA, ANGLES = noise(3, 64), noise(64), noise(1, 3, 1, 32).float().repeat(1, 1, 1, 2) * 3
COS, SIN, ROPE_Q, ROPE_K = (
    ANGLES.cos().half(),
    ANGLES.sin().half(),
    noise(1, 3, 4, 64),
    noise(1, 3, 2, 64),
)
Q, K, V = (
    noise(135, 4, 16) * 3,
    noise(135, 2, 16),
    noise(2, 135, 16).transpose(0, 1).flip(0).contiguous(),
)
CHUNK, LAST, TABLE, SLOTS = (
    [127, 128, 129, 134],
    [129, 134],
    ints([[3, 1], [2, 0]]),
    ints([130, 7, 7, 384]),
)
MASK, FLASH_MASK = causal(1, int8), tiles(causal(-60000)[None])
SPLIT_MASK = tiles(causal(-60000)[None, [127, 128, 129, 4, *[0] * 12], :144] * 2)  # -inf
NEW, TILED = {"key": K[[0, 1, 1, 2]], "value": V[[0, 1, 1, 2]]}, z(4, 2, 128, 16)
CACHES, KV, LOGITS = (
    "key_cache value_cache",
    "key value",
    torch.tensor([[0.1, 0.4, 0.2, 0.3]] * 3).log(),
)
FIA = {
    "input_layout": "TND",
    "num_heads": 4,
    "num_key_value_heads": 2,
    "scale": 0.5,
    "sparse_mode": 3,
    "atten_mask": MASK,
}
ATB = {"num_heads": 4, "num_kv_heads": 2, "scale_value": 0.5}
ATB_PAGED = ATB | {
    "key_cache": nz(tiles(paged(K))),
    "value_cache": nz(tiles(paged(V))),
    "block_table": TABLE,
    "context_lens": ints([130, 5]),
}
FIA_PAGED = FIA | {
    "query": Q[CHUNK],
    "key": paged(K),
    "value": paged(V),
    "block_table": TABLE,
    "block_size": 128,
    "actual_seq_lengths": [3, 4],
    "actual_seq_lengths_kv": [130, 5],
}
EVERY, A_SERIES, P310 = ("a2", "a3", "310p"), ("a2", "a3"), ("310p",)

# The operator, the chips that take the call, and its arguments.
VALID = {
    "norm": ("npu_rms_norm", EVERY, {"input": X, "gamma": GAMMA, "epsilon": 0.1}),
    "add_norm": (
        "npu_add_rms_norm",
        EVERY,
        {"x1": X, "x2": X.flip(0), "gamma": GAMMA, "epsilon": 0.1},
    ),
    "swiglu": ("npu_swiglu", EVERY, {"input": X}),
    "rope": (
        "npu_apply_rotary_pos_emb",
        EVERY,
        {"query": ROPE_Q, "key": ROPE_K, "cos": COS, "sin": SIN},
    ),
    "rotary_mul": ("npu_rotary_mul", A_SERIES, {"input": ROPE_Q, "r1": COS, "r2": SIN}),
    "top": (
        "npu_top_k_top_p",
        A_SERIES,
        {"logits": LOGITS, "p": torch.tensor([1, 0.75, 0]), "k": ints([2, 4, 4])},
    ),
    "scatter": (
        "npu_scatter_pa_kv_cache",
        A_SERIES,
        NEW | each(CACHES, z(4, 128, 2, 16)) | {"slot_mapping": SLOTS, "cache_mode": "Norm"},
    ),
    "fresh": (
        "npu_fused_infer_attention_score",
        A_SERIES,
        FIA
        | {"query": Q, "key": K, "value": V}
        | each("actual_seq_lengths actual_seq_lengths_kv", [130, 135]),
    ),
    "paged": ("npu_fused_infer_attention_score", A_SERIES, FIA_PAGED),
    "out": (
        "npu_fused_infer_attention_score.out",
        A_SERIES,
        FIA_PAGED | {"softmax_lse_flag": True} | outs(z(4, 4, 16), z(4, 4, 1, dtype=float32)),
    ),
    "cache_nd": (
        "_npu_reshape_and_cache",
        A_SERIES,
        NEW | each(CACHES, z(4, 128, 2, 16)) | {"slot_indices": SLOTS},
    ),
    "cache_nz": (
        "_npu_reshape_and_cache",
        P310,
        NEW | each(CACHES, nz(TILED)) | {"slot_indices": SLOTS},
    ),
    "flash": (
        "_npu_flash_attention_v3",
        P310,
        ATB
        | {
            "query": Q,
            "key": K,
            "value": V,
            "mask": nz(FLASH_MASK),
            "seq_len": host([130, 5]),
            "out": z(135, 4, 16),
        },
    ),
    "decode": ("_npu_paged_attention", P310, ATB_PAGED | {"query": Q[LAST], "out": z(2, 4, 16)}),
    "splitfuse": (
        "_npu_paged_attention_splitfuse",
        P310,
        ATB_PAGED
        | {"query": Q[CHUNK], "mask": nz(SPLIT_MASK), "seq_len": host([3, 1]), "out": z(4, 4, 16)},
    ),
}

# For each valid call, part of a refusal and the change of arguments that earns it.
WRONG = {
    "norm": [
        ("input, gamma must have one type", {"gamma": GAMMA.float()}),
        ("2 to 8 dimensions", {"input": X[0]}),
        ("must match the last dimensions", {"gamma": z(32)}),
    ],
    "add_norm": [
        ("x1, x2, gamma must have one type", {"x2": X.float()}),
        ("x2 must have shape", {"x2": X[:1]}),
        ("must match the last dimensions", {"gamma": z(32)}),
    ],
    "swiglu": [
        ("input must have one type", {"input": X.int()}),
        ("1 to 8 dimensions", {"input": z()}),
        ("dimension of even size", {"dim": 0}),
    ],
    "rope": [
        ("BSND or TND", {"layout": "BNSD"}),
        ("must be half", {"rotary_mode": "interleave"}),
        ("must have one type", {"cos": COS.float()}),
        ("query must have 3 dimensions", {"layout": "TND"}),
        ("key must not be empty", {"key": z(1, 3, 0, 64)}),
        ("64 or 128", {"query": z(1, 3, 4, 96)}),
        ("key must have shape", {"key": z(1, 2, 2, 64)}),
        ("sin must have shape", {"sin": z(1, 3, 1, 32)}),
        ("key must be contiguous", {"key": strided(1, 3, 2, 64)}),
    ],
    "rotary_mul": [
        ("rotate is not modelled", {"rotate": z(64, 64)}),
        ("half or interleave", {"rotary_mode": "quarter"}),
        ("must have one type", {"r1": COS.float()}),
        ("4 dimensions", {"input": ROPE_Q[0]}),
        ("even and below 896", {"input": z(1, 3, 4, 896)}),
        ("r2 must have shape", {"r2": z(1, 1, 1, 64)}),
        ("does not broadcast", each("r1 r2", ROPE_Q) | {"rotary_mode": "interleave"}),
        ("below 1000", {"input": z(1, 3, 1000, 64)}),
        ("must lie in [-1, 1]", {"r2": SIN * 2}),
    ],
    "top": [
        ("p or k must be given", each("p k", None)),
        ("2 dimensions", {"logits": LOGITS[0]}),
        ("logits must have one type", {"logits": LOGITS.int()}),
        ("logits, p must have one type", {"p": z(3)}),
        ("p must have shape", {"p": torch.ones(2)}),
        ("k must have one type", {"k": z(3, dtype=int64)}),
        ("k must have shape", {"k": ints([1])}),
        ("p must lie in", {"p": torch.tensor([1, 1.5, 1])}),
        ("k must lie in [1, 4]", {"k": ints([1, 0, 1])}),
        ("k must lie in [1, 1024]", {"logits": torch.ones(3, 2000), "k": ints([1, 1025, 1])}),
    ],
    "scatter": [
        ("seq_lens is not modelled", {"seq_lens": SLOTS}),
        ("needs cache_mode Norm", {"cache_mode": "PA_NZ"}),
        ("value_cache must have one type", {"key": z(4, 2, 16, dtype=bfloat16)}),
        ("slot_mapping must have one type", {"slot_mapping": SLOTS.short()}),
        ("value must be contiguous", {"value": strided(4, 2, 16)}),
        ("3 dimensions", {"key": z(4, 32)}),
        ("value must have shape", {"value": z(3, 2, 16)}),
        ("slot_mapping must have shape", {"slot_mapping": SLOTS[:3]}),
        ("key_cache must have shape", {"key_cache": z(4, 128, 32)}),
        ("value_cache must have shape", {"value_cache": z(3, 128, 2, 16)}),
        ("slots must lie in", {"slot_mapping": ints([1, 2, 3, -1])}),
        ("must not repeat", {"slot_mapping": ints([1, 2, 128, 128])}),
    ],
    "fresh": [
        ("pse_shift is not modelled", {"pse_shift": z(1)}),
        ("inner_precise is not modelled", {"inner_precise": 1}),
        ("only the TND layout", {"input_layout": "BSH"}),
        ("value must have one type", {"value": V.bfloat16()}),
        ("query must be contiguous", {"query": strided(135, 4, 16)}),
        ("3 dimensions", {"query": Q[None]}),
        ("1 to 65536 tokens", {"query": huge(65537, 4, 16)}),
        ("num_heads must be", {"num_heads": 2}),
        ("1 to 256 heads", {"query": z(1, 258, 16), "num_heads": 258}),
        ("same number of query heads", {"num_key_value_heads": 3}),
        ("at most 64", {"query": z(1, 130, 16), "num_heads": 130}),
        ("multiple of 16 below 512", {"query": z(135, 4, 72)}),
        ("actual_seq_lengths must be cumulative", {"actual_seq_lengths": [130, 134]}),
        ("at most 4096 requests", {"actual_seq_lengths": [135] * 4097}),
        ("one entry for each request", {"actual_seq_lengths_kv": [135]}),
        ("needs a block_table", {"block_size": 128}),
        ("key must have shape", {"key": Q}),
        ("actual_seq_lengths_kv must be cumulative", {"actual_seq_lengths_kv": [130, 5]}),
        ("value must have shape", {"value": Q}),
        ("must be 0, 3 or 4", {"sparse_mode": 2}),
        ("need atten_mask", {"atten_mask": None}),
        ("negative band", {"sparse_mode": 4, "pre_tokens": -1}),
        ("would ignore pre_tokens", {"pre_tokens": 8}),
        (
            "must have keys",
            {"sparse_mode": 0, "atten_mask": None, "actual_seq_lengths_kv": [0, 135]},
        ),
        ("as many keys as queries", {"actual_seq_lengths_kv": [129, 135]}),
        ("atten_mask must have one type", {"atten_mask": SPLIT_MASK}),
        ("must be 2048 x 2048", {"atten_mask": MASK[:135, :135].clone()}),
        ("atten_mask must be contiguous", {"atten_mask": lambda: MASK.npu().t()}),
        ("1 above the diagonal", {"atten_mask": MASK.triu(2)}),
    ],
    "paged": [
        ("128, 256, 384 or 512", {"block_size": 64}),
        ("at most 65535", {"query": z(4, 256, 256)} | each("num_heads num_key_value_heads", 256)),
        ("key must have shape", each(KV, z(4, 128, 2, 16))),
        ("must fit in int32", each(KV, huge(2**19, 128, 32))),
        ("block_table must have one type", {"block_table": TABLE.long()}),
        ("2 dimensions", {"block_table": TABLE[0]}),
        ("block_table must have shape", {"block_table": TABLE.repeat(2, 1)}),
        ("each key length must lie in", {"actual_seq_lengths_kv": [257, 5]}),
        ("blocks in use must lie in", {"block_table": ints([[3, 4], [2, 0]])}),
    ],
    "out": [
        ("out must be", outs(z(4, 4, 16))),
        ("attention_out must have shape", outs(z(4, 64), z(1))),
        ("attention_out must have one type", outs(z(4, 4, 16, dtype=bfloat16), z(1))),
        ("attention_out must be contiguous", outs(strided(4, 4, 16), z(1))),
        ("softmax_lse must have shape", outs(z(4, 4, 16), z(1))),
        ("softmax_lse must have one type", outs(z(4, 4, 16), z(4, 4, 1))),
    ],
    "cache_nd": [
        ("value_cache must have one type", {"key": z(4, 2, 16, dtype=float32)}),
        ("slot_indices must have one type", {"slot_indices": SLOTS.long()}),
        ("3 dimensions", {"key": z(4, 32)}),
        ("value must have shape", {"value": z(3, 2, 16)}),
        ("slot_indices must have shape", {"slot_indices": SLOTS[:3]}),
        ("must be ND", {"key_cache": nz(TILED)}),
        ("value_cache must have shape", {"value_cache": TILED}),
        ("key_cache must be contiguous", {"key_cache": strided(4, 128, 2, 16)}),
    ],
    "cache_nz": [
        ("multiple of 16 up to 256", each(KV, z(4, 4, 8))),
        ("key_cache must have 4 dimensions", {"key_cache": nz(z(4, 128, 32))}),
        ("value_cache must have shape", {"value_cache": nz(z(4, 128, 2, 16))}),
        ("value_cache must be NZ", {"value_cache": TILED}),
        (
            "key_cache must be contiguous",
            {"key_cache": lambda: nz(z(4, 2, 16, 128))().mT},
        ),
        ("multiple of 16 up to 128", each(CACHES, nz(z(4, 2, 256, 16)))),
        ("at most 16384", each(KV, z(4, 1, 256)) | each(CACHES, nz(z(4, 16, 128, 16)))),
        ("slots must lie in", {"slot_indices": ints([1, 2, 3, 512])}),
    ],
    "flash": [
        ("mask_type must be 3", {"mask_type": 5}),
        ("out must have one type", {"out": Q.float()}),
        ("query must have 3 dimensions", {"query": z(135, 64)}),
        ("must not be empty", {"query": Q[:0]}),
        ("num_heads must be", {"num_heads": 2}),
        ("same number of query heads", {"num_kv_heads": 3}),
        ("multiple of 16 up to 256", {"query": z(135, 4, 272)}),
        ("out must have shape", {"out": z(135, 64)}),
        ("out must be contiguous", {"out": strided(135, 4, 16)}),
        ("value must have shape", {"value": Q}),
        ("seq_len must have one type", {"seq_len": host([130, 5], int64)}),
        ("seq_len must have 1 dimensions", {"seq_len": host([[130, 5]])}),
        ("sum to the number of tokens", {"seq_len": host([130, 4])}),
        (
            "at most 2000 requests",
            each("query out", z(2001, 4, 16))
            | each(KV, z(2001, 2, 16))
            | {"seq_len": host([1] * 2001)},
        ),
        ("mask must have shape", {"mask": nz(causal(-60000))}),
        ("mask must be NZ", {"mask": FLASH_MASK}),
        ("-inf above the diagonal", {"mask": nz(causal(-60000).view(1, 128, 2048, 16))}),
    ],
    "decode": [
        ("workspace is not modelled", {"workspace": z(8)}),
        ("key_cache must be NZ", {"key_cache": TILED}),
        ("at most 2048 requests", each("query out", z(2049, 4, 16))),
        ("context_lens must have one type", {"context_lens": z(2, dtype=int64)}),
        ("2 dimensions", {"block_table": TABLE[0]}),
        ("block_table must have shape", {"block_table": TABLE.repeat(2, 1)}),
        ("context_lens must have shape", {"context_lens": ints([5])}),
        ("used or not", {"block_table": ints([[3, 1], [2, -1]])}),
        ("must be at most 256", {"context_lens": ints([257, 5])}),
        ("count each request's queries", {"context_lens": ints([130, 0])}),
    ],
    "splitfuse": [
        ("sum to the number of tokens", {"seq_len": host([4, 0])}),
        ("mask must have 4 dimensions", {"mask": nz(z(16, 144))}),
        ("mask must have shape", {"mask": nz(z(1, 9, 32, 16))}),
        ("mask must be NZ", {"mask": SPLIT_MASK}),
        ("cover every context", {"mask": nz(SPLIT_MASK[:, :8])}),
        ("count each request's queries", {"context_lens": ints([2, 5])}),
        ("row of the causal matrix", {"mask": nz(SPLIT_MASK.roll(1, 2))}),
    ],
}
WRONG_CHIP = [
    *((name, P310, "only the A2 and A3", {}) for name in ("rotary_mul", "top", "scatter", "fresh")),
    ("flash", A_SERIES, "only the 310P", {}),
    *((name, A_SERIES, "on the 310P only", {}) for name in ("decode", "splitfuse")),
    ("swiglu", P310, "multiple of 32", {"input": z(3, 48)}),
]
REFUSALS = WRONG_CHIP + [
    (name, VALID[name][1], *row) for name, rows in WRONG.items() for row in rows
]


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


def place(argument):
    if isinstance(argument, torch.Tensor):
        return argument.npu()
    return argument() if callable(argument) else argument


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
