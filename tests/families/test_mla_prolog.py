"""MLA's fused prolog in an engine, with a DeepSeek-V3 of the smallest widths that it takes."""

from collections import Counter
from contextlib import contextmanager
from functools import partial

import pytest
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from vllm.config import CUDAGraphMode

from tests.engines import (
    assert_matches_transformers,
    assert_replayed,
    engine,
    generate,
    greedy,
    random_prompts,
)
from tests.families.cases import runs
from tests.families.mla_models import save_latent
from tests.quantized import assert_is_near_float

PROLOG = "npu::npu_mla_prolog_v3"
ATTENTION = "npu::npu_fused_infer_attention_score"
PER_HEAD = "npu::npu_transpose_batchmatmul"
QUANTIZE = "npu::npu_dynamic_quant"
# The prompts' second chunk runs in a piecewise graph, which must not fuse.
GRAPHS = {"cudagraph_mode": "FULL_AND_PIECEWISE", "cudagraph_capture_sizes": [3, 48]}
OPTIONS = {"max_num_seqs": 3, "max_num_batched_tokens": 96, "compilation_config": GRAPHS}
OPTIONS |= {"dtype": "bfloat16", "enable_prefix_caching": False}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    save = partial(save_latent, "DeepSeek-V3", hidden_size=1024, q_lora_rank=1536)
    return [save(tmp_path_factory.mktemp("wide"), seed=seed) for seed in (0, 1)]


@contextmanager
def layer_kernels(simulator):
    """The kernels of each call of the last attention layer, from its input to o_proj's output."""
    calls, before = [], Counter()

    def is_last(module):
        return getattr(getattr(module, "mla_attn", None), "layer_name", "").count(".1.")

    def enter(module, _):
        if is_last(module):
            before.clear()
            before.update(counts.kernels)

    def leave(module, *_):
        if is_last(module):
            calls.append(counts.kernels - before)

    with (
        simulator.counting() as counts,
        register_module_forward_pre_hook(enter),
        register_module_forward_hook(leave),
    ):
        yield calls
    assert not any(name.startswith("atb::") for name in counts.operators)


def decodes(calls):
    return [call for call in calls if call[PER_HEAD] and call[ATTENTION] == 1]


def rollout(llm):
    params = [greedy(count, logprobs=5) for count in (8, 9, 5)]
    return generate(llm, random_prompts([125, 9, 1]), params)


@pytest.mark.parametrize(
    "quantization",
    [pytest.param(None, marks=runs("a2", quick="a2")), pytest.param("w8a8", marks=runs("a2"))],
)
def test_a_decode_fuses_all_before_attention_and_follows_a_reload(
    checkpoints, simulator, quantization
):
    old, new = checkpoints
    with (
        layer_kernels(simulator) as calls,
        engine(old, quantization=quantization, enable_sleep_mode=True, **OPTIONS) as llm,
    ):
        outputs = {old: rollout(llm)}
        llm.sleep(2)
        llm.wake_up()
        llm.collective_rpc("reload_weights", kwargs={"weights_path": new})
        outputs[new] = rollout(llm)
        assert_replayed(llm, CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE)
    assert decodes(calls)
    output_projection = (
        {QUANTIZE: 2, "npu::npu_quant_matmul": 1} if quantization else {"aten::matmul": 1}
    )
    for call in decodes(calls):
        assert call == {PROLOG: 1, ATTENTION: 1, PER_HEAD: 1, **output_projection}
    for model, found in outputs.items():
        if quantization:
            assert_is_near_float(model, 8, found)
        else:
            assert_matches_transformers(model, "bfloat16", found)


@runs("a2")
def test_a_compiled_graph_fuses_steps_with_drafts(checkpoints, simulator):
    options = OPTIONS | {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
    options["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 2}
    options["additional_config"] = {"torchair_graph_config": {"enabled": True}, "weight_nz_mode": 2}
    with simulator.counting() as counts, engine(checkpoints[0], **options) as llm:
        assert counts.kernels[PROLOG]
        outputs = rollout(llm)
        assert_replayed(llm, CUDAGraphMode.FULL)
    assert_matches_transformers(checkpoints[0], "bfloat16", outputs)


@runs("a2")
@pytest.mark.parametrize(
    ("switch", "max_bytes", "kernels"), [(False, 2**30, 13), (None, 2**20, 13), (True, 2**20, 4)]
)
def test_the_switch_or_else_the_copy_s_size_decides(
    checkpoints, simulator, monkeypatch, switch, max_bytes, kernels
):
    monkeypatch.setattr("vllm_cann.layers.mla.MAX_DEFAULT_FUSED_BYTES", max_bytes)
    options = OPTIONS | {"additional_config": {} if switch is None else {"enable_mlapo": switch}}
    with layer_kernels(simulator) as calls, engine(checkpoints[0], **options):
        pass
    assert {call.total() for call in decodes(calls)} == {kernels}
