"""The time and the peak memory of jobs on `cpu`, and the work that they need."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from vllm import LLM, EngineArgs, SamplingParams

from benchmarks.loading import mebibytes
from benchmarks.workloads import Workload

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


class Engine:
    def __init__(self, options: dict[str, Any], clock: Callable[[], float]) -> None:
        config = EngineArgs(**options).create_engine_config()  # which imports the model's code
        self._shape, self._clock = config.model_config.hf_config, clock
        self._imports, start = mebibytes("VmRSS"), clock()
        self._llm, self._choose = LLM(**options), random.Random(0).choices
        seconds, weights = clock() - start, work(self._shape, Workload(0, 1, 1))[1]
        peak = mebibytes("VmHWM") - self._imports
        self.starting = Cost(seconds, peak, weights / VALUE_MEBIBYTES, weights)

    def run(self, job: Workload) -> Cost:
        ids = range(1000, 30000)
        prompts = [self._choose(ids, k=job.prompt_tokens) for _ in range(job.streams)]
        params = SamplingParams(max_tokens=job.new_tokens, temperature=0, ignore_eos=True)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        start = self._clock()
        results = self._llm.generate(prompts, params, use_tqdm=False)
        seconds = self._clock() - start
        if any(len(result.outputs[0].token_ids) != job.new_tokens for result in results):
            raise RuntimeError(f"{job} was cut short.")
        return Cost(seconds, mebibytes("VmHWM") - self._imports, *work(self._shape, job))


_engines: list[Engine] = []  # this process has one


def start(options: dict[str, Any], clock: Callable[[], float]) -> Cost:
    _engines.append(Engine(options, clock))
    return _engines[0].starting


def run(job: Workload) -> Cost:
    return _engines[0].run(job)
