"""Where a decode step's time goes on `cpu` at 256 sequences, beside the native kernels."""

import random
import statistics
from collections.abc import Callable
from itertools import count, pairwise
from typing import Any, NamedTuple

from vllm import LLM, SamplingParams

from vllm_cann.backends.cpu import CpuBackend, KernelLibrary
from vllm_cann.device import current_backend

SEQUENCES, STEPS = 256, 15
_ids = count()


class Case(NamedTuple):
    sampling: dict[str, Any]
    is_shrinking: bool = False  # then the sampler plans anew in each step


# At another temperature torch would divide the logits, and that would count as the host's time.
_SAMPLED = {"temperature": 1, "top_k": 40, "top_p": 0.9, "seed": 1}
CASES = {
    "greedy": Case({"temperature": 0}),
    "top-k, top-p, seeds": Case(_SAMPLED),
    "the same, one leaving each step": Case(_SAMPLED, is_shrinking=True),
}


class Step(NamedTuple):
    """In seconds."""

    plugin: float
    scheduler: float
    kernels: float


class TimedKernels(KernelLibrary):
    def __init__(self, library: KernelLibrary, clock: Callable[[], float]) -> None:
        vars(self).update(vars(library))
        self.clock, self.seconds = clock, 0.0

    def run(self, tape: bytes) -> None:
        start = self.clock()
        super().run(tape)
        self.seconds += self.clock() - start


def step(core: Any, kernels: TimedKernels) -> tuple[Step, int]:
    """The calls of the engine core's own step. Also returns the number of its tokens."""
    scheduler, worker, clock = core.scheduler, core.model_executor.driver_worker, kernels.clock
    kernels.seconds, marks = 0, [clock()]
    plan = scheduler.schedule()
    marks.append(clock())
    output = worker.execute_model(plan) or worker.sample_tokens(None).get_output()
    marks.append(clock())
    scheduler.update_from_output(plan, output)
    marks.append(clock())
    before, working, after = (end - start for start, end in pairwise(marks))
    times = Step(working - kernels.seconds, before + after, kernels.seconds)
    return times, plan.total_num_scheduled_tokens


def decode(llm: LLM, kernels: TimedKernels, case: Case) -> list[Step]:
    engine: Any = llm.llm_engine
    core, choose = engine.engine_core.engine_core, random.Random(0).choices
    params = SamplingParams(max_tokens=1000, ignore_eos=True, **case.sampling)
    # Of several lengths, so that each step gives some of them a new block.
    prompts = [choose(range(1000, 30000), k=1 + at % 16) for at in range(SEQUENCES)]
    ids = [engine.add_request(str(next(_ids)), {"prompt_token_ids": p}, params) for p in prompts]
    for _ in range(3):  # the prompts
        step(core, kernels)
    steps = []
    for _ in range(STEPS):
        if case.is_shrinking:
            engine.abort_request([ids.pop()], internal=True)
        times, tokens = step(core, kernels)
        if tokens != len(ids):
            raise RuntimeError(f"A step had {tokens} tokens for {len(ids)} sequences.")
        steps.append(times)
    engine.abort_request(ids, internal=True)
    return steps


def host_costs(model: str, clock: Callable[[], float]) -> dict[str, Step]:
    """The median of each part, for each case."""
    backend = current_backend()  # the worker will open the same one
    assert isinstance(backend, CpuBackend)
    backend.library = kernels = TimedKernels(backend.library, clock)
    llm = LLM(model, max_num_seqs=SEQUENCES)
    return {
        name: Step(*map(statistics.median, zip(*decode(llm, kernels, case), strict=True)))
        for name, case in CASES.items()
    }
