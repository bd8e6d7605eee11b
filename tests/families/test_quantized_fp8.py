"""MiniMax-M2, whose checkpoint is block FP8."""

import pytest
import torch
from torch.nn.functional import max_pool2d
from transformers import AutoModelForCausalLM
from vllm.config import CUDAGraphMode

from tests.dequantized import save_widened
from tests.engines import (
    assert_matches_transformers,
    assert_replayed,
    configure,
    engine,
    randomize,
    runner_of,
    tiny_config,
)
from tests.families.cases import DTYPE, covers
from tests.quantized import (
    FEW_GRAPHS,
    Copy,
    assert_is_near_float,
    has_short_sums,
    packed_layers,
    sample,
)
from tests.test_quantized_refusals import double, fill, refusal, remove
from vllm_cann import LaunchError
from vllm_cann.model_loader.checkpoint import InMemoryCheckpoint
from vllm_cann.quantization.fp8 import float_tensors

# Neither 192 nor 160 fills its last tile.
_MINIMAX = {"hidden_size": 192, "intermediate_size": 160, "num_hidden_layers": 2}
_MINIMAX |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "rotary_dim": 64}
_MINIMAX |= {"num_local_experts": 8, "num_experts_per_tok": 4, "max_position_embeddings": 512}
_MINIMAX |= {"scoring_func": "sigmoid", "use_routing_bias": True}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
EXPERT = "model.layers.1.block_sparse_moe.experts.5.w2.weight"


def to_fp8(tensors, is_chosen=lambda name: "_proj" in name or ".experts." in name):
    """Each tile uses another share of the range, so that a misplaced scale shows."""
    for name in [*filter(is_chosen, tensors)]:
        weight = tensors[name].float()
        scales = max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
        scales *= 1 + 7 * torch.rand_like(scales)
        spread = scales.kron(torch.ones(128, 128))[: len(weight), : weight.shape[1]]
        tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales


@pytest.fixture(scope="module")
def minimax(tmp_path_factory):
    torch.manual_seed(0)
    model = randomize(AutoModelForCausalLM.from_config(tiny_config("minimax_m2", _MINIMAX)), 0.08)
    for layer in model.model.layers:
        bias = layer.mlp.e_score_correction_bias.normal_(std=0.1)
        if DTYPE != "float32":  # in 16 bits a near tie may fall either way, so leave none
            bias[torch.randperm(8)[:4]] += 2
        layer.self_attn.q_proj.weight.data[:128] *= 3  # which a norm for each head would undo
    model.save_pretrained(source := tmp_path_factory.mktemp("float"))
    copy = Copy(source, tmp_path_factory.mktemp("minimax"))
    copy.change_tensors(to_fp8)
    copy.change_json("config.json", lambda config: config.update(quantization_config=FP8))
    return str(copy)


@covers("MiniMax-M2", "FP8", "graphs", "chunks", "prefix cache", quick="cpu")
def test_minimax_matches_transformers_on_widened_weights(minimax, tmp_path):
    copy = Copy(minimax, tmp_path)
    copy.shard("model")  # so that some scales come a file before their weights, and some after
    with engine(str(copy), dtype=DTYPE, **FEW_GRAPHS) as llm:
        outputs, layer = sample(llm), runner_of(llm).model.model.layers[0].block_sparse_moe
        assert_replayed(llm, CUDAGraphMode.FULL)
        assert layer.experts.routed_experts.w2_weight.dtype == getattr(torch, DTYPE)
        x = torch.ones(1, 192, dtype=getattr(torch, DTYPE), device=layer.gate.weight.device)
        assert layer.gate(x)[0].dtype == layer.gate.weight.dtype == torch.float32
    assert_matches_transformers(save_widened(minimax, tmp_path / "wide"), DTYPE, outputs)


@covers("MiniMax-M2", "W8A8", on="cpu")
def test_fp8_is_quantized_on_load_when_asked(minimax, tmp_path):
    with engine(minimax, dtype=DTYPE, quantization="w8a8", **FEW_GRAPHS) as llm:
        outputs = sample(llm)
        assert len(packed_layers(llm)) == 7
    assert_is_near_float(save_widened(minimax, tmp_path / "wide"), 8, outputs, has_short_sums(8))


@pytest.mark.parametrize("step", [1, -1], ids=["weight first", "scale first"])
@pytest.mark.parametrize(
    ("tile", "scale", "scales", "factors"),
    [
        ((2, 2), "weight_scale_inv", [[1.0, 2], [3, 4]], [[1, 1, 2], [1, 1, 2], [3, 3, 4]]),
        (None, "weight_scale", [[1.0], [2], [3]], [[1], [2], [3]]),
        (None, "weight_scale", 5.0, 5),
    ],
    ids=["ragged tiles", "by output", "by tensor"],
)
def test_each_weight_is_multiplied_by_its_scale(step, tile, scale, scales, factors):
    weight = torch.arange(9.0).view(3, 3)
    pair = [("a.weight", weight.to(torch.float8_e4m3fn)), (f"a.{scale}", torch.tensor(scales))]
    ((name, wide),) = float_tensors(InMemoryCheckpoint(dict(pair[::step])), tile)
    assert name == "a.weight" and wide.equal(weight * torch.tensor(factors))


@pytest.mark.parametrize(
    ("tensor", "change", "words"),
    [
        (EXPERT, remove, "lacks"),
        (f"{EXPERT}_scale_inv", remove, "lacks"),
        (f"{EXPERT}_scale_inv", double, "has shape [4, 2], where [2, 2] belongs"),
        (EXPERT, fill(torch.nan), "not finite"),
        (EXPERT, torch.Tensor.bfloat16, "which is not FP8"),
    ],
)
def test_an_unpaired_or_damaged_tensor_is_named(minimax, tmp_path, tensor, change, words):
    copy = Copy(minimax, tmp_path)
    copy.change_tensor(tensor, change)
    message = refusal(copy)
    assert str(copy.weights) in message and tensor in message and words in message


def test_what_cannot_be_converted_is_named(minimax, tiny, tmp_path):
    with pytest.raises(LaunchError, match="--quantization fp8 is not supported for a float"):
        configure(tiny("qwen3"), quantization="fp8")
    copy, scheme = Copy(minimax, tmp_path), FP8 | {"weight_block_size": [128]}
    copy.change_json("config.json", lambda config: config.update(quantization_config=scheme))
    with pytest.raises(LaunchError, match=r"weight_block_size \[128\]"):
        configure(str(copy))
