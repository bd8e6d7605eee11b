"""`vllm serve` on two nodes, and what is left when a rank fails. Nobody names an interface."""

import json
import os
import re
import secrets
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from itertools import count
from pathlib import Path

import psutil
import pytest

from tests.engines import ON_CPU, assert_matches_transformers, random_prompts, save_tiny
from tests.families.cases import DTYPE, runs
from tests.families.moe_models import save_moe
from tests.families.nodes import wait_for
from tests.families.servers import Server, add_tokenizer

END_SECONDS = 30
STALL_SECONDS = 4
_GRAPHS = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [3]}
_FLAGS = f"--dtype {DTYPE} --max-model-len 256 --max-num-seqs 3 --max-num-batched-tokens 100"
_FLAGS += f" --kv-cache-memory-bytes {2**25} --host 127.0.0.1"


@pytest.fixture(scope="module")
def model(commands, tmp_path_factory):
    return add_tokenizer(save_moe("Qwen3-MoE", tmp_path_factory.mktemp("model")))


@pytest.fixture
def serve(commands, model, tmp_path):
    numbers = count()

    def serve(node, flags, model=model, **variables):
        variables["VLLM_CANN_STALL_TIMEOUT_SECONDS"] = str(STALL_SECONDS)
        log = tmp_path / f"{next(numbers)}.log"
        words = ["serve", model, *f"{_FLAGS} {flags}".split(), "-cc", json.dumps(_GRAPHS)]
        commands.start(node, words, log, variables)
        return Server(node, log)

    return serve


def assert_answers(model, *places):
    """Each place is a server and a DP rank. They get prompts of unlike lengths, all at once."""
    prompts = random_prompts([120, 1, 23][: len(places)], seed=len(places))
    with ThreadPoolExecutor() as threads:
        answers = [
            threads.submit(server.complete, prompt, 4 + at, rank)
            for at, ((server, rank), prompt) in enumerate(zip(places, prompts, strict=True))
        ]
        assert_matches_transformers(model, DTYPE, [answer.result(120) for answer in answers])


def await_end(servers, seconds=END_SECONDS):
    def left():
        return [f"{s.node.address} still has {pid}" for s in servers for pid in s.node.processes()]

    def have_ended():
        return all(server.exit_code is not None for server in servers) and not left()

    wait_for(have_ended, seconds, lambda: "\n".join([*(s.log for s in servers), *left()]))


def assert_all_fail(servers, fault, rank=None):
    """The fault comes while the first server streams an answer."""
    start = time.monotonic()
    rest = servers[0].interrupt_a_stream(fault, rank)
    await_end(servers, STALL_SECONDS + END_SECONDS - (time.monotonic() - start))
    assert '"error"' in rest, servers[0].log
    assert [server.exit_code for server in servers] == [1] * len(servers), servers[0].log


def assert_all_end(servers, owner, name, rank, is_stopped=False):
    """Kill or stop a worker. The other nodes must name it."""
    worker = owner.process(name)
    assert_all_fail(servers, worker.suspend if is_stopped else worker.kill)
    named = rf"Rank {rank} \(process \d+ on {owner.node.address}\) has "
    for server in servers:
        if server.node != owner.node:
            assert re.search(named + ("been stopped" if is_stopped else "died"), server.log)


def process_titled(node, title):
    return next(p for p in node.processes().values() if title in " ".join(p.cmdline()))


def devices_of(server):
    found = re.findall(r"Rank (\d) has device (\d)", server.log)
    return [int(device) for _, device in sorted({*found})]


@runs(on="cpu")
def test_tp_and_pp_span_nodes_and_end_with_a_worker(nodes, serve, model):
    flags = "--tensor-parallel-size 2 --pipeline-parallel-size 2"
    flags += f" --nnodes 2 --master-addr {nodes[0].address}"
    head = serve(nodes[0], flags)
    other = serve(nodes[1], f"{flags} --node-rank 1 --headless", ASCEND_RT_VISIBLE_DEVICES="4,6")
    head.await_health()
    assert ON_CPU or (devices_of(head), devices_of(other)) == ([0, 1], [4, 6])
    assert_answers(model, *[(head, None)] * 3)
    assert_all_end([head, other], other, "Worker_PP1_TP1", rank=3, is_stopped=True)


