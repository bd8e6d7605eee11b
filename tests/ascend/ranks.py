"""Runs scenarios on several simulated ranks: `python -m tests.ascend.ranks FOLDER [NAME...]`.

It imports once and forks. Each rank writes a line of JSON for each scenario that it has run.
"""

import json
import multiprocessing
import os
import sys
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from vllm_cann import simulator as simulation
from vllm_cann.hardware import CHIPS

SIZE, LIMIT_SECONDS = 3, 180
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


@dataclass
class Rank:
    index: int
    simulator: simulation.Simulator
    host: dist.ProcessGroup  # gloo

    @property
    def chip(self):
        return self.simulator.chip

    def meet(self):
        dist.barrier(self.host)


def _run_rank(index, simulator, folder, scenarios):
    torch.set_num_threads(1)
    torch.npu.set_device(index)
    limit = timedelta(seconds=30)
    store = dist.FileStore(str(folder / "store"), SIZE)
    dist.init_process_group("hccl", store=store, rank=index, world_size=SIZE)
    rank = Rank(index, simulator, dist.new_group(backend="gloo", timeout=limit))
    for name, function in scenarios.items():
        rank.meet()
        start, failure = time.monotonic(), None
        try:
            function(rank)
            torch.npu.synchronize()
        except BaseException:
            failure = traceback.format_exc()
        with (folder / f"{index}.jsonl").open("a") as file:
            print(json.dumps([name, failure, time.monotonic() - start]), file=file)


def main(folder, *names):
    os.environ.update(HCCL_EXEC_TIMEOUT="15", HCCL_CONNECT_TIMEOUT="15", GLOO_SOCKET_IFNAME="lo")
    simulator = simulation.install(CHIPS[os.environ["VLLM_CANN_DEVICE"].removeprefix("sim-")])
    from tests.ascend.test_collectives import SCENARIOS

    chosen = {name: SCENARIOS[name] for name in names or SCENARIOS}
    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=_run_rank, args=(index, simulator, Path(folder), chosen))
        for index in range(SIZE)
    ]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + LIMIT_SECONDS
    for process in ranks:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
