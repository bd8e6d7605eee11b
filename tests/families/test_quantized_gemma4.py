"""Gemma 4 in compressed-tensors, whose larger variants have no v_proj in their full layers."""

import pytest
from safetensors.torch import load_file

from tests.engines import engine, greedy
from tests.families.cases import DTYPE, covers, runs
from tests.families.compressing import compress
from tests.families.gemma_models import save_gemma4_with_tower
from tests.families.test_gemma4 import DENSE, PICTURES_ONLY, looking
from tests.families.vision_models import CAT, assert_sees_as_transformers
from tests.quantized import packed_layers

OPTIONS = {"skip_tokenizer_init": False, "limit_mm_per_prompt": PICTURES_ONLY}
OPTIONS |= {"enforce_eager": True, "dtype": DTYPE}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Attention is left in floats. As llm-compressor does, `ignore` names each such module."""
    folder = tmp_path_factory.mktemp("gemma")
    source = save_gemma4_with_tower(DENSE, folder / "source")
    tensors = load_file(folder / "source/model.safetensors")
    matrices = [name for name, tensor in tensors.items() if tensor.dim() == 2]
    floats = [name for name in matrices if not ("language_model" in name and ".mlp." in name)]
    ignore = [name.removesuffix(".weight") for name in floats]
    return compress(source, folder, r"language_model.*\.mlp\.", [*ignore, "lm_head"])


@covers(DENSE, "W4A16", on="cpu a2", rare="cpu a2")
def test_the_absent_v_proj_follows_k_proj(saved):
    model, twin = saved
    prompts = [looking("Look: <|image|>Eh?", CAT)]
    with engine(str(model), **OPTIONS) as llm:
        outputs = llm.generate(prompts, greedy(6, logprobs=5), use_tqdm=False)
        assert len(packed_layers(llm)) == 3 * 2
    assert_sees_as_transformers(twin, DTYPE, prompts, outputs)


@runs("cpu")
def test_it_does_so_without_tensors_as_in_check(saved):
    with engine(str(saved[0]), **OPTIONS, load_format="dummy", skip_mm_profiling=True) as llm:
        assert {name.split(".")[-2] for name in packed_layers(llm)} == {"mlp"}
