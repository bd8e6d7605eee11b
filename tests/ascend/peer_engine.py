"""Runs vllm-ascend on the simulated A2, and prints its tokens. `test_peer.py` starts this file."""

import json
import sys

from benchmarks.versus_ascend.engine import REPLY, start
from vllm_cann.hardware import CHIPS
from vllm_cann.simulator import install


def main(model, prompts):
    simulator = install(CHIPS["a2"])
    options = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 128}
    options |= {"dtype": "float16", "kv_cache_memory_bytes": 2**23}
    llm = start("peer", simulator, model, batches=[4], **options)
    from vllm import SamplingParams
    from vllm.platforms import current_platform

    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    prompts = [{"prompt_token_ids": prompt} for prompt in json.loads(prompts)]
    with simulator.counting() as counts:
        outputs = llm.generate(prompts, params, use_tqdm=False)
    report = {
        "platform": type(current_platform).__module__,
        "tokens": [output.outputs[0].token_ids for output in outputs],
        "updates": counts.updated_launches,
    }
    print(f"\n{REPLY}{json.dumps(report)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
