"""Valid calls to the quantized operators, and their results.

Most values are chosen first as integers, and the float arguments are worked back from them.
"""

import struct

import torch
import torch_npu
from torch import bfloat16, float16, float32, int8, int32
from torch.nn.functional import rms_norm

from tests.ascend.valid_calls import (
    A_SERIES,
    CACHES,
    EVERY,
    GAMMA,
    SLOTS,
    TABLE,
    X,
    each,
    ints,
    noise,
    nz,
    outs,
    place,
    z,
)


def codes(*shape, bound=128):
    seeded = torch.Generator().manual_seed(sum(shape) + bound)
    return torch.randint(-bound, bound, shape, generator=seeded, dtype=int8)


def transposed(argument):
    return lambda: place(argument).t()


def float_bits(values, high=0):
    return torch.tensor([high + struct.unpack("I", struct.pack("f", v))[0] for v in values])


def packed(nibbles):
    """By torch_npu's own code, which runs on the host."""
    return lambda: torch_npu.npu_convert_weight_to_int4pack(nibbles.int().contiguous().npu())


def as_bfloat16(arguments, names):
    return {name: arguments[name].bfloat16() for name in names.split()}


# Quantizing. Each row of LEVELS reaches 127 in magnitude, and NEAR rounds to it.
LEVELS = codes(3, 64, bound=100).index_fill(1, torch.tensor([5]), -127)
NEAR = (LEVELS + noise(3, 64).float() * 0.3).where(LEVELS != -127, -127)
STEPS, ZEROS = 2.0 ** -(torch.arange(64) % 3 + 3), torch.arange(64, dtype=int32) % 7 - 3
ROW_STEPS = torch.tensor([2**-6, 0, 2**-3])
ROWS, ROW_LEVELS = (NEAR * ROW_STEPS[:, None]).half(), LEVELS * (ROW_STEPS != 0)[:, None]
STATIC = {"input": ((NEAR - ZEROS) * STEPS).half(), "dtype": torch.qint8, "axis": -1}
MULTIPLY = STATIC | {"scales": (1 / STEPS).half(), "zero_points": ZEROS.half(), "div_mode": False}
EDGES = {
    "input": torch.tensor([[0.5, 1.5, -2.5, 300, -300, torch.nan]]).half(),
    "scales": torch.ones(1, 1).half(),
    "zero_points": None,
}

# Norms.
BETA, SUM = GAMMA.flip(0), X.double() + X.flip(0).double()
NORM = {"gamma": GAMMA, "beta": BETA, "epsilon": 0.1}
ADD_NORM = NORM | {"x1": X, "x2": X.flip(0)}
ADD_NORM_STATIC = ADD_NORM | {"scales1": STEPS / 8, "zero_points1": ZEROS}
BF16_NORM = as_bfloat16(ADD_NORM_STATIC, "x1 x2 gamma beta scales1 zero_points1")
BF16_SUM = BF16_NORM["x1"].double() + BF16_NORM["x2"].double()


def normed(x, gamma=GAMMA, beta=BETA):
    return rms_norm(x.double(), [64], gamma.double(), 0.1) + beta.double()


def per_channel(x, steps, zeros):
    return (
        torch.fake_quantize_per_channel_affine(x.float(), steps, zeros, 1, -128, 127) / steps
        + zeros
    )


def per_token(x):
    """As the results of npu_add_rms_norm_dynamic_quant."""
    steps = x.norm(torch.inf, dim=1) / 127
    return [(x / steps[:, None]).round(), None, SUM, steps]


