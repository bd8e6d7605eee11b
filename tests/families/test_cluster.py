"""`vllm serve` on two nodes, and what is left of it when a rank dies. Nobody names an interface."""

import json
import re
import secrets
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

from tests.engines import ON_CPU, assert_matches_transformers, random_prompts
from tests.families.cases import DTYPE, runs
from tests.families.moe_models import save_moe
from tests.families.nodes import wait_for
from tests.families.servers import Server, add_tokenizer

END_SECONDS = 30
_GRAPHS = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [3]}
_FLAGS = f"--dtype {DTYPE} --max-model-len 256 --max-num-seqs 3 --max-num-batched-tokens 100"
_FLAGS += f" --kv-cache-memory-bytes {2**25} --host 127.0.0.1"


@pytest.fixture(scope="module")
def model(commands, tmp_path_factory):
    return add_tokenizer(save_moe("Qwen3-MoE", tmp_path_factory.mktemp("model")))


@pytest.fixture
def serve(commands, model, tmp_path):
    numbers = count()

    def serve(node, flags, **variables):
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


def assert_all_end(servers, owner, name, rank):
    """Kill a worker while the first server streams an answer."""
    node, worker, start = owner.node, owner.process(name), time.monotonic()
    rest = servers[0].interrupt_a_stream(worker.kill)
    await_end(servers, END_SECONDS - (time.monotonic() - start))
    assert '"error"' in rest
    for server in servers:
        if server.node != node:
            assert re.search(rf"Rank {rank} \(process \d+ on {node.address}\) has died", server.log)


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
    assert_all_end([head, other], other, "Worker_PP1_TP1", rank=3)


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


@runs(on="cpu")
def test_workers_do_not_outlive_a_killed_server(nodes, serve):
    server = serve(nodes[0], "--tensor-parallel-size 2")
    server.await_health()
    server.process("APIServer").kill()
    await_end([server])
    assert "or its engine core has died" in server.log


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

        def start(node, devices, flags, **variables):
            variables |= token | {"RAY_TMPDIR": folder}
            flags += f" --node-ip-address {node.address} --num-cpus 0 --object-store-memory {2**27}"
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
