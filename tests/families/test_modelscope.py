"""`VLLM_USE_MODELSCOPE`, on a node that has no route to any hub."""

import sys
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from tests.families.cases import runs
from tests.hub import SMOLLM, downloaded

PROGRAM = """
import sys
from vllm import LLM, SamplingParams

llm = LLM(sys.argv[1], max_model_len=64, enforce_eager=True)
(output,) = llm.generate("The capital of France is", SamplingParams(temperature=0, max_tokens=3))
assert "Paris" in output.outputs[0].text and "modelscope" in sys.modules
"""


@runs("cpu", rare="cpu")
def test_a_local_folder_is_served_without_the_hub(nodes):
    variables = {"VLLM_USE_MODELSCOPE": "True", "VLLM_HOST_IP": "127.0.0.1"}
    variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    folder = Path(try_to_load_from_cache(downloaded(SMOLLM), "config.json")).parent
    nodes[0].run(sys.executable, "-c", PROGRAM, folder, variables=variables, seconds=300)
