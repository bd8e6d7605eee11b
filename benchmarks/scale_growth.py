"""The time and the peak memory of jobs on `cpu`, and the work that they need."""

import random
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vllm import LLM, EngineArgs, SamplingParams

from benchmarks.loading import mebibytes
from benchmarks.race import Workload

VALUE_MEBIBYTES = 2 / 2**20  # weights and the cache are 16 bits wide


class Cost(NamedTuple):
    seconds: float
    mebibytes: float  # at the peak, over what the imports take
    operations: float
    needed_mebibytes: float  # by the weights and the KV cache


def work(config: Any, job: Workload) -> tuple[float, float]:
    """The operations and mebibytes that a Llama with a tied head needs."""
    layers, hidden = config.num_hidden_layers, config.hidden_size
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    linear = layers * hidden * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    head, tokens = config.vocab_size * hidden, job.prompt_tokens + job.new_tokens - 1
    attention = layers * 2 * queries * tokens * (tokens + 1) / 2  # for scores, and for values
    products = job.streams * (linear * tokens + attention + head * job.new_tokens)
    cache = job.streams * tokens * layers * 2 * keys
    return 2 * products, (linear + head + cache) * VALUE_MEBIBYTES


def costs(
    options: dict[str, Any], jobs: Sequence[Workload], rounds: int, clock: Callable[[], float]
) -> list[Cost]:
    """Of starting an engine, and then of each job. They take turns, and must come smallest first,
    since memory is read in the first round."""
    config = EngineArgs(**options).create_engine_config()  # which imports the model's code
    shape, imports, start = config.model_config.hf_config, mebibytes("VmRSS"), clock()
    llm = LLM(**options)
    seconds, weights = clock() - start, work(shape, Workload(0, 1, 1))[1]
    starting = Cost(seconds, mebibytes("VmHWM") - imports, weights / VALUE_MEBIBYTES, weights)
    choose = random.Random(0).choices

    def run(job: Workload) -> tuple[float, float]:
        prompts = [choose(range(1000, 30000), k=job.prompt_tokens) for _ in range(job.streams)]
        params = SamplingParams(max_tokens=job.new_tokens, temperature=0, ignore_eos=True)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        start = clock()
        results = llm.generate(prompts, params, use_tqdm=False)
        seconds = clock() - start
        if any(len(result.outputs[0].token_ids) != job.new_tokens for result in results):
            raise RuntimeError(f"{job} was cut short.")
        return seconds, mebibytes("VmHWM") - imports

    table = [[run(job) for job in jobs] for _ in range(rounds)]
    return [starting] + [
        Cost(statistics.median(seconds for seconds, _ in runs), runs[0][1], *work(shape, job))
        for job, runs in zip(jobs, zip(*table, strict=True), strict=True)
    ]
