"""The host prepares a step while the device still has the last one before it."""

from contextlib import ExitStack

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.engines import engine, generate, greedy, runner_of, scheduler_of, worker_of
from tests.families.cases import runs
from tests.families.drafters import save_drafted
from tests.families.hybrid_drafters import save_counting
from tests.families.vision_models import byte_tokenizer

SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 64, "async_scheduling": True}
SMALL["compilation_config"] = {"cudagraph_mode": "FULL_DECODE_ONLY"}
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}


class UntilStaged(TorchDispatchMode):
    """Ends the count once the model's next token ids are being gathered from the staged inputs."""

    def __init__(self, counting, token_ids):
        super().__init__()
        self.counting, self.address, self.was_staged = counting, token_ids.data_ptr(), False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.index_select.out and kwargs["out"].data_ptr() == self.address:
            self.counting.close()
            self.was_staged = True
        return op(*args, **kwargs or {})


def two_steps(llm, simulator, **options):
    """The syncs from one step's launch until the next is staged, and until that is launched."""
    core, scheduler, worker = llm.llm_engine, scheduler_of(llm), worker_of(llm)
    params = SamplingParams(max_tokens=40, **options)
    names = [core.add_request(str(n), {"prompt_token_ids": [10, 11] * 4}, params) for n in (0, 1)]
    while min(scheduler.requests[name].num_output_tokens for name in names) < 3:
        core.step()
    queue = core.engine_core.engine_core.batch_queue
    assert len(queue) == 1  # a step is launched, and the host has not waited for it
    with simulator.counting() as whole, ExitStack() as counting:
        early = counting.enter_context(simulator.counting())
        with UntilStaged(counting, runner_of(llm).state.graph_manager.buffers.token_ids) as watch:
            worker.execute_model(step := scheduler.schedule())
        is_waiting = step.pending_structured_output_tokens  # the mask needs the last token
        output = None if is_waiting else worker.sample_tokens(None)
    assert watch.was_staged and whole.replays and len(step.num_scheduled_tokens) == 2

    future, last, _ = queue.pop()
    with simulator.counting() as late:
        scheduler.update_from_output(last, future.result())
    assert late.syncs == 1
    output = output or worker.sample_tokens(scheduler.get_grammar_bitmask(step))
    scheduler.update_from_output(step, output.get_output())
    core.abort_request(names, internal=True)
    generate(llm, [[5]], greedy(1))
    return early.syncs, whole.syncs


def test_a_plain_step_is_launched_without_a_sync(simulator, tmp_path):
    target, _ = save_drafted("ngram", tmp_path)
    byte_tokenizer().save_pretrained(target)
    grammar = {"structured_outputs": StructuredOutputsParams(regex="[0-9]{40}")}
    with engine(target, skip_tokenizer_init=False, **SMALL) as llm:
        for options in {"temperature": 0}, PENALTIES, grammar:
            assert two_steps(llm, simulator, **options) == (0, 0)


@pytest.mark.parametrize(
    ("method", "waits"),
    [
        pytest.param("ngram", 1, marks=runs("a2 310p", "a2")),
        pytest.param("eagle", 2, marks=runs("a2")),
    ],
)
def test_a_step_with_drafts_is_staged_before_the_previous_one_is_verified(
    simulator, tmp_path, method, waits
):
    """Attention takes its lengths from the host, so each later wait is for that verification."""
    target, config = save_drafted(method, tmp_path)
    with engine(target, speculative_config=config, **SMALL) as llm:
        for options in {"temperature": 0}, PENALTIES:
            assert two_steps(llm, simulator, ignore_eos=True, **options) == (0, waits)


@runs("a2 310p", rare="310p")
def test_a_hybrid_s_states_are_chosen_before_the_previous_step_is_verified(simulator, tmp_path):
    config = {"method": "ngram", "num_speculative_tokens": 2}
    with engine(save_counting("qwen3.5", tmp_path), speculative_config=config, **SMALL) as llm:
        assert two_steps(llm, simulator, ignore_eos=True, temperature=0) == (0, 1)
