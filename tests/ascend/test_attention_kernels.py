"""The operators around attention: what the simulator takes, and how few of them a layer needs."""

import re
from collections import Counter

import pytest
import torch
import torch_npu
from torch import bfloat16, float16
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from tests.ascend.test_simulated_operators import attended, run, written
from tests.ascend.valid_calls import CHUNK, LAST, K, Q, V, each, ints, noise, paged, place, z
from tests.engines import (
    TINY,
    assert_matches_transformers,
    engine,
    generate,
    greedy,
    random_prompts,
    randomize,
    tiny_config,
    worker_of,
)
from tests.families.hybrid_models import HYBRIDS
from vllm_cann.backends.ascend import AscendBackend
from vllm_cann.ops import AttentionMetadata, AttentionOptions, QKNorms
from vllm_cann.ops.kv_cache import attention_parts
from vllm_cann.quantization.norm_quant import GemmaRMSNormQuant
from vllm_cann.simulator.operators.base import OPERATORS

FUSED = "npu::npu_qkv_rms_norm_rope_cache"


@pytest.fixture
def a_series(chip):
    if chip.name == "310p":
        pytest.skip(f"not a call for the {chip}")


@pytest.fixture
def backend(chip):
    return AscendBackend(chip, 0, nz_mode=1)


def assert_near(found, wanted):
    torch.testing.assert_close(found.cpu().float(), wanted.float(), atol=3e-3, rtol=2e-3)


def call(operator, arguments):
    placed = {name: place(argument) for name, argument in arguments.items()}
    returned = getattr(torch_npu, operator)(**placed)
    torch.npu.synchronize()
    return returned, placed


# What vllm-ascend does on cards


@pytest.mark.usefixtures("a_series")
def test_caches_may_share_their_pages_and_slot_minus_one_is_skipped(simulator):
    pages = z(4, 2, 128, 2, 16).npu()
    caches = {"key_cache": lambda: pages[:, 0], "value_cache": lambda: pages[:, 1]}
    both = torch.stack((paged(K), paged(V)), 1).npu()
    with simulator.counting() as counts:
        run("scatter", caches | {"slot_mapping": ints([130, 7, -1, 384])})
        (output, _), _ = run("paged", {"key": lambda: both[:, 0], "value": lambda: both[:, 1]})
    assert pages.cpu().equal(torch.stack((written(K), written(V)), 1))
    assert_near(output, attended(CHUNK)[0])
    assert "contiguous" not in counts.kernels


@pytest.mark.usefixtures("a_series")
@pytest.mark.parametrize("mask", [{}, {"sparse_mode": 0, "atten_mask": None}])
def test_a_padded_request_without_keys_spoils_only_its_own_result(mask):
    lengths = {"actual_seq_lengths": [1, 2], "actual_seq_lengths_kv": [130, 0]}
    (output, _), _ = run("paged", {"query": Q[LAST]} | lengths | mask)
    assert_near(output[0], attended(LAST)[0][0])
    assert output[1].cpu().isnan().all()


@pytest.mark.usefixtures("a_series")
def test_a_block_size_without_a_table_is_ignored():
    assert_near(run("fresh", {"block_size": 128})[0][0], attended()[0])


# The limits of rope and of the fused operators


@pytest.mark.parametrize(
    ("name", "dtype", "tokens", "most"),
    [
        ("a2", bfloat16, 41, 76),
        ("a2", bfloat16, 40, 95),
        ("a3", float16, 41, 152),
        ("310p", float16, 9, 204),
    ],
)
def test_the_heads_of_a_token_must_fit_rope_s_buffer(chip, name, dtype, tokens, most):
    if (chip.name == "310p") != (name == "310p"):
        pytest.skip(f"not a limit of the {chip}")

    def rope(heads):
        others = each("key cos sin", z(1, tokens, 1, 128, dtype=dtype))
        run("rope", {"query": z(1, tokens, heads - 1, 128, dtype=dtype)} | others)

    rope(most)
    with pytest.raises(RuntimeError, match="must fit in a vector core's buffer"):
        rope(most + 1)


