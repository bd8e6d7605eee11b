"""An architecture that needs a GPU's kernels fails at start, and the error names it."""

import pytest
import torch

from tests.engines import config_only, engine
from tests.families.cases import DTYPE, covers, runs
from vllm_cann import LaunchError
from vllm_cann.model_runner.unsupported import refusing_unsupported_operators


@covers("Models with Triton kernels", on="cpu a2", quick="cpu", refused=True)
def test_a_triton_kernel_is_named(tmp_path):
    model = config_only(tmp_path, "beam", head_dim=64, moe_intermediate_size=64)
    with (
        pytest.raises(
            TypeError, match="BeamForCausalLM seems to need the Triton kernel _rms_norm_kernel"
        ),
        engine(model, load_format="dummy", dtype=DTYPE),
    ):
        pass


@runs("cpu", quick="cpu")
def test_a_layer_that_refuses_names_its_model(models):
    with (
        pytest.raises(LaunchError, match="Gemma4ForCausalLM has use_bidirectional_attention"),
        engine(models("Gemma 4 E2B"), hf_overrides={"use_bidirectional_attention": "all"}),
    ):
        pass


@runs("a2")
def test_an_operator_that_only_the_simulator_lacks_is_not_blamed_on_the_device(simulator):
    with pytest.raises(RuntimeError) as caught, refusing_unsupported_operators("Model"):
        torch.ones(2, device="npu").tan()
    (note,) = caught.value.__notes__
    assert "aten.tan.default, which the simulator does not model" in note
    assert "device lacks" not in note


def test_an_error_that_only_mentions_cuda_keeps_its_type_and_traceback(tmp_path):
    with pytest.raises(FileNotFoundError) as caught, refusing_unsupported_operators("Model"):
        (tmp_path / "cuda").read_text()
    assert "read_text" in [entry.name for entry in caught.traceback]
