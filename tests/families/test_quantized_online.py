"""`--quantization w8a8` and `w4a8` for each family, held to the error of plain rounding."""

import pytest
import torch
from transformers import AutoModel
from vllm.config import CUDAGraphMode

from tests.engines import assert_replayed, engine, generate, greedy, random_prompts, save_tiny
from tests.families.cases import CHIP, DTYPE, covers
from tests.families.hybrid_models import save_hybrid
from tests.families.mla_models import save_latent
from tests.families.moe_models import save_moe
from tests.families.test_pooling import EMBEDDER, POOLING, TEXTS, unit
from tests.quantized import (
    FEW_GRAPHS,
    assert_is_near_float,
    has_short_sums,
    packed_layers,
    plainly_rounded,
)

_ATTENTION, _MLP = "qkv_proj o_proj lm_head", "gate_up_proj down_proj"
# By model: what saves it, and the layers that hold integers. All others must stay floats.
_FAMILIES = {
    "Granite MoE": (lambda to: save_moe("Granite MoE", to), f"{_ATTENTION} routed_experts"),
    "GLM-4.5": (lambda to: save_moe("GLM-4.5", to), f"{_ATTENTION} {_MLP} routed_experts"),
    "DeepSeek-V2": (
        lambda to: save_latent("DeepSeek-V2", to),
        f"q_proj kv_a_proj_with_mqa o_proj lm_head {_MLP}",
    ),
    "Qwen3-Next": (
        lambda to: save_hybrid("qwen3-next", to),
        f"qkv_proj o_proj {_MLP} routed_experts in_proj_qkvz out_proj",
    ),
    "Granite 4.0-H": (
        lambda to: save_hybrid("granite", to),
        f"{_ATTENTION} in_proj out_proj input_linear output_linear",
    ),
    "Mistral (sliding window)": (lambda to: save_tiny("mistral", to), f"{_ATTENTION} {_MLP}"),
}


def case(name, bits, on):
    return pytest.param(name, bits, marks=covers(name, f"W{bits}A8", on=on))


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        case("Granite MoE", 8, "cpu a2 310p"),
        case("GLM-4.5", 4, "cpu a2"),
        case("DeepSeek-V2", 8, "cpu a2"),
        case("Qwen3-Next", 8, "cpu a2"),
        case("Granite 4.0-H", 8, "cpu 310p"),
        case("Mistral (sliding window)", 8, "cpu"),
    ],
)
def test_a_decoder_is_as_good_as_plain_rounding(tmp_path, name, bits):
    save, leaves = _FAMILIES[name]
    model, params = save(tmp_path), greedy(8, logprobs=5, prompt_logprobs=5)
    with engine(model, quantization=f"w{bits}a8", dtype=DTYPE, **FEW_GRAPHS) as llm:
        outputs, layers = generate(llm, random_prompts([140, 1, 90]), params), packed_layers(llm)
        assert_replayed(llm, CUDAGraphMode.FULL)
    floats = {"lm_head"} if CHIP and CHIP.name == "310p" else set()
    assert {layer.rpartition(".")[2] for layer in layers} == {*leaves.split()} - floats
    assert_is_near_float(model, bits, outputs, has_short_sums(bits))


@covers("MiniLM (BERT) embeddings", "W8A8", on="cpu a2 310p")
@torch.no_grad()
def test_an_encoder_is_as_good_as_plain_rounding():
    with engine(EMBEDDER, quantization="w8a8", **POOLING) as llm:
        outputs = llm.embed(TEXTS, use_tqdm=False) + llm.embed(TEXTS[:1], use_tqdm=False)
        assert len(packed_layers(llm)) == 24
        assert_replayed(llm, CUDAGraphMode.PIECEWISE)

    def embedded(model):
        states = (model(torch.tensor([o.prompt_token_ids])).last_hidden_state for o in outputs)
        return unit(torch.cat([one.mean(1) for one in states]))

    exact = embedded(AutoModel.from_pretrained(EMBEDDER, dtype=torch.float32))
    plain = embedded(plainly_rounded(EMBEDDER, 8, has_short_sums(8), AutoModel))
    ours = torch.tensor([output.outputs.embedding for output in outputs])
    assert (ours - exact).abs().mean() <= 1.25 * (plain - exact).abs().mean()
