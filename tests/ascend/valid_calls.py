"""A valid call to each operator that the simulator models."""

import torch
import torch_npu
from torch import float32, int8, int32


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
    "clipped_swiglu": ("npu_clipped_swiglu", A_SERIES, {"x": X}),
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
    "by_request": (
        "npu_fused_infer_attention_score",
        A_SERIES,
        FIA_PAGED
        | {"input_layout": "BSH", "query": Q[CHUNK[:3]].view(1, 3, -1), "block_table": TABLE[:1]}
        | {"actual_seq_lengths": None, "actual_seq_lengths_kv": [130]},
    ),
    "sinks": (  # each of three keys has a weight of 1, and the sinks have 1 and 0
        "npu_fused_infer_attention_score_v2",
        A_SERIES,
        each("query key value", z(3, 2, 64).bfloat16())
        | {"value": z(3, 2, 64).bfloat16() + 1, "input_layout": "TND", "num_query_heads": 2}
        | each("actual_seq_qlen actual_seq_kvlen", [3])
        | {"learnable_sink": torch.tensor([0, -torch.inf]).bfloat16()},
    ),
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


def place(argument):
    if isinstance(argument, torch.Tensor):
        return argument.npu()
    return argument() if callable(argument) else argument
