"""One plugin's engine, in a process of its own. Each line of input asks for one measurement."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any
from unittest.mock import patch

from benchmarks.host_time import BATCHES, decoding, measure
from vllm_cann.hardware import CHIPS
from vllm_cann.simulator import Simulator, install

REPLY = "measured: "  # both plugins print other lines too


def start(plugin: str, simulator: Simulator, model: str, **options: Any) -> Any:
    """An engine with whole decode graphs for the benchmark's batch sizes, and no torch.compile."""
    if plugin == "peer":
        from benchmarks.versus_ascend import peer

        peer.prepare(simulator)
        options = peer.OPTIONS | options
    from vllm import LLM

    graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    graphs["decode_cudagraph_capture_request_sizes"] = options.pop("batches")
    return LLM(model, skip_tokenizer_init=True, compilation_config=graphs, **options)


@contextmanager
def counting_captures(simulator: Simulator) -> Iterator[None]:
    """Give each ACL graph that is captured in the block the attribute `num_kernels`."""
    from torch_npu.npu import NPUGraph

    begin = NPUGraph.capture_begin
    end = NPUGraph.capture_end
    counting = ExitStack()

    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        graph.counts = counting.enter_context(simulator.counting())
        begin(graph, *args, **kwargs)

    def capture_end(graph: Any) -> None:
        end(graph)
        counting.close()
        graph.num_kernels = graph.counts.kernels.total()

    with patch.multiple(NPUGraph, capture_begin=capture_begin, capture_end=capture_end):
        yield


def kernels_in_graphs(llm: Any, requests: int, sampling: dict[str, Any]) -> int:
    """The kernels of the graphs that one decode step replays."""
    from torch_npu.npu import NPUGraph

    spy = patch.object(NPUGraph, "replay", autospec=True, side_effect=NPUGraph.replay)
    with decoding(llm, requests, **sampling), spy as replay:
        llm.llm_engine.step()
    return sum(call.args[0].num_kernels for call in replay.call_args_list)


def capture_samplers(llm: Any, samplings: list[dict[str, Any]]) -> None:
    """Capture at the first step, since in a dry run no request gets a second one."""
    with patch("vllm_cann.model_runner.sample.sampler.STEADY_STEPS", 0):
        for requests, sampling in product(BATCHES, samplings):
            with decoding(llm, requests, **sampling):
                pass


def main(plugin: str, model: str, samplings: str) -> None:
    simulator = install(CHIPS["a2"])
    simulator.go_dry()  # captures are checked and counted, but nothing is computed
    options = {"load_format": "dummy", "max_model_len": 4096, "max_num_batched_tokens": 4096}
    options |= {"max_num_seqs": max(BATCHES), "num_gpu_blocks_override": 600}
    options["kv_cache_memory_bytes"] = 2**34
    with counting_captures(simulator):
        llm = start(plugin, simulator, model, batches=list(BATCHES), **options)
        if plugin == "ours":
            capture_samplers(llm, json.loads(samplings))
    with simulator.hollow():
        for line in sys.stdin:
            requests, sampling = json.loads(line)
            step = measure(simulator, llm, requests, **sampling)
            counts = step.counts
            figures = {
                "seconds": step.seconds,
                "launches": counts.launches,
                "copies": counts.copies_to_device + counts.copies_to_host,
                "syncs": counts.syncs,
                "updates": counts.updated_launches,
                "kernels": kernels_in_graphs(llm, requests, sampling),
            }
            print(f"\n{REPLY}{json.dumps(figures)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
