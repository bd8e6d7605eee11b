"""The requests that a race sends, how they are timed, and the rate that the machine would allow."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from benchmarks.limits import Machine, Weights
from benchmarks.servers import Server

WARM_UP_TOKENS = 4


class Workload(NamedTuple):
    """Each seed gives fresh random prompts, so no prefix cache helps."""

    streams: int
    prompt_tokens: int
    new_tokens: int

    @property
    def counted_tokens(self) -> int:
        return self.streams * (self.new_tokens if self.new_tokens > 1 else self.prompt_tokens)

    def limit(self, machine: Machine, weights: Weights) -> float:
        layers = partial(machine.pass_seconds, weights.layers, weights.layer_bits)
        prefill = layers(self.streams * self.prompt_tokens)
        decode = layers(self.streams) * (self.new_tokens - 1)
        head = machine.pass_seconds(weights.head, weights.head_bits, self.streams) * self.new_tokens
        return self.counted_tokens / (prefill + decode + head)

    def warm_up(self, server: Server, model: str, seed: str) -> None:
        self._replace(new_tokens=min(self.new_tokens, WARM_UP_TOKENS)).run(server, model, seed)

    def run(self, server: Server, model: str, seed: str) -> float:
        """Tokens a second."""
        prompts = [_prompt(f"{seed} {n}", self.prompt_tokens) for n in range(self.streams)]
        start = time.perf_counter()
        with ThreadPoolExecutor(self.streams) as pool:
            list(pool.map(partial(_complete, server, model, self.new_tokens), prompts))
        return self.counted_tokens / (time.perf_counter() - start)


class LongDecode(NamedTuple):
    """One stream after a long prompt, which the warm-up leaves in the server's prefix cache."""

    prompt_tokens: int
    new_tokens: int
    streams: int = 1

    def limit(self, machine: Machine, weights: Weights) -> float:
        cache_seconds = self.prompt_tokens * weights.kv_bytes / machine.bytes_per_second
        return 1 / (1 / Workload(1, 1, self.new_tokens).limit(machine, weights) + cache_seconds)

    def warm_up(self, server: Server, model: str, seed: str) -> None:
        _complete(server, model, WARM_UP_TOKENS, _prompt("long", self.prompt_tokens))

    def run(self, server: Server, model: str, seed: str) -> float:
        """Tokens a second. A request for one token times all that is not decoding."""
        overhead = self._seconds(server, model, 1)
        return self.new_tokens / (self._seconds(server, model, 1 + self.new_tokens) - overhead)

    def _seconds(self, server: Server, model: str, new_tokens: int) -> float:
        prompt = _prompt("long", self.prompt_tokens)
        start = time.perf_counter()
        usage = _complete(server, model, new_tokens, prompt)
        seconds = time.perf_counter() - start
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        if cached < 0.98 * len(prompt):  # the last block is computed again
            raise RuntimeError(f"{server.url} had cached {cached} of {len(prompt)} prompt tokens")
        return seconds


def _prompt(seed: str, tokens: int) -> list[int]:
    return random.Random(seed).choices(range(1000, 30000), k=tokens)


def _complete(server: Server, model: str, new_tokens: int, prompt: list[int]) -> Any:
    """The reply's usage."""
    body = {"model": model, "prompt": prompt, "max_tokens": new_tokens}
    usage = server.post("/v1/completions", body | {"temperature": 0, "ignore_eos": True})["usage"]
    if (made := usage["completion_tokens"]) != new_tokens:
        raise RuntimeError(f"{server.url} made {made} tokens, not {new_tokens}")
    return usage
