"""Sparse attention's operators on the A2 and A3: the simulator's results and limits."""

import re

import pytest
import torch
import torch_npu
from torch import bfloat16, float32, int8

from tests.ascend.valid_calls import each, ints, noise, place, strided, z
from tests.families.cases import runs

pytestmark = runs("a2 a3", quick="a2")

# The first request has 2 new tokens of 20, in blocks 2 and 1. The second has 1 of 2, in block 0.
PAGED = {"block_table": ints([[2, 1], [0, 0]]), "actual_seq_lengths_query": ints([2, 3])}
PAGED |= {"layout_query": "TND", "sparse_mode": 3}
INDEXER = PAGED | {"actual_seq_lengths_key": ints([20, 2]), "layout_key": "PA_BSND"}
INDEXER |= {"sparse_count": 3, "weights": torch.tensor([[1.0, 100]] * 3).half()}
# A key's values are its slot. Only the first head's product is positive.
QUERY = torch.tensor([1, -1])[None, :, None].expand(3, 2, 128).contiguous()
KEYS = torch.arange(48).view(3, 16, 1, 1).expand(3, 16, 1, 128).contiguous()
ATTENTION = PAGED | {"actual_seq_lengths_kv": ints([20, 2]), "layout_kv": "PA_BSND"}
ATTENTION |= {"sparse_indices": ints([[[17, 3, -1]], [[19, 0, 5]], [[1, -1, -1]]])}
ATTENTION |= {"attention_mode": 2, "scale_value": 0.1}
SLOTS = [17, 35], [19, 32, 37], [1]  # of those indices
QUERIES, KEY_ROPES = noise(3, 2, 576), noise(3, 16, 1, 64)
INTEGERS, SCALES = (noise(3, 16, 1, 512) * 16).to(int8), 2.0 ** -torch.arange(4, 8.0)
LATENTS = (INTEGERS * SCALES.repeat_interleave(128)).half()
ROWS = torch.cat([INTEGERS, KEY_ROPES.view(int8), SCALES.view(int8).expand(3, 16, 1, 16)], -1)

VALID = {
    "indexer": ("npu_lightning_indexer", INDEXER | {"query": QUERY.half(), "key": KEYS.half()}),
    "int8 indexer": (
        "npu_quant_lightning_indexer",
        INDEXER
        | {"query": QUERY.to(int8), "key": KEYS.to(int8), "query_dequant_scale": z(3, 2) + 0.5}
        | {"key_dequant_scale": torch.tensor([1, 9, 1]).half().repeat_interleave(16).view(3, 16, 1)}
        | each("query_quant_mode key_quant_mode", 0),
    ),
    "attention": (
        "npu_sparse_flash_attention",
        ATTENTION
        | {"query": QUERIES[..., :512].contiguous(), "key": LATENTS, "key_rope": KEY_ROPES}
        | {"query_rope": QUERIES[..., 512:].contiguous()},
    ),
    "int8 attention": (
        "npu_kv_quant_sparse_flash_attention",
        ATTENTION | {"query": QUERIES, "key": ROWS} | each("key_quant_mode value_quant_mode", 2),
    ),
}
WRONG = [
    ("indexer", "sparse_mode must be 0 or 3", {"sparse_mode": 4}),
    ("indexer", "must keep their defaults", {"pre_tokens": 8}),
    ("indexer", "one type out of (torch.int32,)", {"block_table": PAGED["block_table"].long()}),
    ("indexer", "lengths_key must have shape", {"actual_seq_lengths_key": ints([20])}),
    ("indexer", "multiple of 16 up to 1024", {"key": z(3, 24, 1, 128)}),
    ("indexer", "must not fall", {"actual_seq_lengths_query": ints([4, 3])}),
    ("indexer", "end at the number of tokens", {"actual_seq_lengths_query": ints([1, 2])}),
    ("indexer", "must lie in [0, 32]", {"actual_seq_lengths_key": ints([33, 2])}),
    ("indexer", "outside the cache", {"block_table": ints([[2, 3], [0, 0]])}),
    ("indexer", "at most 64 heads", {"query": z(3, 65, 128), "weights": z(3, 65)}),
    ("indexer", "query must have shape", {"query": z(3, 2, 64), "key": z(3, 16, 1, 64)}),
    ("indexer", "weights must be contiguous", {"weights": strided(3, 2)}),
    ("indexer", "must have one type", {"weights": z(3, 2, dtype=bfloat16)}),
    ("indexer", "a multiple of 1024 up to 8192", {"sparse_count": 2049}),
    ("indexer", "return_value is not for", {"return_value": True}),
    ("int8 indexer", "sparse_count must be 1 to 2048", {"sparse_count": 3072}),
    ("int8 indexer", "must have one type", {"query_dequant_scale": z(3, 2, dtype=float32)}),
    ("int8 indexer", "key_dequant_scale must have shape", {"key_dequant_scale": z(3, 16)}),
    ("int8 indexer", "key_quant_mode must be 0", {"key_quant_mode": 1}),
    ("int8 indexer", "must fit float16", {"query_dequant_scale": z(3, 2) + 1000}),
    ("attention", "attention_mode must be 2", {"attention_mode": 0}),
    ("attention", "number of heads", {"query": z(3, 48, 512), "query_rope": z(3, 48, 64)}),
    ("attention", "must be given", {"key_rope": None}),
    ("attention", "the same latents", {"value": LATENTS}),
    ("attention", "return_softmax_lse is not for", {"return_softmax_lse": True}),
    ("attention", "must come first", {"sparse_indices": ints([[[-1, 0]]] * 3)}),
    ("int8 attention", "key_quant_mode must be 2", {"key_quant_mode": 0}),
    ("int8 attention", "key must have shape", {"key": INTEGERS}),
    ("int8 attention", "must be in the cache's rows", {"key_dequant_scale": z(1).float()}),
]


def run(name, changes=()):
    operator, valid = VALID[name]
    arguments = {key: place(value) for key, value in (valid | dict(changes)).items()}
    if name.endswith("attention"):
        arguments.setdefault("value", arguments["key"])
    returned = getattr(torch_npu, operator)(**arguments)
    torch.npu.synchronize()
    return (returned if name.startswith("int8") else returned[0]).cpu()


def test_the_indexer_lists_the_best_visible_positions_first():
    assert run("indexer")[:, 0].tolist() == [[15, 14, 13], [15, 14, 13], [1, 0, -1]]
    # The scales favour the second block, of which the first token does not see the last key.
    assert run("int8 indexer")[:, 0].tolist() == [[18, 17, 16], [19, 18, 17], [1, 0, -1]]


@pytest.mark.parametrize("name", ["attention", "int8 attention"])
def test_attention_reads_only_the_listed_positions(name):
    keys = torch.cat([LATENTS, KEY_ROPES], -1).view(48, -1).float()
    for out, query, slots in zip(run(name), QUERIES.float(), SLOTS, strict=True):
        expected = (query @ keys[slots].T * 0.1).softmax(-1) @ keys[slots, :512]
        torch.testing.assert_close(out.float(), expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(("name", "refusal", "changes"), WRONG, ids=[row[1] for row in WRONG])
def test_a_wrong_call_is_refused(name, refusal, changes):
    with pytest.raises(RuntimeError, match=rf"{re.escape(refusal)}.*\[source: "):
        run(name, changes)