@runs(on="cpu a2", rare="a2")
def test_dp_and_ep_span_nodes_and_end_with_a_worker(nodes, serve, model):
    flags = "--tensor-parallel-size 2 --data-parallel-size 2 --enable-expert-parallel"
    flags += f" --data-parallel-size-local 1 --data-parallel-address {nodes[0].address}"
    # vLLM would start an API server for each DP rank, and each would import it anew.
    head = serve(nodes[0], f"{flags} --api-server-count 1")
    other = serve(nodes[1], f"{flags} --data-parallel-start-rank 1 --headless")
    head.await_health()
    assert_answers(model, (head, 1), (head, 0), (head, None))
    assert_all_end([head, other], head, "Worker_DP0_TP1", rank=1)


@runs(on="cpu")
def test_each_dp_rank_has_a_server_and_an_idle_one_helps(nodes, serve, model):
    flags = "--data-parallel-size 2 --enable-expert-parallel"
    flags += f" --data-parallel-address {nodes[0].address} --data-parallel-rank"
    servers = [serve(node, f"{flags} {rank}") for rank, node in enumerate(nodes)]
    for server in servers:
        server.await_health()
    for server in servers:
        assert_answers(model, (server, None))
    assert_all_end(servers, servers[1], "Worker_DP1", rank=1)


@runs(on="cpu a2")
@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_lost_rank_fails_the_server(nodes, serve, fault):
    server = serve(nodes[0], "--tensor-parallel-size 2")
    server.await_health()
    worker = server.process("Worker_TP1" if fault == "kill" else "Worker_TP0")
    assert_all_fail([server], getattr(worker, fault))


@runs(on="cpu")
def test_a_stopped_engine_core_fails_the_server_and_its_open_calls(nodes, serve):
    server = serve(nodes[0], "", VLLM_SERVER_DEV_MODE="1")
    server.await_health()
    server.process("EngineCore").suspend()
    with closing(server._connect()) as connection:
        connection.request("POST", "/reset_prefix_cache")
        assert connection.getresponse().status == 500
    await_end([server])
    assert server.exit_code == 1 and "has been stopped for" in server.log


@runs(on="cpu")
@pytest.mark.parametrize(
    ("flags", "number", "to_all"),
    [
        ("--tensor-parallel-size 2", signal.SIGINT, True),
        pytest.param("", signal.SIGTERM, False),
        pytest.param("--data-parallel-size 2", signal.SIGTERM, False, marks=pytest.mark.rare),
    ],
)
def test_a_server_that_is_told_to_stop_exits_with_0(nodes, serve, flags, number, to_all):
    server = serve(nodes[0], flags)
    server.await_health()
    group = os.getpgid(server.process("EngineCore").pid)
    if to_all:  # as Ctrl-Z and `fg` do, which is no fault
        os.killpg(group, signal.SIGSTOP)
        time.sleep(STALL_SECONDS + 2)
        os.killpg(group, signal.SIGCONT)
        time.sleep(1)
        server.ask([5], 2)
    server.interrupt_a_stream(partial(os.killpg if to_all else os.kill, group, number))
    await_end([server])
    assert server.exit_code == 0, server.log


@runs(on="cpu")
def test_nothing_outlives_a_killed_server(nodes, serve):
    server = serve(nodes[0], "--data-parallel-size 2 --api-server-count 1")
    server.await_health()
    process_titled(nodes[0], "DPCoordinator")
    server.process("EngineCore_DP1").suspend()
    server.process("APIServer").kill()
    await_end([server])
    assert "has died, so its other processes are killed" in server.log


@runs(on="cpu", rare="cpu")
def test_a_suspended_node_fails_the_others(nodes, serve):
    flags = f"--tensor-parallel-size 2 --nnodes 2 --master-addr {nodes[0].address}"
    head = serve(nodes[0], flags)
    other = serve(nodes[1], f"{flags} --node-rank 1 --headless")
    head.await_health()
    group = os.getpgid(other.process("Worker_TP1").pid)
    assert_all_fail([head], partial(os.killpg, group, signal.SIGSTOP))
    assert f"on {nodes[1].address}) has not answered" in head.log
    os.killpg(group, signal.SIGCONT)
    await_end([other])
    assert other.exit_code == 1


@runs(on="cpu")
@pytest.mark.parametrize("rank", [1, pytest.param(0, marks=pytest.mark.rare)])
def test_dp_ranks_that_share_no_collective_end_together(nodes, serve, tmp_path, rank):
    dense = add_tokenizer(save_tiny("qwen2", tmp_path / "dense"))
    flags = "--data-parallel-size 2 --data-parallel-size-local 1"
    flags += f" --data-parallel-address {nodes[0].address}"
    head = serve(nodes[0], f"{flags} --api-server-count 1", dense)
    other = serve(nodes[1], f"{flags} --data-parallel-start-rank 1 --headless", dense)
    head.await_health()
    engine = [head, other][rank].process(f"EngineCore_DP{rank}")
    assert_all_fail([head, other], engine.suspend, rank)


