"""gpt-oss's MXFP4 checkpoints, against the float model that transformers unpacks from them."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from vllm.config import CUDAGraphMode

from tests.engines import ON_CPU, assert_replayed, configure, engine, logprob_errors
from tests.families.cases import DTYPE, covers, runs
from tests.families.layouts import case, serve
from tests.families.moe_models import save_moe
from tests.families.test_quantized_formats import HALF, SAMPLED, held_bytes
from tests.quantized import FEW_GRAPHS, Copy, sample
from tests.test_quantized_models import recorded_kernels
from tests.test_quantized_refusals import double, fill, refusal, remove
from tests.tolerance import assert_within_rounding

MODEL = "gpt-oss"
STACK = "model.layers.1.mlp.experts.down_proj"
WIDTH = 96  # two ranks cut a group in half, as four do in the published models


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A checkpoint with random codes and scales, and its float twin."""
    source = save_moe(MODEL, tmp_path_factory.mktemp("source"), intermediate_size=WIDTH)
    packed, floats = (Copy(source, tmp_path_factory.mktemp(MODEL)) for _ in range(2))
    draw = partial(torch.randint, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    unpacked = {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = tensors[f"{name}_blocks"] = draw(256, (experts, outputs, inputs // 32, 16))
            scales = tensors[f"{name}_scales"] = draw(120, 124, blocks.shape[:3])
            unpacked[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    packed.change_tensors(quantize)
    floats.change_tensors(lambda tensors: tensors.update(unpacked))
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    packed.change_json("config.json", lambda config: config.update(quantization_config=settings))
    return str(packed), str(floats)


def assert_is_right(floats, outputs, dtype):
    """On `cpu`, a 16-bit model also rounds the experts' inputs to int8, in groups of 32."""

    def rounded(x):
        groups = x.float().unflatten(-1, (-1, 32))
        steps = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        return ((groups / steps).round() * steps).flatten(-2).to(x.dtype)

    load = partial(AutoModelForCausalLM.from_pretrained, floats, experts_implementation="eager")
    exact, narrow = load(dtype=torch.float32), load(dtype=dtype)
    for layer in narrow.model.layers if ON_CPU and dtype != "float32" else ():
        experts = layer.mlp.experts
        experts.register_forward_pre_hook(lambda _, given: (rounded(given[0]), *given[1:]))
        experts._apply_gate = lambda x, gate=experts._apply_gate: rounded(gate(x))

    @torch.no_grad()
    def logits(model, tokens):
        return model(torch.tensor([tokens]), use_cache=False).logits[0].float()

    judges = partial(logits, exact), partial(logits, narrow)
    assert_within_rounding(partial(logprob_errors, outputs, *judges))


@covers(MODEL, "MX", *SAMPLED, on="cpu a2", quick="cpu")
def test_it_matches_transformers_and_stays_quantized(folders):
    packed, floats = folders
    with engine(packed, dtype=HALF, **FEW_GRAPHS) as llm:
        outputs = sample(llm)
        assert_replayed(llm, CUDAGraphMode.FULL)
        assert held_bytes(llm) == 2 * 8 * 3 * 128 * WIDTH // (2 if ON_CPU else 1)
        assert not ON_CPU or recorded_kernels(llm)["grouped_integer_linear"] == 4
    assert_is_right(floats, outputs, HALF)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        case(MODEL, "tp2", features=["MX"], on="cpu a2", rare="a2"),
        case(MODEL, "tp2 ep", features=["MX"], on="cpu a2", rare="cpu a2"),
    ],
)
def test_several_ranks_match_transformers(folders, name, layout):
    assert_is_right(folders[1], serve(folders[0], layout).outputs, DTYPE)


@runs("cpu")
@pytest.mark.parametrize(
    ("tensor", "change", "words"),
    [
        (f"{STACK}_blocks", remove, "lacks"),
        (f"{STACK}_scales", remove, "lacks"),
        (f"{STACK}_scales", double, "where torch.uint8 [8, 128, 3] belongs"),
        (f"{STACK}_scales", fill(255), "not finite"),
    ],
)
def test_a_wrong_tensor_is_named(folders, tmp_path, tensor, change, words):
    copy = Copy(folders[0], tmp_path)
    copy.change_tensor(tensor, change)
    message = refusal(copy)
    assert tensor in message and words in message


def test_the_flag_may_name_the_format(folders):
    assert configure(folders[0], quantization="mxfp4").quant_config.name == "gpt_oss_mxfp4"
