"""`LLM` with an engine in other processes: a fault gives an error, and slowness is no fault."""

import ctypes
import os
import signal
import threading
import time

import psutil
import pytest
import torch
from vllm.distributed import get_tp_group

from benchmarks.ranks import in_a_fork
from tests.engines import engine, generate, greedy, tokens_of
from tests.families.cases import DTYPE, runs
from tests.families.nodes import wait_for

STALL_SECONDS = 3
LONGER = STALL_SECONDS + 4  # with the time in which a watchdog finds that threads are idle
PROMPTS = [[5, 6, 7]]


class Faults:
    """An extension of vLLM's worker."""

    def echo(self, word):
        return f"{word} {self.rank}"

    def fail_on(self, ranks):
        if self.rank in ranks:
            raise ValueError(f"planted on {self.rank}")

    def return_a_lock(self):
        return threading.Lock()

    def dawdle(self, seconds):
        """As one does that waits for a trainer. The second rank holds the GIL meanwhile."""
        (ctypes.PyDLL if self.rank else ctypes.CDLL)(None).sleep(seconds)

    def fail_before_a_collective(self):
        self.fail_on([1])
        torch.distributed.barrier(get_tp_group().cpu_group)

    def process_id(self):
        return os.getpid()

    def in_the_next_step(self, action):
        def act(*_):
            hook.remove()
            if action == "compute":
                end = time.monotonic() + LONGER
                while time.monotonic() < end:
                    pass
            elif action == "raise":
                self.fail_on([1])
            else:
                torch.distributed.barrier(get_tp_group().cpu_group)  # which rank 0 never enters

        if self.rank == 1:
            hook = self.get_model().register_forward_pre_hook(act)


def watched(model, ranks=2):
    os.environ["VLLM_CANN_STALL_TIMEOUT_SECONDS"] = str(STALL_SECONDS)
    options = {"dtype": DTYPE, "enforce_eager": True, "kv_cache_memory_bytes": 2**24}
    options["worker_extension_cls"] = f"{__name__}.Faults"
    return engine(model, tensor_parallel_size=ranks, max_num_batched_tokens=256, **options)


def logged(log, scenario, *arguments):
    with log.open("w") as file:
        os.dup2(file.fileno(), 2)
    scenario(*arguments)


def assert_nothing_is_left():
    def left():
        family = [p for p in psutil.process_iter(["name", "status"]) if is_ours(p.pid)]
        return [p for p in family if "VLLM::" in p.info["name"] and p.info["status"] != "zombie"]

    def is_ours(pid):
        try:
            return os.getsid(pid) == os.getpid()
        except ProcessLookupError:
            return False

    wait_for(lambda: not left(), 30, left)


def errors_and_slowness(model):
    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # for a callable
    with watched(model) as llm:
        expected = tokens_of(generate(llm, PROMPTS, greedy(4)))
        for problem, method, options in (
            ("planted on 0", "fail_on", {"args": ([0],)}),
            ("planted on 1", "fail_on", {"args": ([1],)}),
            ("planted on 0", "fail_on", {"args": ([0, 1],)}),
            ("division by zero", lambda worker: 1 / worker.rank, {}),
            ("no_such_method", "no_such_method", {}),
            ("cannot pickle", "return_a_lock", {}),
            ("timed out", "dawdle", {"args": (1,), "timeout": 0.1}),
        ):
            with pytest.raises(Exception, match=problem):
                llm.collective_rpc(method, **options)
            assert llm.collective_rpc("echo", args=(problem,)) == [f"{problem} 0", f"{problem} 1"]
            assert tokens_of(generate(llm, PROMPTS, greedy(4))) == expected

        llm.collective_rpc("dawdle", args=(LONGER,))
        llm.collective_rpc("in_the_next_step", args=("compute",))
        assert tokens_of(generate(llm, PROMPTS, greedy(4))) == expected

        with pytest.raises(Exception, match=r"EngineCore encountered|cancelled|failed"):
            llm.collective_rpc("fail_before_a_collective")
        assert_nothing_is_left()


@runs(on="cpu a2")
def test_replies_stay_in_step_and_only_an_endless_wait_ends_the_engine(tiny, tmp_path):
    in_a_fork(logged, log := tmp_path / "log", errors_and_slowness, tiny("qwen2"))
    assert "A call has failed on rank 1, and rank 0 has waited in it" in log.read_text()


def fault_in_a_step(model, action):
    with watched(model, 1 if action == "stop" else 2) as llm:
        if action == "stop":
            (process,) = llm.collective_rpc("process_id")
            threading.Timer(0.1, os.kill, (process, signal.SIGSTOP)).start()
        else:
            llm.collective_rpc("in_the_next_step", args=(action,))
        with pytest.raises(Exception, match="EngineCore encountered"):
            generate(llm, PROMPTS * 500, greedy(200))
        assert_nothing_is_left()


@runs(on="cpu a2", rare="a2")
@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("stop", "has been stopped for"),
        ("raise", "has failed in a step with ValueError('planted on 1')"),
        ("wait", "No rank is at work, and ranks 0, 1 have waited in a step"),
    ],
    ids=["stop", "raise", "wait"],
)
def test_a_fault_in_a_step_is_an_error(tiny, tmp_path, action, message):
    in_a_fork(logged, log := tmp_path / "log", fault_in_a_step, tiny("qwen2"), action)
    assert message in log.read_text()