VALID = {
    "npu_gemma_rms_norm": {"input": noise(3, 64), "gamma": noise(64)},
    "npu_mrope": {
        "positions": torch.tensor([2, 0, 4]),
        "query": noise(3, 128),
        "key": noise(3, 64),
        "cos_sin_cache": noise(5, 32),
        "head_size": 64,
    },
    "npu_qkv_rms_norm_rope_cache": {
        "qkv": noise(3, 512),
        **each("q_gamma k_gamma", noise(128)),
        **each("cos sin", noise(3, 128)),
        "index": torch.tensor([33, -1, 2]),
        "q_out": z(3, 256),
        **each("k_cache v_cache", z(2, 8, 32, 16)),
        "qkv_size": [1, 3, 4, 128],
        "head_nums": [2, 1, 1],
        "is_output_qkv": True,
    },
}
WRONG = {
    "npu_gemma_rms_norm": [
        ("must have one type", {"gamma": noise(64).float()}),
        ("input must be contiguous", {"input": lambda: z(3, 128).npu()[:, :64]}),
    ],
    "npu_mrope": [
        ("must have one type", {"cos_sin_cache": noise(5, 32).float()}),
        ("multiples of 32", {"cos_sin_cache": noise(5, 16)}),
        ("query must be contiguous", {"query": lambda: z(3, 256).npu()[:, :128]}),
        ("must fit in a vector core's buffer", {"query": z(3, 154 * 64)}),
        ("positions must lie in", {"positions": torch.tensor([2, 0, 5])}),
    ],
    "npu_qkv_rms_norm_rope_cache": [
        ("must be PA_NZ", {"cache_mode": "Norm"}),
        ("index must have one type", {"index": ints([33, -1, 2])}),
        ("sum of head_nums and 128", {"qkv_size": [1, 3, 4, 64]}),
        ("39 to 94 query heads", {"qkv_size": [1, 3, 41, 128], "head_nums": [39, 1, 1]}),
        ("cos must have shape", {"cos": noise(3, 64)}),
        ("k_cache must have shape", {"k_cache": z(2, 32, 1, 128)}),
        ("room for all tokens", {"qkv_size": [3, 1, 4, 128]}),
        ("slots must lie in", {"index": torch.tensor([64, -1, 2])}),
    ],
}


@pytest.mark.parametrize("operator", WRONG)
def test_a_fused_operator_refuses_wrong_calls(chip, operator):
    rows = [("only the A2 and A3", {})] if chip.name == "310p" else WRONG[operator]
    for refusal, changes in rows:
        with pytest.raises(RuntimeError, match=rf"{re.escape(refusal)}.*\[source: "):
            call(operator, VALID[operator] | changes)


@pytest.mark.usefixtures("a_series")
def test_the_fused_operator_stores_in_tiles_what_it_returns():
    operator = FUSED.removeprefix("npu::")
    (query, *returned), arguments = call(operator, VALID[operator])
    assert arguments["q_out"].cpu().equal(query.cpu())
    assert returned[1].cpu().equal(VALID[operator]["qkv"][:, 384:])
    for name, rows in zip(("k_cache", "v_cache"), returned, strict=True):
        wanted = z(2, 8, 32, 16)
        wanted[1, :, 1], _, wanted[0, :, 2] = rows.cpu().view(3, 8, 16)
        assert arguments[name].cpu().equal(wanted)


# The back end


def test_transfers_are_told_the_axis_that_grows_with_the_heads(backend):
    one, two = (backend.allocate_cache(attention_parts(n, 32, float16), 2, 128) for n in (1, 2))
    axis = backend.pages.head_axis
    assert two.keys.shape[axis] == 2 * one.keys.shape[axis]


def kernels_of(simulator, function, *arguments):
    with simulator.counting() as counts:
        function(*arguments)
    return {name.rpartition(":")[2]: count for name, count in counts.kernels.items()}


@pytest.mark.usefixtures("a_series")
def test_gemma_s_norm_and_partial_rope_take_one_kernel_each(simulator, backend):
    x, weight, table = noise(3, 256).npu(), noise(256).npu(), noise(5, 64).npu()
    norm = {"npu_gemma_rms_norm": 1}
    assert kernels_of(simulator, backend.gemma_rms_norm, x, weight, 1e-6) == norm
    assert kernels_of(simulator, backend.add_gemma_rms_norm, x, x, weight, 1e-6) == norm | {
        "add": 1
    }
    positions = torch.arange(3).npu()
    rope = kernels_of(simulator, backend.rope, positions, x, x, 256, table, True)
    assert rope == {"npu_mrope": 1}


@pytest.mark.usefixtures("a_series")
@pytest.mark.parametrize("fault", [None, "results are wrong", "CANN refused"])
def test_norms_are_fused_only_if_the_kernel_proves_right(backend, monkeypatch, log, fault):
    operator = OPERATORS[FUSED]
    compute = operator.compute
    if fault == "results are wrong":  # it leaves the keys and values unwritten
        monkeypatch.setattr(operator, "compute", lambda *given: compute(*given)[:1])
    elif fault:
        monkeypatch.setattr(type(operator), "chips", operator.chips._replace(names=()))
    norms = QKNorms(4, 2, noise(128).npu(), noise(128).npu(), 1e-6)
    assert backend.fuses_qk_norms(norms, noise(5, 128).npu(), True) == (fault is None)
    assert fault in log() if fault else "Not fusing" not in log()


@pytest.mark.usefixtures("a_series")
def test_more_padding_than_the_cache_has_slots_is_stored_in_parts(backend):
    tokens = 300
    cache = backend.allocate_cache(attention_parts(1, 16, float16), 2, 128)
    slots, starts, lengths = ints([*[0] * (tokens - 1), 128]), ints([0, tokens]), ints([tokens])
    on_device = (x.npu() for x in (slots, starts, lengths, ints([[0, 0, 1]])))
    batch = AttentionMetadata(*on_device, starts.numpy(), lengths.numpy())
    x = noise(tokens, 1, 16).npu()
    backend.attention(x, x, x, cache, batch, AttentionOptions(1), torch.empty_like(x))
    assert cache.keys[1, 0].cpu().equal(x[-1].cpu())


