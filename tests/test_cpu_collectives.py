"""The CPU back end's collectives through shared memory, between real processes."""

import ctypes
import os
import signal
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from benchmarks.ranks import in_a_fork
from tests.engines import engine, generate, greedy, save_tiny
from vllm_cann.backends.cpu.collectives import MAILBOX_BYTES
from vllm_cann.device import current_backend
from vllm_cann.distributed.comm_group import CommGroup, connect_on_host
from vllm_cann.hardware.cores import bind_rank, cores_of_rank

CLONE_NEWNET = 0x40000000


def run_ranks(folder, count, scenario):
    """The exit code of each rank. `in_a_fork` has the time limit."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    children = []
    for rank in range(count):
        if child := os.fork():
            children.append(child)
            continue
        try:
            place = {"rank": rank, "world_size": count, "timeout": timedelta(seconds=120)}
            dist.init_process_group("gloo", f"file://{folder}/store", **place)
            scenario(rank)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]


def connected(timeout=120):
    group = dist.new_group()
    connect_on_host(group, timeout)
    return CommGroup(group)


def mapped_files():
    return Path("/proc/self/maps").read_text().count("vllm-cann-collectives")


def exact_results(rank):
    group, ops = connected(), current_backend()
    assert mapped_files() == 1
    generator = torch.Generator().manual_seed(0)
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        for rows, width in (0, 8), (1, 1), (4, 37), (7, MAILBOX_BYTES // 9):
            parts = torch.randn(3, rows, width, generator=generator).to(dtype)
            total = (parts[0].float() + parts[1].float() + parts[2].float()).to(dtype)
            assert torch.equal(group.all_reduce(parts[rank].clone()), total)
            assert torch.equal(group.reduce_scatter(parts[rank]), group.share_of(total))
            for dim in 0, -1:
                assert torch.equal(group.all_gather(parts[rank], dim), torch.cat(list(parts), dim))
    assert group.all_reduce(torch.tensor([2**40 + rank])).item() == 3 * 2**40 + 3

    x = torch.zeros(3, 5)
    graph = ops.capture(lambda: group.all_gather(group.reduce_scatter(group.all_reduce(x * 1))))
    assert len(graph.steps) == 1
    for step in range(300):
        if step % 100 == rank:
            time.sleep(0.02)  # so that the others go to sleep
        x.fill_(step + rank)
        assert graph.replay().unique().tolist() == [9 * step + 9]


def test_every_rank_gets_the_float32_sum_in_rank_order(tmp_path):
    assert in_a_fork(run_ranks, tmp_path, 3, exact_results) == [0, 0, 0]


def faults(rank):
    late, unequal, deserted = connected(timeout=0.1), connected(), connected()
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"Rank 1 .* raise --distributed-timeout-seconds"):
            late.all_reduce(torch.ones(4))
        with pytest.raises(RuntimeError, match="has failed in an earlier collective"):
            late.all_reduce(torch.ones(4))
    with pytest.raises(RuntimeError, match="one of another size"):
        unequal.all_reduce(torch.ones(4 + rank))
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r"Rank 1 .* has ended"):
        deserted.all_reduce(torch.ones(4))


def test_a_late_a_mismatched_and_a_dead_rank_are_errors(tmp_path):
    assert in_a_fork(run_ranks, tmp_path, 2, faults) == [0, -signal.SIGKILL]


def one_rank_apart(rank):
    group = dist.new_group()
    dist.barrier(group)  # its sockets stay in the first namespace
    if rank == 2 and ctypes.CDLL(None).unshare(CLONE_NEWNET):
        os._exit(77)
    connect_on_host(group, 120)
    assert not mapped_files()
    assert CommGroup(group).all_reduce(torch.ones(2)).tolist() == [3, 3]


def test_all_ranks_use_gloo_if_one_is_in_another_namespace(tmp_path):
    codes = in_a_fork(run_ranks, tmp_path, 3, one_rank_apart)
    if codes[2] == 77 and not os.environ.get("CI"):
        pytest.skip("This user may not make network namespaces.")
    assert codes == [0, 0, 0]


def graphs_of(worker):
    graphs = worker.model_runner.state.graph_manager.graphs.values()
    return {(len(graph.steps), graph.kernels["reduce_ranks"]) for graph in graphs}


def two_ranks(model):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    options = {"max_num_seqs": 2, "kv_cache_memory_bytes": 2**24}
    with engine(model, tensor_parallel_size=2, **options) as llm:
        generate(llm, [[5, 6, 7]], greedy(4))
        layers = llm.model_config.hf_config.num_hidden_layers
        assert llm.collective_rpc(graphs_of) == [{(1, 1 + 2 * layers)}] * 2
        queues = llm.llm_engine.model_executor.response_mqs
        assert [queue._spin_condition.busy_loop_s for queue in queues] == [0, 0]


def test_a_tp_step_is_one_native_call_and_the_engine_sleeps_through_it(tmp_path):
    in_a_fork(two_ranks, save_tiny("qwen3", tmp_path))


def list_nodes(root, nodes):
    for number, cores in enumerate(nodes):
        (folder := root / f"sys/devices/system/node/node{number}").mkdir(parents=True)
        (folder / "cpulist").write_text(cores + "\n")


@pytest.mark.parametrize(
    ("nodes", "allowed", "expected"),
    [
        (["0-1,4-5", "2-3,6-7"], range(8), [[0, 1, 4, 5], [2, 3, 6, 7]]),
        (["0-1", "2-3"], range(4), [[0, 1], [0, 1], [2, 3], [2, 3]]),
        (["0", "1", "2", "3", ""], range(4), [[0, 1], [2, 3]]),  # the last has only memory
        (["0-2", "3-5"], range(6), [[0, 1, 2], [0, 1, 2, 3, 4, 5], [3, 4, 5]]),
        (["0-1", "2-3"], [2, 3], [[2, 3], [2, 3]]),
        ([], range(4), [[], []]),
    ],
)
def test_ranks_divide_the_numa_nodes(tmp_path, nodes, allowed, expected):
    list_nodes(tmp_path, nodes)
    ranks = len(expected)
    assert [cores_of_rank(rank, ranks, allowed, tmp_path) for rank in range(ranks)] == expected


def bind_to_second_node(root):
    first, second, *_ = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {first, second})
    list_nodes(root, [str(first), str(second)])
    with ThreadPoolExecutor(1) as pool:
        thread = pool.submit(threading.get_native_id).result(30)
        assert bind_rank(1, 2, threads=2, root=root) == []  # the node has too few cores
        assert os.sched_getaffinity(thread) == {first, second}
        assert bind_rank(1, 2, threads=1, root=root) == [second]
        assert os.sched_getaffinity(thread) == os.sched_getaffinity(0) == {second}


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_rank_binds_the_threads_that_already_run(tmp_path):
    in_a_fork(bind_to_second_node, tmp_path)