# Products. SCALES need no more than float16's bits, so they survive the matrix unit.
WEIGHT, NIBBLES = codes(64, 48), codes(64, 48, bound=8)
SCALES = (noise(48).abs() / 2**8 + 2**-9).float()
SUMS, COUNTS, BIAS = LEVELS.long() @ WEIGHT.long(), codes(48).int() * 50, noise(48) * 8
TOKEN_SCALES = torch.tensor([0.5, 0.3, 2])
TILED_WEIGHT = transposed(nz(WEIGHT.T.contiguous()))
MATMUL = {"x1": LEVELS, "x2": TILED_WEIGHT, "scale": SCALES, "output_dtype": float16}
FINE = 1 + 0.9 / 1024  # in 19 bits, 1 if truncated and 1 + 1 / 1024 if rounded
OFFSETS, GROUP_SCALES, GROUP_OFFSETS = (
    codes(48, bound=4).half(),
    noise(2, 48),
    codes(2, 48, bound=4).half(),
)
GROUPED = {
    "x": X,
    "weight": packed(NIBBLES),
    "antiquant_scale": GROUP_SCALES,
    "antiquant_offset": GROUP_OFFSETS,
    "antiquant_group_size": 32,
}
GROUPED_TRANSPOSED = {
    "weight": transposed(packed(NIBBLES.T)),
    "antiquant_scale": transposed(GROUP_SCALES.T.contiguous()),
    "antiquant_offset": transposed(GROUP_OFFSETS.T.contiguous()),
}
WIDE = codes(64, 300)


