"""The operators for experts: valid calls, their results, and a change that breaks each limit."""

import torch
from torch import bfloat16, float16, float32, int8, int32, int64
from torch.nn.functional import silu

from tests.ascend.valid_calls import A_SERIES, P310, ints, noise, nz, place, strided, z


def one(argument):
    return lambda: [place(argument)]


def longs(values):
    return torch.tensor(values, dtype=int64)


def rounded(x):
    step = x.float().abs().amax(1, keepdim=True) / 127
    return (x / step).round(), step[:, 0]


# Routing. The best expert is 0, but the best two of the second group outdo those of the first.
SCORES = torch.tensor([[0.9, 0.1, 0.2, 0.5, 0.7, 0.6]])
SHARES = torch.tensor([[0.1, 0.4, 0.2, 0.3], [0.5, 0.1, 0.15, 0.25]])
TOKENS, CHOICES = noise(3, 32), ints([[2, 0], [0, 3], [3, 2]])
SORTED, PLACES = TOKENS[[0, 1, 0, 2, 1, 2]], ints([2, 0, 1, 4, 5, 3])
ROWS, PROBS = noise(6, 32), noise(3, 2)
SORT = {"x": TOKENS, "expert_idx": CHOICES, "expert_num": 4, "active_expert_range": [0, 4]}
SORT |= {"expert_tokens_num_type": 1, "expert_tokens_num_flag": True}

# Products, of 3 experts with 2, 0 and 3 rows.
OWNERS, COUNTS, ENDS = [0, 0, 2, 2, 2], longs([2, 0, 3]), longs([2, 2, 5])
X, MATRICES = noise(5, 512) / 8, noise(3, 512, 32) / 8
BYTES, STEPS = rounded(X)[0].to(int8), rounded(X)[1]
LEVELS = (MATRICES * 60).to(int8)  # they fit in 4 bits
NIBBLES = (LEVELS.view(3, 512, 4, 8).int() % 16 << torch.arange(0, 32, 4)).sum(3).to(int32)
SCALES = (noise(3, 32).float() + 2) / 64
GROUP_SCALES, OFFSETS = (noise(3, 2, 32).float() + 2) / 64, (noise(3, 2, 32) * 3).round()
BY_GROUPS = LEVELS * GROUP_SCALES.repeat_interleave(256, 1)
SPLIT = {"group_list": COUNTS, "group_list_type": 1, "group_type": 0, "split_item": 2}
INTEGERS = SPLIT | {"x": one(BYTES), "per_token_scale": one(STEPS), "output_dtype": float16}


def product(x, matrices):
    return torch.einsum("rk,rkn->rn", x.float(), matrices.float()[OWNERS])


