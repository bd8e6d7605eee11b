"""Whisper as llm-compressor exports it. Its k_proj has no bias, unlike those fused with it."""

import pytest
import torch

from tests.engines import engine, greedy
from tests.families.audio_models import (
    _transformers,
    assert_transcribes_as_transformers,
    save_tiny_whisper,
)
from tests.families.cases import DTYPE, covers
from tests.families.compressing import W4A16, W8A8, compress
from tests.families.test_encoder_decoder import PROMPTS, SMALL
from tests.quantized import FEW_GRAPHS, packed_layers

KEPT = "model.decoder.layers.1.fc2"


def round_inputs(judge):
    def by_token(_, inputs):
        x = inputs[0].float()
        scales = x.abs().amax(-1, keepdim=True) / 127
        return ((x / scales).round() * scales).to(inputs[0].dtype)

    for name, layer in judge.named_modules():
        if isinstance(layer, torch.nn.Linear) and name not in (KEPT, "proj_out"):
            layer.register_forward_pre_hook(by_token)


@pytest.mark.parametrize(
    "scheme",
    [
        pytest.param(W4A16, marks=covers("Whisper", "W4A16", on="cpu a2", rare="a2"), id="W4A16"),
        pytest.param(W8A8, marks=covers("Whisper", "W8A8", rare="cpu a2 310p"), id="W8A8"),
    ],
)
def test_a_quantized_whisper_matches_transformers(tmp_path, scheme):
    """One layer is left in floats by its name."""
    source = save_tiny_whisper(tmp_path / "source")
    model, twin = compress(
        source, tmp_path, rf"^(?!{KEPT}).*(_proj|fc\d)", [KEPT, "proj_out"], scheme
    )
    dtype = DTYPE
    if scheme is W8A8:  # float32's error would not cover an activation that rounds the other way
        dtype = "bfloat16" if DTYPE == "float32" else DTYPE
        for judged in torch.float32, getattr(torch, dtype):
            round_inputs(_transformers(twin, judged))
    with engine(str(model), **FEW_GRAPHS | SMALL, dtype=dtype) as llm:
        outputs = llm.generate(PROMPTS, greedy(6, logprobs=5), use_tqdm=False)
        assert len(packed_layers(llm)) == 2 * 4 + 2 * 7 - 1
    assert_transcribes_as_transformers(twin, dtype, PROMPTS, outputs)