def by_groups(weight, depth=64):
    rows = [
        (weight[k] + GROUP_OFFSETS[k // 32].double()) * GROUP_SCALES[k // 32] for k in range(depth)
    ]
    return X[:, :depth].double() @ torch.stack(rows)


# The int8 cache. Request 0 has 130 tokens in blocks 3 and 1, and request 1 has 5 in block 2.
KEYS, VALUES, QUERY = codes(135, 2, 32), codes(135, 2, 32, bound=127), noise(2, 4, 32)
KEY_STEPS, VALUE_STEPS = noise(2, 1, 32).abs() / 64, noise(1, 64).view(2, 1, 32).abs() / 64
KEY_SHIFTS, VALUE_SHIFTS = codes(2, 1, 32, bound=9).half(), codes(2, 1, 32, bound=20).half()
ANTIQUANT = {
    "key_antiquant_scale": KEY_STEPS,
    "value_antiquant_scale": VALUE_STEPS,
    "key_antiquant_offset": KEY_SHIFTS,
    "value_antiquant_offset": VALUE_SHIFTS,
}
NO_OFFSETS = each("key_antiquant_offset value_antiquant_offset", None)
WINDOW_MASK = torch.arange(256) < torch.tensor([[127], [2]])


def paged(tokens):
    cache = torch.full((4, 128, 64), 99, dtype=int8)
    cache[3], cache[1, :2], cache[2, :5] = tokens.flatten(1).split([128, 2, 5])
    return cache


def decoded(spans=((0, 130), (130, 135)), shifted=True):
    """The output and the log-sum-exp in BNSD, when each request sees a span of the tokens."""
    keys = (KEYS.transpose(0, 1).double() + KEY_SHIFTS * shifted) * KEY_STEPS
    values = (VALUES.transpose(0, 1).double() + VALUE_SHIFTS * shifted) * VALUE_STEPS
    outputs, sums = torch.zeros(2, 4, 1, 32), torch.zeros(2, 4, 1, 1)
    for request, span in enumerate(spans):
        for head in range(4):
            scores = keys[head // 2, slice(*span)] @ QUERY[request, head].double() * 0.5
            outputs[request, head] = scores.softmax(0) @ values[head // 2, slice(*span)]
            sums[request, head] = scores.logsumexp(0)
    return [outputs, sums]


def written(new):
    cache = z(4, 128, 2, 32, dtype=int8)
    cache[1, 2], cache[0, 7], cache[3, 0] = new[:3]
    return cache


DECODE = ANTIQUANT | {
    "query": QUERY[:, :, None],
    "key": paged(KEYS),
    "value": paged(VALUES),
    "input_layout": "BNSD",
    "num_heads": 4,
    "num_key_value_heads": 2,
    "scale": 0.5,
    "block_table": TABLE,
    "block_size": 128,
    "actual_seq_lengths_kv": [130, 5],
}
FLAT_DECODE = {name: tensor.view(1, 64) for name, tensor in ANTIQUANT.items()} | {
    "query": QUERY.view(2, 1, 128),
    "input_layout": "BSH",
    "softmax_lse_flag": True,
}

VALID = {
    "multiply": ("npu_quantize", EVERY, MULTIPLY),
    "divide": ("npu_quantize", EVERY, STATIC | {"scales": STEPS, "zero_points": ZEROS}),
    "dynamic": ("npu_dynamic_quant", EVERY, {"input": ROWS}),
    "smoothed": (
        "npu_dynamic_quant",
        A_SERIES,
        {"input": (ROWS / STEPS).half(), "smooth_scales": STEPS.half(), "dst_type": int8},
    ),
    "add_norm_static": ("npu_add_rms_norm_quant", A_SERIES, ADD_NORM_STATIC),
    "add_norm_dynamic": ("npu_add_rms_norm_dynamic_quant", A_SERIES, ADD_NORM),
    "matmul": ("npu_quant_matmul", EVERY, MATMUL),
    "matmul_per_token": ("npu_quant_matmul", EVERY, MATMUL | {"pertoken_scale": TOKEN_SCALES}),
    "matmul_a_series": ("npu_quant_matmul", A_SERIES, MATMUL | {"x2": nz(WEIGHT)}),
    "scale_bits": ("npu_trans_quant_param", EVERY, {"scale": torch.tensor([FINE, -0.75])}),
    "weight_only": (
        "npu_weight_quant_batchmatmul",
        EVERY,
        {"x": X, "weight": WEIGHT, "antiquant_scale": SCALES.half()},
    ),
    "grouped": ("npu_weight_quant_batchmatmul", A_SERIES, GROUPED),
    "pack": ("npu_convert_weight_to_int4pack", A_SERIES, {"weight": ints([[*range(-1, 7)]])}),
    "scatter_int8": (
        "npu_scatter_pa_kv_cache",
        A_SERIES,
        {"key": KEYS[[0, 1, 1, 2]], "value": VALUES[[0, 1, 1, 2]], "slot_mapping": SLOTS}
        | each(CACHES, z(4, 128, 2, 32, dtype=int8))
        | {"cache_mode": "Norm"},
    ),
    "int8_decode": ("npu_fused_infer_attention_score", A_SERIES, DECODE),
    "int8_out": (
        "npu_fused_infer_attention_score.out",
        A_SERIES,
        DECODE | FLAT_DECODE | outs(z(2, 1, 128), z(2, 4, 1, 1, dtype=float32)),
    ),
}

# As in test_simulated_operators.py. None stands for a result that means nothing.
RESULTS = [
    ("multiply", {}, "", [LEVELS]),
    ("multiply", EDGES, "", [ints([[0, 2, -2, 127, -128, 0]])]),
    ("divide", {}, "", [LEVELS]),
    ("divide", {"scales": STEPS.half(), "zero_points": ZEROS.to(int8)}, "", [LEVELS]),
    ("dynamic", {}, "", [ROW_LEVELS, ROW_STEPS]),
    ("dynamic", {"input": ROWS[None]}, "", [ROW_LEVELS[None], ROW_STEPS[None]]),
    ("smoothed", {}, "", [ROW_LEVELS, ROW_STEPS]),
    ("add_norm_static", {}, "", [per_channel(normed(SUM), STEPS / 8, ZEROS), None, SUM]),
    (
        "add_norm_static",
        {"scales1": 1 / STEPS, "div_mode": False} | each("beta zero_points1", None),
        "",
        [per_channel(normed(SUM, beta=z(64)), STEPS, ZEROS * 0)],
    ),
    (
        "add_norm_static",
        BF16_NORM,
        "",
        [per_channel(normed(BF16_SUM, GAMMA.bfloat16(), BETA.bfloat16()), STEPS / 8, ZEROS)],
    ),
    ("add_norm_dynamic", {}, "", per_token(normed(SUM))),
    (
        "add_norm_dynamic",
        {"beta": None, "output_mask": [True, False]},
        "",
        per_token(normed(SUM, beta=z(64))),
    ),
    ("matmul", {}, "", [SUMS * SCALES]),
    (
        "matmul",
        {"x1": LEVELS[None], "x2": WEIGHT, "scale": SCALES[:1]},
        "",
        [SUMS[None] * SCALES[0]],
    ),
    ("matmul", {"scale": float_bits(SCALES), "bias": COUNTS}, "", [(SUMS + COUNTS) * SCALES]),
    (
        "matmul",
        {"scale": lambda: torch_npu.npu_trans_quant_param(SCALES.npu())},
        "",
        [SUMS * SCALES],
    ),
    (
        "matmul",
        {"x2": transposed(z(65536, 64, dtype=int8) + 1), "scale": torch.ones(1)},
        "",
        [LEVELS.sum(1, keepdim=True).expand(3, 65536)],
    ),
    ("matmul_per_token", {"bias": COUNTS}, "", [(SUMS + COUNTS) * TOKEN_SCALES.outer(SCALES)]),
    (
        "matmul_a_series",
        {"pertoken_scale": TOKEN_SCALES, "bias": BIAS},
        "",
        [SUMS * TOKEN_SCALES.outer(SCALES) + BIAS],
    ),
    (
        "matmul_a_series",
        {"scale": SCALES.bfloat16(), "bias": BIAS.float(), "output_dtype": bfloat16},
        "",
        [(SUMS * SCALES.bfloat16().float() + BIAS).bfloat16()],
    ),
    ("scale_bits", {}, "", [float_bits([1, -0.75], 2**46)]),
    ("scale_bits", {"round_mode": 1}, "", [float_bits([1 + 1 / 1024, -0.75], 2**46)]),
    ("weight_only", {}, "", [X.double() @ WEIGHT.double() * SCALES]),
    (
        "weight_only",
        {"weight": transposed(WEIGHT.T.contiguous()), "antiquant_offset": OFFSETS, "bias": BIAS},
        "",
        [
            (X.double() @ WEIGHT.double() + X.double().sum(1).outer(OFFSETS.double())) * SCALES
            + BIAS
        ],
    ),
    (
        "weight_only",
        {"weight": WIDE, "antiquant_scale": noise(1, 300)},
        "",
        [X.double() @ WIDE.double() * noise(1, 300)],
    ),
    ("grouped", {}, "", [by_groups(NIBBLES)]),
    ("grouped", GROUPED_TRANSPOSED, "", [by_groups(NIBBLES)]),
    ("grouped", {"x": X[:, :40].clone(), "weight": WEIGHT[:40]}, "", [by_groups(WEIGHT, 40)]),
    (
        "grouped",
        {"x": X.bfloat16(), "antiquant_scale": torch.ones(1).bfloat16(), "bias": BIAS.float()}
        | {"antiquant_offset": None, "antiquant_group_size": 0},
        "",
        [(X.bfloat16().double() @ NIBBLES.double() + BIAS).bfloat16()],
    ),
    ("pack", {}, "", [ints([[0x6543210F]])]),
    ("scatter_int8", {}, CACHES, [written(KEYS), written(VALUES)]),
    ("int8_decode", {"softmax_lse_flag": True}, "", decoded()),
    ("int8_decode", NO_OFFSETS, "", decoded(shifted=False)[:1]),
    (
        "int8_decode",
        {"query": QUERY[:, None], "input_layout": "BSND"},
        "",
        [decoded()[0].transpose(1, 2)],
    ),
    ("int8_decode", {"atten_mask": WINDOW_MASK}, "", decoded([(127, 130), (132, 135)])[:1]),
    ("int8_decode", {"actual_seq_lengths_kv": [0, 5]}, "", decoded([(0, 0), (130, 135)])[:1]),
    ("int8_out", {}, "out", [decoded()[0].view(2, 1, 128), decoded()[1]]),
]
