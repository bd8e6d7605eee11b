"""How many kernels a gated delta net layer launches in a decode step."""

from collections import Counter

import pytest
import torch

from tests.engines import (
    assert_matches_transformers,
    engine,
    generate,
    greedy,
    random_prompts,
    worker_of,
)
from tests.families.cases import runs
from tests.families.hybrid_models import save_hybrid

OPTIONS = {"dtype": "bfloat16", "enforce_eager": True, "num_gpu_blocks_override": 16}
ONE_STATE_GROUP = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
}
FLOAT32 = {"mamba_ssm_cache_dtype": "float32"}
DRAFTS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}


@pytest.mark.parametrize(
    ("name", "options", "kernels"),
    [
        pytest.param("qwen3.5", FLOAT32, 23, marks=runs("a2 a3", rare="a3"), id="float32"),
        pytest.param("qwen3.5", {}, 22, marks=runs("a2", rare="a2"), id="bfloat16"),
        pytest.param("qwen3.5", FLOAT32 | DRAFTS, 24, marks=runs("a2", rare="a2"), id="drafts"),
        pytest.param("qwen3-next", {}, 23, marks=runs("a2", rare="a2"), id="interleaved"),
        pytest.param(
            "qwen3.5",
            FLOAT32 | {"quantization": "w8a8"},
            25,
            marks=runs("a2", rare="a2"),
            id="w8a8",
        ),
    ],
)
def test_a_layer_launches_few_kernels_and_copies_no_state(
    tmp_path, simulator, monkeypatch, name, options, kernels
):
    # As in CANN's later builds, so that the chunked operator is used where the states allow it.
    monkeypatch.setattr(
        "vllm_cann.simulator.operators.mamba.ChunkGatedDeltaRule.lowest_log_decay", -torch.inf
    )
    model = save_hybrid(name, tmp_path, **ONE_STATE_GROUP)
    with engine(model, **OPTIONS | options) as llm, simulator.counting() as counts:
        # The last layer, as the first also makes the indices that a cache group's layers share.
        layer = [m for m in worker_of(llm).get_model().modules() if hasattr(m, "in_proj_ba")][-1]
        totals = []

        def note(*_):
            totals.append(
                [Counter(c) for c in (counts.kernels, counts.ai_cpu, counts.whole_copies)]
            )

        layer.register_forward_pre_hook(note)
        layer.register_forward_hook(note)
        outputs = generate(llm, random_prompts([70, 9, 5]), greedy(4, logprobs=5))
        state_type = layer.kv_cache.parts["ssm"].dtype
    launched, ai_cpu, whole_copies = (new - old for old, new in zip(*totals[-2:], strict=True))
    assert state_type == getattr(torch, options.get("mamba_ssm_cache_dtype", "bfloat16"))
    is_prefill_fused = "npu::npu_chunk_gated_delta_rule" in counts.kernels
    assert is_prefill_fused == (state_type == torch.bfloat16)
    assert launched["npu::npu_recurrent_gated_delta_rule"] == 1
    assert launched.total() == kernels, launched
    assert not (launched["contiguous"] or ai_cpu or whole_copies)
    if "quantization" not in options:
        assert_matches_transformers(model, "bfloat16", outputs)
