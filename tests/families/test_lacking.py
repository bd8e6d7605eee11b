"""An architecture that needs a GPU's kernels is refused at start, by name."""

import pytest
from transformers import AutoConfig

from tests.engines import config_only, engine, refusal_of
from tests.families.cases import DTYPE, covers
from vllm_cann import LaunchError


@covers("Models with Triton kernels", on="cpu a2", quick="cpu", refused=True)
def test_a_triton_kernel_is_named(tmp_path):
    model = config_only(tmp_path, "beam", head_dim=64, moe_intermediate_size=64)
    with (
        pytest.raises(
            LaunchError, match="BeamForCausalLM needs the Triton kernel _rms_norm_kernel"
        ),
        engine(model, load_format="dummy", dtype=DTYPE),
    ):
        pass


def test_a_layer_that_refuses_names_its_model(tmp_path):
    with (
        pytest.raises(LaunchError, match="GptOssForCausalLM's attention uses sinks"),
        engine(config_only(tmp_path, "gpt_oss")),
    ):
        pass


@pytest.mark.long
@pytest.mark.rare
def test_a_model_that_imports_gpu_kernels_gives_no_traceback(tmp_path):
    config = AutoConfig.for_model("dots3_note_text")
    config.architectures = [name := "Dots3NoteForCausalLM"]
    config.save_pretrained(tmp_path)
    assert name in refusal_of(tmp_path, "--skip-tokenizer-init")[-1]