@pytest.mark.usefixtures("a_series")
@pytest.mark.parametrize(("tokens", "window", "mode"), [(1, None, 0), (2, None, 3), (1, 4, 4)])
def test_one_token_without_a_window_gets_no_mask(backend, monkeypatch, tokens, window, mode):
    calls = []
    operator = OPERATORS["npu::npu_fused_infer_attention_score"]
    monkeypatch.setattr(operator, "save_host_state", calls.append)
    cache = backend.allocate_cache(attention_parts(1, 16, float16), 2, 128)
    slots, starts, lengths = ints([140, 141][:tokens]), ints([0, tokens]), ints([12 + tokens])
    on_device = (x.npu() for x in (slots, starts, lengths, ints([[1]])))
    batch = AttentionMetadata(*on_device, starts.numpy(), lengths.numpy())
    x = noise(tokens, 1, 16).npu()
    backend.attention(x, x, x, cache, batch, AttentionOptions(1, window), torch.empty_like(x))
    assert [(call.sparse_mode, call.atten_mask is None) for call in calls] == [(mode, not mode)]


@pytest.mark.usefixtures("a_series")
@pytest.mark.parametrize("requests", [1, 16])  # a long list is converted once for all layers
def test_a_replay_updates_the_lengths_without_python_s_operator_call(backend, requests):
    cache = backend.allocate_cache(attention_parts(1, 16, float16), requests + 1, 128)
    blocks = ints([[1 + at] for at in range(requests)])
    starts, lengths = ints([*range(requests + 1)]), ints([1] * requests)
    on_device = (x.npu() for x in (blocks[:, 0] * 128 + 1, starts, lengths, blocks))
    batch = AttentionMetadata(*on_device, starts.numpy(), lengths.numpy())
    x = noise(requests, 1, 16).npu()
    python_calls = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            python_calls.append(str(function))
            return function(*args, **kwargs or {})

    def two_layers():
        out = torch.empty_like(x)
        for _ in range(2):
            backend.attention(x, x, x, cache, batch, AttentionOptions(0), out)
        return out

    with Spy():
        graph = backend.capture(two_layers)
        assert "fused_infer_attention" in str(python_calls)
        python_calls.clear()
        lengths[:] = 2  # an empty slot, and then the new token
        out = graph.replay()
    assert "fused_infer_attention" not in str(python_calls)
    assert_near(out, x.cpu() / 2)


# The last layer is counted, since the first of its kind also does the work that all of them share.
MODELS = {
    "qwen3": (TINY["qwen3"], {}),
    "qwen3.5": (HYBRIDS["qwen3.5"], {"layer_types": ["linear_attention", *["full_attention"] * 2]}),
}


@pytest.mark.usefixtures("a_series")
@pytest.mark.parametrize(
    ("name", "quantization", "most"),  # as many as vllm-ascend's layer has
    [
        ("qwen3", None, 10),
        pytest.param("qwen3", "w8a8", 12, marks=pytest.mark.long),
        pytest.param("qwen3.5", None, 17, marks=pytest.mark.long),
        pytest.param("qwen3.5", "w8a8", 19, marks=pytest.mark.long),
    ],
)
def test_a_decode_layer_has_few_kernels(simulator, tmp_path, name, quantization, most):
    (model_type, options), changes = MODELS[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(model_type, options | changes))
    randomize(model).save_pretrained(tmp_path)
    with engine(str(tmp_path), enforce_eager=True, quantization=quantization) as llm:
        layer = worker_of(llm).get_model().model.layers[-1]
        totals = []
        with simulator.counting() as counts:
            layer.register_forward_pre_hook(lambda *_: totals.append(Counter(counts.kernels)))
            layer.register_forward_hook(lambda *_: totals.append(Counter(counts.kernels)))
            outputs = generate(
                llm, random_prompts([40, 30]), greedy(3, prompt_logprobs=2, logprobs=2)
            )
        kernels = totals[-1] - totals[-2]
        assert kernels.total() == most and "contiguous" not in kernels, kernels
        if quantization is None:
            assert_matches_transformers(str(tmp_path), "bfloat16", outputs)
        elif name == "qwen3.5":
            assert_quantizes_gemma_s_norm(layer.post_attention_layernorm)


def assert_quantizes_gemma_s_norm(norm):
    assert isinstance(norm, GemmaRMSNormQuant)
    x, residual = noise(2, 3, 128).bfloat16()
    total = x.float() + residual
    wanted = torch.rms_norm(total, [128], 1 + norm.weight.cpu().float(), norm.variance_epsilon)
    quantized, _ = norm(x.npu(), residual.npu())
    scales = quantized.scale.cpu()[:, None]
    # Rounding to 8 bits costs half a step, and rounding 1 + weight to 16 bits at most as much.
    assert ((quantized.data.cpu() * scales - wanted).abs() <= scales).all()
    norm.next_linear = None  # as in a step with LoRA
    plain, _ = norm(x.npu(), residual.npu())
    torch.testing.assert_close(plain.cpu().float(), wanted, rtol=2**-7, atol=0)
