"""Layouts of several ranks: how to write one, and the requests that each must answer."""

import re

from benchmarks import ranks
from benchmarks.ranks import Ask
from tests.engines import ON_CPU, greedy, random_prompts
from tests.families.cases import DTYPE

_FLAGS = {"tp": "tensor_parallel_size", "pp": "pipeline_parallel_size", "dp": "data_parallel_size"}
# 3 and 25 divide among no TP ranks, and 1 leaves a rank without a token.
_GRAPHS = {
    "cudagraph_mode": "FULL_AND_PIECEWISE",
    "decode_cudagraph_capture_request_sizes": [1, 3],
    "prefill_cudagraph_capture_token_sizes": [25],
}


def options_of(layout):
    """Such as "tp2 dp2 ep eager"."""
    options = {_FLAGS[kind]: int(n) for kind, n in re.findall(r"(\wp)(\d)", layout)}
    options["enable_expert_parallel"] = "ep" in layout.split()
    return options | (
        {"enforce_eager": True} if "eager" in layout else {"compilation_config": _GRAPHS}
    )


def waves_for(layout):
    """First the other DP ranks idle while one works through chunks. Then they have unequal
    batches, end at different times, and one decodes while another reads a prompt."""
    last = options_of(layout).get("data_parallel_size", 1) - 1
    first, *others = random_prompts([140, 1, 23, 60])
    others.append(first[:130] + others[1])
    places = zip(others, (9, 6, 3, 4), (last, 0, 0, 0), strict=True)
    return [
        [Ask(first, greedy(2, logprobs=5, prompt_logprobs=2), 0)],
        [Ask(prompt, greedy(count, logprobs=5), rank) for prompt, count, rank in places],
    ]


def serve(model, layout, keys=None, variables=None, waves=None, **options):
    defaults = {"dtype": DTYPE, "max_model_len": 256, "block_size": 16 if ON_CPU else None}
    defaults |= {"max_num_seqs": 3, "max_num_batched_tokens": 100, "additional_config": keys or {}}
    defaults |= {"kv_cache_memory_bytes": 2**25, **options_of(layout)}
    return ranks.run(model, waves or waves_for(layout), variables, **defaults | options)


def modes_of(rank):
    return {mode for mode, _, _ in rank["steps"]}