@runs(on="cpu", rare="cpu")
@pytest.mark.parametrize(
    "flags", ["", "--data-parallel-size-local 2 --data-parallel-multi-port-external-lb"]
)
def test_several_api_servers_fail_with_a_stopped_engine_core(nodes, serve, flags):
    server = serve(nodes[0], f"--data-parallel-size 2 --tensor-parallel-size 2 {flags}")
    server.await_health()
    process_titled(nodes[0], "EngineCore_DP1").suspend()
    await_end([server], 2 * END_SECONDS)
    assert server.exit_code == 1


@runs(on="cpu")
def test_nodes_with_different_flags_are_refused(nodes, serve):
    flags = f"--tensor-parallel-size 2 --nnodes 2 --master-addr {nodes[0].address}"
    head = serve(nodes[0], flags)
    other = serve(nodes[1], f"{flags} --node-rank 1 --headless --max-num-batched-tokens 64")
    await_end([head, other], 90)
    for server in head, other:
        assert server.exit_code == 1 and "differ in --max-num-batched-tokens" in server.log
    assert "Traceback" not in other.log


@pytest.fixture
def start_ray():
    """Returns the variables with which a command on that node finds the cluster."""
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with tempfile.TemporaryDirectory() as folder:  # pytest's is too long for a socket's path

        def start(node, devices, flags, cpus=0, **variables):
            variables |= token | {"RAY_TMPDIR": folder}
            flags += f" --node-ip-address {node.address} --num-cpus {cpus}"
            flags += f" --object-store-memory {2**27}"
            words = Path(sys.executable).with_name("ray"), "start", *flags.split()
            words += "--resources", json.dumps({"NPU": devices})
            # The server's device must prevail.
            node.run(*words, variables=variables | {"VLLM_CANN_DEVICE": "cpu"})
            return variables

        yield start


@runs(on="cpu a2", rare="a2")
def test_ray_places_ranks_once_it_has_enough_devices(start_ray, nodes, serve, model):
    each = 2 if ON_CPU else 1  # every worker imports vLLM anew, and a chip's tests have less time
    flags = f"--tensor-parallel-size {each} --pipeline-parallel-size 2"
    flags += " --distributed-executor-backend ray"
    head = "--head --include-dashboard false"
    variables = start_ray(nodes[0], each, head, ASCEND_RT_VISIBLE_DEVICES="2,3")
    if ON_CPU:
        early = serve(nodes[0], flags, **variables)
        wait_for(lambda: early.exit_code is not None, 90, lambda: early.log)
        assert early.exit_code == 1 and "Traceback" not in early.log
        assert "needs 4 NPUs, and the Ray cluster has 2 free of 2" in early.log

    start_ray(nodes[1], each, f"--address {nodes[0].address}:6379")
    server = serve(nodes[0], flags, **variables)
    server.await_health()
    assert_answers(model, *[(server, None)] * 3)
    assert "Recorded 1 graphs" in server.log
    assert ON_CPU or devices_of(server) == [2, 0]
    worker = process_titled(nodes[1], "RayWorkerProc")
    assert '"error"' in server.interrupt_a_stream(worker.suspend)
    await_end_on_ray(server, nodes)


@runs(on="cpu", rare="cpu")
def test_an_engine_core_that_ray_has_placed_is_watched(start_ray, nodes, serve):
    variables = start_ray(nodes[0], 2, "--head --include-dashboard false", cpus=4)
    flags = "--data-parallel-size 2 --data-parallel-backend ray --api-server-count 1"
    server = serve(nodes[0], f"{flags} --data-parallel-address {nodes[0].address}", **variables)
    server.await_health()
    process_titled(nodes[0], "EngineCoreActor").suspend()
    await_end_on_ray(server, nodes)


def await_end_on_ray(server, nodes):
    """Ray's own processes stay."""
    ours = re.compile("RayWorkerProc|EngineCore|VLLM::|vllm_cann")

    def left():
        commands = []
        for process in (p for node in nodes for p in node.processes().values()):
            with suppress(psutil.NoSuchProcess):
                commands += filter(ours.search, [" ".join(process.cmdline()[:4])])
        return commands

    def has_ended():
        return server.exit_code is not None and not left()

    wait_for(has_ended, STALL_SECONDS + END_SECONDS, lambda: f"{server.log}\n{left()}")
    assert server.exit_code == 1