W8A8 = product(BYTES * STEPS[:, None], LEVELS * SCALES[:, None])
VALID = {
    "softmax gate": ("npu_moe_gating_top_k_softmax", A_SERIES, {"x": SHARES.log(), "k": 2}),
    "softmax gate v2": ("npu_moe_gating_top_k_softmax_v2", A_SERIES, {"x": SHARES.log(), "k": 2}),
    "gate": (
        "npu_moe_gating_top_k",
        A_SERIES,
        {"x": SCORES.logit(), "k": 2, "group_count": 2, "k_group": 1, "norm_type": 1},
    ),
    "sort": ("npu_moe_init_routing_v2", A_SERIES, SORT),
    "unsort": (
        "npu_moe_token_unpermute",
        A_SERIES,
        {"permuted_tokens": ROWS, "sorted_indices": PLACES, "probs": PROBS},
    ),
    "experts": (
        "npu_grouped_matmul",
        A_SERIES + P310,
        SPLIT | {"x": one(X), "weight": one(nz(MATRICES))},
    ),
    "w8a8 experts": (
        "npu_grouped_matmul",
        A_SERIES,
        INTEGERS | {"weight": one(LEVELS), "scale": one(SCALES)},
    ),
    "w4a8 experts": (
        "npu_grouped_matmul",
        A_SERIES,
        INTEGERS
        | {"weight": one(NIBBLES), "scale": one(GROUP_SCALES.view(int32).long())}
        | {"bias": one(8 * BY_GROUPS.sum(1))},
    ),
    "w4a16 experts": (
        "npu_grouped_matmul",
        A_SERIES,
        SPLIT
        | {"x": one(X), "weight": one(NIBBLES), "antiquant_offset": one(OFFSETS)}
        | {"antiquant_scale": one(GROUP_SCALES.half())},
    ),
    "swiglu experts": (
        "npu_grouped_matmul_swiglu_quant",
        A_SERIES,
        {"x": BYTES, "weight": nz(LEVELS), "group_list": ENDS}
        | {"weight_scale": SCALES, "x_scale": STEPS},
    ),
    "swiglu experts v2": (
        "npu_grouped_matmul_swiglu_quant_v2",
        A_SERIES,
        {"x": BYTES, "weight": one(nz(LEVELS)), "group_list": COUNTS, "group_list_type": 1}
        | {"weight_scale": one(SCALES), "x_scale": STEPS},
    ),
    "swiglu quant": (
        "npu_dequant_swiglu_quant",
        A_SERIES,
        {"x": ROWS, "activate_left": True, "quant_mode": 1},
    ),
    "310p experts": (
        "npu_quant_grouped_matmul_dequant",
        P310,
        {"x": X, "quantized_weight": nz(LEVELS.mT.contiguous())}
        | {"weight_scale": SCALES, "group_list": ENDS},
    ),
}

_SHIFTED = (LEVELS + OFFSETS.float().repeat_interleave(256, 1)) * GROUP_SCALES.repeat_interleave(
    256, 1
)
_SWIGLU = rounded(silu(W8A8[:, :16]) * W8A8[:, 16:])
_ONE_EXPERT = {"weight": one(NIBBLES[:1]), "group_list": longs([5])}
_ONE_EXPERT |= {"scale": one(GROUP_SCALES[:1].view(int32).long())}
_ONE_EXPERT |= {"bias": one(8 * BY_GROUPS[:1].sum(1))}
# The first choice has no weight and the last no row, so neither of their rows of NaN is read.
_SKIPPED = {
    "sorted_indices": ints([-1, 0, 1, 4, 5, 6]),
    "probs": (torch.arange(6.0) / 8).view(3, 2),
}
_SKIPPED["permuted_tokens"] = ROWS.index_fill(0, longs([2, 3]), torch.nan)
_RESULTS = [
    ("softmax gate v2", {}, [[[0.4, 0.3], [0.5, 0.25]], [[1, 3], [0, 3]]]),
    ("softmax gate v2", {"renorm": 1}, [[[4 / 7, 3 / 7], [2 / 3, 1 / 3]], [[1, 3], [0, 3]]]),
    ("gate", {"x": SCORES.log(), "norm_type": 0, "k_group": 2, "renorm": 1}, [[[9 / 16, 7 / 16]]]),
    ("softmax gate", {}, [[[0.4, 0.3], [0.5, 0.25]], [[1, 3], [0, 3]], [[0, 2], [1, 3]]]),
    ("gate", {}, [[[9 / 11, 2 / 11]], [[0, 2]]]),
    ("gate", {"group_select_mode": 1, "routed_scaling_factor": 1.3}, [[[0.7, 0.6]], [[4, 5]]]),
    ("gate", {"bias": torch.eye(6)[3]}, [[[5 / 12, 7 / 12]], [[3, 4]]]),
    ("gate", {"x": SCORES.log(), "norm_type": 0, "k_group": 2}, [[[0.3, 0.7 / 3]], [[0, 4]]]),
    ("sort", {}, [SORTED, PLACES, [2, 0, 2, 2]]),
    ("sort", {"quant_mode": 1}, [rounded(SORTED)[0], PLACES, None, rounded(SORTED)[1]]),
    ("sort", {"active_expert_range": [2, 4]}, [None, [0, -1, -1, 2, 3, 1], [2, 2]]),
    ("unsort", {}, [ROWS[[2, 1, 5]] * PROBS[:, :1] + ROWS[[0, 4, 3]] * PROBS[:, 1:]]),
    ("unsort", _SKIPPED, [torch.stack([ROWS[0], 2 * ROWS[1] + 3 * ROWS[4], 4 * ROWS[5]]) / 8]),
    ("experts", {}, [product(X, MATRICES)]),
    ("experts", {"group_list": ENDS, "group_list_type": 0}, [product(X, MATRICES)]),
    ("w8a8 experts", {}, [W8A8]),
    ("w4a8 experts", {}, [product(BYTES * STEPS[:, None], BY_GROUPS)]),
    (
        "w4a8 experts",
        {"bias": one(z(3, 32, dtype=float32))},
        [product((BYTES - 8.0) * STEPS[:, None], BY_GROUPS)],
    ),
    ("w4a8 experts", {"group_list_type": 0}, [product(BYTES * STEPS[:, None], BY_GROUPS)]),
    ("w4a8 experts", _ONE_EXPERT, [BYTES * STEPS[:, None] @ BY_GROUPS[0]]),
    ("w4a16 experts", {}, [product(X, _SHIFTED)]),
    ("experts", {"bias": one(OFFSETS[:, 0])}, [product(X, MATRICES) + OFFSETS[OWNERS, 0]]),
    ("swiglu experts", {}, _SWIGLU),
    ("swiglu experts v2", {}, _SWIGLU),
    ("swiglu experts v2", {"group_list": ENDS, "group_list_type": 0}, _SWIGLU),
    ("swiglu quant", {}, rounded(silu(ROWS[:, :16].float()) * ROWS[:, 16:])),
    ("swiglu quant", {"activate_left": False}, rounded(silu(ROWS[:, 16:].float()) * ROWS[:, :16])),
    ("310p experts", {}, [W8A8]),
]
RESULTS = [
    (name, changes, "", [None if value is None else torch.as_tensor(value) for value in values])
    for name, changes, values in _RESULTS
]


