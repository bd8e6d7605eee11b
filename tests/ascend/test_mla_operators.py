"""MLA's operators on the A2 and A3: the simulator's results and limits, and the fused weights."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch_npu
from torch import bfloat16, float32

from tests.ascend.valid_calls import MASK, each, ints, noise, nz, place, strided, z
from tests.families.cases import runs
from vllm_cann.backends.ascend import AscendBackend
from vllm_cann.ops import INT8_PER_TOKEN, INT8_STATIC, UnsupportedError
from vllm_cann.ops.conformance import CASES
from vllm_cann.ops.conformance.attention import make_metadata
from vllm_cann.ops.conformance.mla import DEEPSEEK, _allocate, _Weights
from vllm_cann.ops.conformance.quant import QuantScheme
from vllm_cann.ops.conformance.trial import Trial
from vllm_cann.ops.mla import MLAProjections
from vllm_cann.simulator import cann

pytestmark = runs("a2 a3", quick="a2")

PROLOG = "npu::npu_mla_prolog_v3"
ATTENTION = "npu_fused_infer_attention_score"
LATENTS, KEY_ROPES = noise(3, 1, 128, 512), noise(3, 1, 128, 64)


def b(*shape):
    return z(*shape, dtype=bfloat16)


VALID = {
    # The second request has no keys.
    "prefill": (
        ATTENTION,
        {"query": noise(5, 2, 128), "query_rope": noise(5, 2, 64), "key": noise(4, 2, 128)}
        | {"key_rope": noise(4, 2, 64), "value": noise(4, 2, 128).flip(0), "scale": 0.1}
        | {"actual_seq_lengths": [3, 5], "actual_seq_lengths_kv": [4, 4], "input_layout": "TND"}
        | {"num_heads": 2, "num_key_value_heads": 2, "softmax_lse_flag": True},
    ),
    # As vllm-ascend pads drafts: a request with no queries, and one with no keys.
    "decode": (
        ATTENTION,
        {"query": noise(2, 2, 512), "query_rope": noise(2, 2, 64), "key": LATENTS}
        | {"key_rope": KEY_ROPES, "block_table": ints([[2], [0], [0]]), "block_size": 128}
        | {"actual_seq_lengths": [1, 1, 2], "actual_seq_lengths_kv": [7, 0, 0], "scale": 0.1}
        | {"input_layout": "TND", "num_heads": 2, "num_key_value_heads": 1}
        | {"sparse_mode": 3, "atten_mask": MASK},
    ),
    "merge": (
        "npu_attention_update",
        {"lse": [torch.tensor([1.0, 2.0]).log(), torch.tensor([3.0, torch.inf]).log()]}
        | {"local_out": [z(2, 8) + 4, z(2, 8) + 8], "update_type": 1},
    ),
    "gather": (
        "npu_gather_pa_kv_cache",
        {"key_cache": noise(4, 16, 1, 32), "value_cache": noise(4, 16, 1, 16)}
        | {"block_tables": ints([[3, 1], [0, 0], [2, 0]]), "seq_lens": ints([2, 0, 3])}
        | {"seq_offset": ints([16, 0, 0]), "key": z(5, 1, 32), "value": z(5, 1, 16)},
    ),
    "prolog": (
        "npu_mla_prolog_v3",
        {"token_x": b(2, 1024), "weight_dq": nz(b(1024, 1536)), "weight_uq_qr": nz(b(1536, 192))}
        | {"weight_uk": b(1, 128, 512), "weight_dkv_kr": nz(b(1024, 576))}
        | {"rmsnorm_gamma_cq": b(1536), "rmsnorm_gamma_ckv": b(512)}
        | {"kv_cache": b(2, 128, 1, 512) + 1, "kr_cache": b(2, 128, 1, 64) + 1}
        | {"cache_index": torch.tensor([130, -1]), **each("rope_sin rope_cos", b(2, 64))},
    ),
    "rope": (
        "npu_interleave_rope",
        {"x": strided(2, 4, 1, 64), **each("cos sin", z(2, 1, 1, 64))},
    ),
    "per_head": (
        "npu_transpose_batchmatmul",
        {"input": z(1, 128, 512), "weight": z(128, 512, 16), "perm_x1": (1, 0, 2)},
    ),
}
WRONG = [
    ("prefill", "given together", {"key_rope": None}),
    ("prefill", "cannot be paged", {"block_table": ints([[0], [0]])}),
    ("prefill", "key_rope must have shape", {"key_rope": z(4, 1, 64)}),
    ("prefill", "query_rope must be contiguous", {"query_rope": strided(5, 2, 64)}),
    ("prefill", "must be cumulative", {"actual_seq_lengths_kv": [5, 4]}),
    ("prefill", "end at the number of tokens", {"actual_seq_lengths_kv": [2, 3]}),
    ("decode", "sparse_mode 0 or 3", {"sparse_mode": 4}),
    ("decode", "one entry for each request", {"actual_seq_lengths_kv": [7]}),
    ("merge", "1 to 16 parts", {"lse": [z(2).float()] * 17, "local_out": [z(2, 8)] * 17}),
    ("merge", "lse must have one type", {"lse": [z(2)] * 2}),
    ("merge", "lse must have shape", {"lse": [z(2, 1).float()] * 2}),
    ("merge", "multiple of 8", {"local_out": [z(2, 12)] * 2}),
    ("gather", "must sum to key's rows", {"seq_lens": ints([2, 1, 3])}),
    ("gather", "whole blocks", {"seq_offset": ints([8, 0, 0])}),
    ("gather", "within its row", {"seq_offset": ints([32, 0, 0])}),
    ("gather", "blocks in use", {"block_tables": ints([[3, 4], [0, 0], [2, 0]])}),
    ("prolog", "must have one type", {"token_x": z(2, 1024)}),
    ("prolog", "cache_index must have one type", {"cache_index": ints([0, 1])}),
    ("prolog", "the hidden size", {"token_x": b(2, 1280)}),
    ("prolog", "the query's rank", {"weight_dq": nz(b(1024, 768))}),
    ("prolog", "the number of heads", {"weight_uk": b(3, 128, 512)}),
    ("prolog", "weight_dq must be NZ", {"weight_dq": b(1024, 1536)}),
    ("prolog", "weight_uk must be ND", {"weight_uk": nz(b(1, 128, 512))}),
    ("prolog", "0 takes none", {"dequant_scale_x": z(2, 1, dtype=float32)}),
    ("prolog", "slots must lie in", {"cache_index": torch.tensor([0, 256])}),
]


def run(name, changes=()):
    torch.npu.config.allow_internal_format = True
    operator, valid = VALID[name]
    arguments = {
        key: [*map(place, value)] if isinstance(value, list) else place(value)
        for key, value in (valid | dict(changes)).items()
    }
    if operator == ATTENTION:
        arguments.setdefault("value", arguments["key"])
    returned = getattr(torch_npu, operator)(**arguments)
    torch.npu.synchronize()
    return returned, arguments


def assert_near(found, expected):
    torch.testing.assert_close(found.cpu().float(), expected.float(), atol=2e-3, rtol=2e-3)


def weights_of(query, query_rope, key, key_rope):
    pairs = (query, key), (query_rope, key_rope)
    return sum(torch.einsum("qhd,khd->qhk", q.float(), k.float()) for q, k in pairs).mul(0.1).exp()


def test_a_prefill_gives_log_sums_and_marks_a_request_without_keys():
    given = VALID["prefill"][1]
    weights = weights_of(*map(given.get, ("query", "query_rope", "key", "key_rope")))[:3]
    totals = weights.sum(-1, keepdim=True)
    out, log_sums = run("prefill")[0]
    assert_near(out[:3], torch.einsum("qhk,khd->qhd", weights / totals, given["value"].float()))
    assert_near(log_sums[:3], totals.log())
    assert not out.cpu()[3:].any() and (log_sums.cpu()[3:] == torch.inf).all()


def test_a_decode_gives_zeros_to_a_padding_request():
    given = VALID["decode"][1]
    latents, key_ropes = (x[2, 0, :7, None].expand(7, 2, -1) for x in (LATENTS, KEY_ROPES))
    weights = weights_of(given["query"], given["query_rope"], latents, key_ropes)[0]
    out = run("decode")[0][0]
    assert_near(out[0], weights / weights.sum(-1, keepdim=True) @ latents[:, 0].float())
    assert not out.cpu()[1].any()


def test_the_second_version_of_attention_decodes_like_the_first():
    (expected, _), arguments = run("decode")
    renamed = {"actual_seq_qlen": "actual_seq_lengths", "actual_seq_kvlen": "actual_seq_lengths_kv"}
    renamed |= {"num_query_heads": "num_heads", "softmax_scale": "scale"}
    arguments.update({new: arguments.pop(old) for new, old in renamed.items()})
    out = [torch.empty_like(expected), expected.new_empty(2)]
    torch_npu.npu_fused_infer_attention_score_v2.out(**arguments, out=out)
    assert out[0].cpu().equal(expected.cpu())
    with pytest.raises(RuntimeError, match="query_quant_mode is not modelled"):
        torch_npu.npu_fused_infer_attention_score_v2(**arguments, query_quant_mode=3)


def test_a_merge_weighs_its_parts_and_skips_one_without_keys():
    out, log_sums = run("merge")[0]
    assert_near(out, torch.tensor([[7.0], [4.0]]).expand(2, 8))
    assert_near(log_sums, torch.tensor([4.0, 2.0]).log())


def test_a_gather_starts_at_each_offset():
    arguments = run("gather")[1]
    for name in "key", "value":
        cache = VALID["gather"][1][f"{name}_cache"]
        assert arguments[name].cpu().equal(torch.cat((cache[1, :2], cache[2, :3])))


def test_the_prolog_writes_only_the_slots_that_it_is_given():
    arguments = run("prolog")[1]
    for name in "kv_cache", "kr_cache":
        assert (arguments[name].cpu().flatten(0, 2) != 1).any(1).nonzero().tolist() == [[130]]


@pytest.mark.parametrize("name", ["rope", "per_head"])
def test_what_only_the_documentation_forbids_is_accepted(name):
    assert not run(name)[0].cpu().any()


@pytest.mark.parametrize(("name", "refusal", "changes"), WRONG, ids=[row[1] for row in WRONG])
def test_a_wrong_call_is_refused(name, refusal, changes):
    with pytest.raises(RuntimeError, match=rf"{re.escape(refusal)}.*\[source: "):
        run(name, changes)


@pytest.mark.parametrize("case", ["latent-fused", "latent-fused-w8a8"])
def test_the_conformance_cases_fuse_their_two_decode_steps(simulator, chip, case):
    with simulator.counting() as counts:
        CASES[case](AscendBackend(chip, 0, nz_mode=1), bfloat16)
    assert counts.operators[PROLOG] == counts.operators["npu::npu_kv_rmsnorm_rope_cache"] == 2


@torch.inference_mode()
def test_static_layers_fuse_like_dynamic_ones_unless_they_have_a_bias(chip):
    ops = AscendBackend(chip, 0, nz_mode=1)
    trial = Trial(ops, bfloat16)
    scheme = QuantScheme("int8", INT8_STATIC)
    biased = [scheme.weight(trial, *shape) for shape in ((2112, 1024), (384, 1536))]
    static = [replace(weight, bias=None, input_scale=0.023) for weight in biased]
    dynamic = [replace(one, input_spec=INT8_PER_TOKEN, input_scale=1.0) for one in static]
    layer, cache = _Weights(trial, DEEPSEEK).layer(ops), _allocate(ops, 2, 128, DEEPSEEK, bfloat16)
    inputs = trial.random(1, 1024).npu(), torch.tensor([5]).npu()
    batch = make_metadata(ops, [1], [6], torch.tensor([[1]]), 128, 0)

    def packed(weights):
        down, up = (ops.pack_quantized(weight, bfloat16) for weight in weights)
        return MLAProjections(down, (b(1536) + 1).npu(), 0.3, up)

    def stored(fused):
        query, query_rope, *_ = ops.mla.store_fused(*inputs, fused, layer, cache, batch)
        return [x.cpu() for x in (query, query_rope, cache.keys, cache.values)]

    fused = ops.mla.fuse(projections := packed(static))
    trial.assert_close(stored(fused), stored(ops.mla.fuse(packed(dynamic))))
    assert ops.mla.fuse(packed([biased[0], static[1]])) is None
    assert ops.mla.fuse(packed([dynamic[0], replace(dynamic[1], bias=biased[1].bias)])) is None
    projections.up.tensors["0.bias"].add_(50)  # as a reload would
    with pytest.raises(UnsupportedError, match="bias"):
        fused.derive_weights()


WITHOUT_NNAL = """
import sys
from pathlib import Path
import torch
from vllm_cann.simulator import cann
cann._installed_folder = lambda: Path(sys.argv[1])
from vllm_cann.device import current_backend
from vllm_cann.ops.conformance import CASES
ops = current_backend()
for case in sys.argv[2:]:
    CASES[case](ops, torch.bfloat16)
assert "atb" not in Path("/proc/self/maps").read_text().replace(sys.argv[1], "")
"""


def test_attention_runs_on_a_host_without_nnal(tmp_path):
    """torch_npu tries to load ATB as it is imported, and fails only at a call that needs it."""
    for library in cann._installed_folder().glob("*.so"):
        if library.name != "libatb.so":
            (tmp_path / library.name).symlink_to(library)
    cases = "latent-long latent-replayed latent-fused attention-replayed encoder-attention"
    command = [sys.executable, "-c", WITHOUT_NNAL, tmp_path, *cases.split()]
    subprocess.run(command, check=True, timeout=300)