def sized(groups=3, depth=512, columns=32, dtype=float16):
    return {"x": one(z(5, depth, dtype=dtype)), "weight": one(nz(z(groups, depth, columns)))}


WRONG = {
    "softmax gate": [
        ("finished is not modelled", {"finished": z(2, dtype=torch.bool)}),
        ("x must have one type", {"x": CHOICES}),
        ("2 or 3 dimensions", {"x": SHARES[0]}),
        ("k must be from 1 to 4", {"k": 5}),
        ("k must be from 1 to 1024", {"x": z(1, 2000), "k": 1025}),
    ],
    "softmax gate v2": [
        ("output_softmax is not modelled", {"output_softmax": True}),
        ("renorm must be 0 or 1", {"renorm": 2}),
    ],
    "gate": [
        ("out_flag is not modelled", {"out_flag": True}),
        ("x, bias must have one type", {"bias": z(6)}),
        ("x must have 2 dimensions", {"x": SCORES[None]}),
        ("bias must have shape [6]", {"bias": SCORES}),
        ("renorm must be 0 or 1", {"renorm": 2}),
        ("norm_type must be 0 or 1", {"norm_type": 2}),
        ("groups of more than 2", {"group_count": 3}),
        ("there may be 2048 experts", {"x": z(1, 260), "group_count": 65}),
        ("k_group must be from 1", {"k_group": 3}),
        ("k must be from 1 to 3", {"k": 4}),
    ],
    "sort": [
        ("scale is not modelled", {"scale": z(3, dtype=float32)}),
        ("row_idx_type is not modelled", {"row_idx_type": 1}),
        ("drop_pad_mode must be 0", {"drop_pad_mode": 1}),
        ("flag must be True", {"expert_tokens_num_flag": False}),
        ("quant_mode must be -1 or 1", {"quant_mode": 0}),
        ("x must have one type", {"x": TOKENS.to(int8), "quant_mode": 1}),
        ("expert_idx must have one type", {"expert_idx": CHOICES.long()}),
        ("x must have 2 dimensions", {"x": TOKENS[None]}),
        ("expert_idx must have shape [3, 2]", {"expert_idx": CHOICES[:2]}),
        ("active_num must cover", {"active_num": 3}),
        ("expert_num must be from 1", {"expert_num": -1}),
        ("must lie within expert_num", {"active_expert_range": [0, 5]}),
        ("below expert_num", {"expert_idx": CHOICES + 1}),
    ],
    "unsort": [
        ("padded_mode must be False", {"padded_mode": True}),
        ("probs must have one type", {"probs": PROBS.int()}),
        ("sorted_indices must have one type", {"sorted_indices": PLACES.long()}),
        ("probs must have 2 dimensions", {"probs": PROBS.flatten()}),
        ("sorted_indices must have shape [6]", {"sorted_indices": PLACES[:4]}),
        ("an element for each row", {"probs": PROBS[:2]}),
        ("may have 512 choices", {"probs": z(1, 513)}),
        ("must not be negative", {"sorted_indices": PLACES - 1}),
    ],
    "experts": [
        ("only one tensor in x", {"x": lambda: [X.npu(), X.npu()]}),
        ("weight must have 3 dimensions", {"weight": one(MATRICES[0])}),
        ("group_list must be a tensor", {"group_list": None}),
        ("group_list must be on the device", {"group_list": lambda: COUNTS}),
        ("group_list must have one type", {"group_list": COUNTS.int()}),
        ("group_list must have shape [3]", {"group_list": COUNTS[:2]}),
        ("act_type is not modelled", {"act_type": 1}),
        ("group_type must be 0", {"group_type": -1}),
        ("split_item must be 2 or 3", {"split_item": 0}),
        ("group_list_type must be 0 or 1", {"group_list_type": 2}),
        ("x must be contiguous", {"x": one(strided(5, 512))}),
        ("or a transposed view", {"weight": one(strided(3, 512, 32))}),
        ("2 to 1024 groups", sized(groups=1) | {"group_list": longs([5])}),
        ("2 to 1024 groups", sized(1025, 16, 16) | {"group_list": z(1025, dtype=int64)}),
        ("x must have shape [5, 512]", {"x": one(X[:, :16].contiguous())}),
        ("empty operands", {"x": one(X[:0])}),
        ("at most 65535", sized(depth=65536, columns=16)),
        ("whole tiles", sized(depth=24)),
        ("with no scales", {"scale": one(SCALES)}),
        ("bias must have one type", {"bias": one(SCALES)}),
        ("bias must have shape [3, 32]", {"bias": one(z(32))}),
        ("output_dtype must be that of x", {"output_dtype": float32}),
        ("x, weight must have one type", sized(dtype=float32)),
        ("fewer than 0 rows", {"group_list": longs([3, -1, 3])}),
        ("not exceed the rows of x", {"group_list": ENDS}),
    ],
    "w8a8 experts": [
        ("with scale per_token_scale", {"per_token_scale": None}),
        ("must be a 16-bit float", {"output_dtype": None}),
        ("per_token_scale must have one type", {"per_token_scale": one(STEPS.half())}),
        ("per_token_scale must have shape [5]", {"per_token_scale": one(STEPS[:, None])}),
        ("weight must have one type", {"weight": one(MATRICES)}),
        ("whole tiles", {"weight": one(nz(z(3, 512, 48, dtype=int8)))}),
        ("scale must have one type", {"output_dtype": bfloat16}),
        ("scale must have shape [3, 32]", {"scale": one(GROUP_SCALES)}),
    ],
    "w4a8 experts": [
        ("only a plain ND weight", {"weight": lambda: [NIBBLES.mT.contiguous().npu().mT]}),
        ("with bias scale per_token_scale", {"bias": None}),
        ("not exceed the rows of x", {"group_list": ENDS, "group_list_type": 0}),
        (
            "K must be a multiple of 64",
            {"x": one(z(5, 96, dtype=int8)), "weight": one(z(3, 96, 4, dtype=int32))},
        ),
        (
            "K must be at most 18432",
            {"x": one(z(5, 18688, dtype=int8)), "weight": one(z(3, 18688, 4, dtype=int32))},
        ),
        ("bias must have one type", {"bias": one(z(3, 32))}),
        ("bias must have shape [3, 32]", {"bias": one(GROUP_SCALES)}),
        ("scale must have one type", {"scale": one(GROUP_SCALES)}),
        ("K / 256", {"scale": one(z(3, 4, 32, dtype=int64))}),
    ],
    "w4a16 experts": [
        ("with antiquant_scale antiquant_offset", {"antiquant_offset": None}),
        ("antiquant_offset must have one type", {"antiquant_scale": one(GROUP_SCALES)}),
        ("weight must be ND", {"weight": one(nz(LEVELS))}),
        ("only int4 is scaled in groups", {"weight": one(LEVELS)}),
        ("must divide K", {"antiquant_scale": one(z(3, 3, 32))}),
        ("antiquant_offset must have shape [3, 2, 32]", {"antiquant_offset": one(z(3, 32))}),
    ],
    "swiglu experts": [
        ("bias must be None", {"bias": z(3, 32, dtype=int32)}),
        ("x, weight must have one type", {"x": X}),
        ("x_scale must have one type", {"x_scale": STEPS.half()}),
        ("must be NZ", {"weight": LEVELS}),
        ("weight_scale must have shape [3, 32]", {"weight_scale": GROUP_SCALES}),
        ("x_scale must have shape [5]", {"x_scale": STEPS[:4]}),
        ("whole tiles", {"weight": nz(z(3, 512, 48, dtype=int8)), "weight_scale": z(3, 48)}),
        ("fewer than 0 rows", {"group_list": COUNTS}),
    ],
    "swiglu experts v2": [
        ("dequant_mode is not modelled", {"dequant_mode": 1}),
        ("group_list_type must be 0 or 1", {"group_list_type": 2}),
        ("must be NZ", {"weight": one(LEVELS)}),
        (
            "N at most 10240",
            {"x": BYTES[:, :16].contiguous(), "weight_scale": one(z(3, 10272))}
            | {"weight": one(nz(z(3, 16, 10272, dtype=int8)))},
        ),
    ],
    "swiglu quant": [
        ("group_index is not modelled", {"group_index": longs([6])}),
        ("quant_mode is not modelled", {"quant_mode": 0}),
        ("x must have one type", {"x": ROWS.float()}),
        ("an even number of columns", {"x": z(2, 33)}),
        ("less than 192 KiB", {"x": z(2, 9856)}),
    ],
    "310p experts": [
        ("x_scale is not modelled", {"x_scale": STEPS}),
        ("quant_mode is not modelled", {"quant_mode": "pertensor"}),
        ("weight_scale must have one type", {"weight_scale": SCALES.half()}),
        ("x must have shape [5, 32]", {"quantized_weight": nz(LEVELS)}),
        ("weight_scale must have shape [3, 32]", {"weight_scale": GROUP_SCALES}),
        ("multiples of 16", {"x": z(5, 24), "quantized_weight": z(3, 32, 24, dtype=int8)}),
        ("not exceed the rows of x", {"group_list": ENDS + 1}),
    ],
}
_A_SERIES_ONLY = "softmax gate", "gate", "sort", "unsort", "swiglu experts"
_A_SERIES_ONLY += "softmax gate v2", "swiglu experts v2", "swiglu quant"
REFUSALS = [
    *((name, VALID[name][1], *row) for name, rows in WRONG.items() for row in rows),
    *((name, P310, "only the A2 and A3", {}) for name in _A_SERIES_ONLY),
    ("310p experts", A_SERIES, "only the 310P", {}),
    ("w8a8 experts", P310, "x, weight must have one type", {}),
    ("experts", P310, "N must be a multiple of 16", sized(columns=24)),
    ("experts", P310, "the weight must be NZ", {"weight": one(MATRICES)}),
]
