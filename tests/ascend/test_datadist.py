"""The LLMDataDist transport between processes, its launch checks, and its simulated library."""

import json
import multiprocessing
import os
import signal
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import llm_datadist as library
import pytest
import torch
from vllm.config import KVTransferConfig
from vllm.platforms import current_platform

from tests.engines import configure
from tests.families.cases import CHIP, runs
from vllm_cann import LaunchError
from vllm_cann.backends.ascend import AscendBackend
from vllm_cann.backends.ascend.pages import AscendPages
from vllm_cann.config.datadist import TABLE_VARIABLE
from vllm_cann.config.kv_transfer import ALIGNMENT
from vllm_cann.hardware.devices import VISIBLE_DEVICES
from vllm_cann.hardware.mla import MLAShape
from vllm_cann.hardware.rank_table import Entry, RankTable, pair_table
from vllm_cann.ops.conformance import CASES
from vllm_cann.ops.mla import mla_parts
from vllm_cann.ops.pages import PageAccess
from vllm_cann.transfer.block_mapping import Copy
from vllm_cann.transfer.consumer_worker import ConsumerWorker
from vllm_cann.transfer.metrics import TransferStatsRecorder
from vllm_cann.transfer.producer_worker import ProducerWorker
from vllm_cann.transfer.protocol import Ack, AgentMetadata, Layer, LinkRequest, Pages, Slice
from vllm_cann.transfer.transports import LocalKVRegions, RemoteKVRegions
from vllm_cann.transfer.transports.datadist import DataDist
from vllm_cann.transfer.wire import Channel, Listener, TransferError

pytestmark = runs(on="a2 a3", quick="a2 a3")

HOST, ROWS = "127.0.0.1", 4
ENTRIES = [
    Entry(HOST, at, f"198.18.0.{at + 1}", at + 1, *((0, at) if CHIP.name == "a3" else ()))
    for at in range(4)
]
TABLE = RankTable(ENTRIES[:2], ENTRIES[2:])


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    (path := tmp_path / "table.json").write_text(TABLE.as_text())
    monkeypatch.setenv(TABLE_VARIABLE, str(path))
    return path


def aligned(*shape):
    pages = AscendPages(torch.npu.current_stream(), CHIP)
    pages.alignment = ALIGNMENT
    return pages.zeros(*shape, dtype=torch.int8)


def regions_with(is_producer, heads, widths=(16, 16), blocks=6, names="ab"):
    """A prefiller's bytes are random. Its forked process may not use torch_npu."""
    tensors = {name: [aligned(blocks, ROWS, heads, width) for width in widths] for name in names}
    layers = {}
    for name, parts in tensors.items():
        for tensor in parts * is_producer:
            tensor.copy_(torch.randint(1, 100, tensor.shape))
        pages = tuple(Pages(x.data_ptr(), blocks, ROWS, x.shape[-1]) for x in parts)
        layers[name] = Layer(0, 0, heads, "int8", False, pages)
    torch.npu.synchronize()
    options = SimpleNamespace(is_producer=is_producer, host=HOST, link_seconds=1, lease_seconds=9)
    ops = SimpleNamespace(device=torch.device("npu", 0), pages=PageAccess())
    return LocalKVRegions(options, ops, 0, layers, tensors)


def _prefill(regions, pipe):
    os.environ[VISIBLE_DEVICES] = "0"
    transport = DataDist(regions)
    listener = Listener(HOST, 0, 9, ProducerWorker(transport).serve)
    pipe.send(AgentMetadata(listener.address, {}, transport.endpoint, regions.layers))
    time.sleep(60)


@pytest.fixture
def prefiller():
    """Start them all before a decoder: a fork would inherit its library."""
    fork, processes = multiprocessing.get_context("fork"), []

    def start(*arguments, **options):
        regions, (ours, theirs) = regions_with(True, *arguments, **options), fork.Pipe()
        processes.append(process := fork.Process(target=_prefill, args=(regions, theirs)))
        process.start()
        assert ours.poll(20)
        return SimpleNamespace(agent=ours.recv(), tensors=regions.tensors, process=process)

    yield start
    for process in processes:
        process.kill()
        process.join()


@pytest.fixture
def decoder(monkeypatch):
    opened = []

    def restart(*arguments, **options):
        regions = regions_with(False, *arguments, **options)
        for transport in opened:
            transport.close()
        monkeypatch.setenv(VISIBLE_DEVICES, "2")
        opened.append(DataDist(regions))
        return opened[-1]

    yield restart
    for transport in opened:
        transport.close()


def read(ours, theirs, sources, targets, heads=None, first_head=0):
    heads = heads or theirs.agent.layers["a"].heads
    copies = [Copy(Slice(name, 0, heads, sources), first_head, targets) for name in "ab"]
    with Channel.connect(theirs.agent.address, 1) as channel:
        ours.read(RemoteKVRegions(theirs.agent, channel, ""), copies)


def assert_pulls(ours, theirs, sources, targets, first_head=0):
    """And that no other byte changes."""
    expected = {name: [x.cpu() for x in parts] for name, parts in ours.regions.tensors.items()}
    read(ours, theirs, sources, targets, first_head=first_head)
    for name, parts in expected.items():
        for at, part in enumerate(parts):
            wanted = theirs.tensors[name][at].cpu()[sources].flatten(1)
            start = first_head * ROWS * part.shape[-1]
            part.flatten(1)[targets, start : start + wanted.shape[1]] = wanted
            assert torch.equal(ours.regions.tensors[name][at].cpu(), part)


@pytest.mark.parametrize(
    ("widths", "names", "calls"), [((16, 16), "ab", 1), ((8, 32), "xab", 2), ((16, 16), "ba", 2)]
)
def test_neighbouring_tensors_share_a_pull(prefiller, decoder, simulator, widths, names, calls):
    theirs, ours = prefiller(1, widths, blocks=9, names=names), decoder(1, widths)
    with simulator.counting() as counts:
        assert_pulls(ours, theirs, [8, 2, 3], [1, 4, 5])
    assert counts.collectives["pull_blocks"] == calls


def test_a_long_scattered_request_is_divided(prefiller, decoder):
    theirs, ours = prefiller(1, blocks=4000), decoder(1, blocks=4000)
    assert_pulls(ours, theirs, [*range(4000)], [*range(4000)][::-1])


def test_blocks_fit_into_larger_ones_but_are_not_cut(prefiller, decoder):
    theirs = prefiller(2)
    assert_pulls(decoder(4), theirs, [1, 2], [5, 3], first_head=2)
    with pytest.raises(TransferError, match="prefiller's --tensor-parallel-size a multiple"):
        read(decoder(1), theirs, [1], [1], heads=1)


def test_a_pair_links_once_and_again_after_each_restart(prefiller, decoder, caplog, log):
    first, second, ours = prefiller(1), prefiller(1), decoder(1)
    caplog.set_level("INFO", "vllm.cann")
    for block in 1, 2:
        assert_pulls(ours, first, [block], [block])
    assert log().count("has linked") == 1
    assert_pulls(ours := decoder(1), first, [3], [3])
    first.process.kill()
    assert_pulls(ours, second, [4], [4])
    assert log().count("has linked") == 3


def test_a_stalled_prefiller_fails_one_read_and_a_dead_one_all(prefiller, decoder):
    theirs, ours = prefiller(1), decoder(1)
    assert_pulls(ours, theirs, [1], [1])
    with Channel.connect(theirs.agent.address, 1) as channel:
        os.kill(theirs.process.pid, signal.SIGSTOP)
        os.waitpid(theirs.process.pid, os.WUNTRACED)
        with pytest.raises(TransferError, match=r"could not read from device 0 .*timed out"):
            ours.read(
                RemoteKVRegions(theirs.agent, channel, ""), [Copy(Slice("a", 0, 1, [2]), 0, [2])]
            )
    os.kill(theirs.process.pid, signal.SIGCONT)
    assert_pulls(ours, theirs, [3], [3])
    assert not ours.fault
    with Channel.connect(theirs.agent.address, 1) as channel:
        theirs.process.kill()
        theirs.process.join()
        for words in "could not read", "closed|broke":
            with pytest.raises(TransferError, match=words):
                ours.read(
                    RemoteKVRegions(theirs.agent, channel, ""),
                    [Copy(Slice("a", 0, 1, [1]), 0, [1])],
                )


def test_a_failed_pull_whose_link_cannot_be_ended_stops_the_worker(prefiller, decoder):
    theirs, ours = prefiller(1), decoder(1)
    pulls = ConsumerWorker(ours, theirs.agent, ROWS, TransferStatsRecorder())
    assert_pulls(ours, theirs, [1], [1])
    pulls.results(())
    (link,) = ours._links.values()
    ours._engine.unlink(link.comm_id)  # so that the library refuses both the pull and the unlink
    with pytest.raises(TransferError, match="could not read"):
        read(ours, theirs, [2], [2])
    with pytest.raises(RuntimeError, match="could not end its link"):
        pulls.results(())


def test_a_stray_link_request_costs_at_most_one_read(prefiller, decoder):
    theirs, ours = prefiller(1), decoder(1)
    assert_pulls(ours, theirs, [1], [1])

    def request_link(endpoint):
        with Channel.connect(theirs.agent.address, 1) as channel:
            channel.ask(LinkRequest(endpoint), Ack)

    for endpoint in "", "7", "[{}, 1]", json.dumps([ENTRIES[2].as_json(), None]):
        with pytest.raises(TransferError, match="malformed"):
            request_link(endpoint)
    with pytest.raises(TransferError, match="share a device or a cluster_id"):
        request_link(theirs.agent.endpoint)
    assert_pulls(ours, theirs, [2], [2])
    request_link(ours.endpoint)
    with pytest.raises(TransferError, match="could not read"):
        for _ in range(10**4):  # until the prefiller has given up the old link
            read(ours, theirs, [2], [2])
    assert_pulls(ours, theirs, [3], [3])


def test_a_link_fails_if_its_ends_disagree(prefiller, decoder):
    theirs, ours = prefiller(1), decoder(1)
    other = json.dumps([ENTRIES[1].as_json(), "token"])  # so that the two ends' tables differ
    theirs.agent = AgentMetadata(theirs.agent.address, {}, other, theirs.agent.layers)
    with pytest.raises(TransferError, match=r"no link .* reaches 198.18.0.2"):
        read(ours, theirs, [1], [1])


@pytest.mark.parametrize(
    ("layers", "blocks", "words"),
    [(121, 1, "has 242. Raise --pipeline"), (1, 26 * 2**10, "has 52.0. Set --kv-cache-memory")],
)
def test_a_cache_beyond_the_librarys_limits_is_refused(layers, blocks, words):
    parts = [tuple(Pages(2 * at + n, blocks, 1, 2**20) for n in (0, 1)) for at in range(layers)]
    cache = {str(at): Layer(0, 0, 1, "", False, pair) for at, pair in enumerate(parts)}
    with pytest.raises(LaunchError, match=words):
        DataDist(replace(regions_with(True, 1), layers=cache))


def test_latent_attention_takes_aligned_caches():
    backend = AscendBackend(CHIP, 0, nz_mode=1)
    backend.pages.alignment = ALIGNMENT
    cache = backend.allocate_cache(
        mla_parts(MLAShape(4, 512, 128, 64, 128), torch.bfloat16), 3, 128
    )
    assert not cache.keys.data_ptr() % ALIGNMENT and not cache.values.data_ptr() % ALIGNMENT
    CASES["latent-128-heads"](backend, torch.bfloat16)


# The simulated library


def test_the_stand_in_refuses_what_cann_does(prefiller, decoder):
    theirs, ours = prefiller(1, (16, 32)), decoder(1, (16, 32))
    engine, cache, spare = ours._engine, ours._caches[0], aligned(ALIGNMENT)
    pair, ranks = pair_table(ENTRIES[1], ENTRIES[2]), {2: 0, 3: 1}

    def refuses(words, call, *arguments, **options):
        with pytest.raises(library.LLMException, match=words):
            call(*arguments, **options)

    def register(*addresses, size=64, key=7):
        about = library.CacheDesc(len(addresses), [1, size], library.DataType.DT_INT8)
        engine.cache_manager.register_blocks_cache(
            about, [*addresses], library.BlocksCacheKey(3, key)
        )

    def pull(sources=(1,), targets=(1,), cluster=1, key=0, **options):
        key = library.BlocksCacheKey(cluster, key)
        engine.cache_manager.pull_blocks(key, cache, sources, targets, **options)

    refuses("only one", library.LLMDataDist(library.LLMRole.PROMPT, 9).init, {})
    refuses("multiple of 2 MiB", register, spare.data_ptr() + 512)
    refuses("not the device's memory", register, ALIGNMENT)
    refuses("only once", register, cache.tensor_addrs[0])
    refuses("has a cache already", register, spare.data_ptr(), key=0)
    refuses("240 addresses", register, *range(237))
    refuses("50 GB", register, spare.data_ptr(), size=50 * 2**30)
    refuses("no link to cluster 1", pull)
    refuses("127 characters", engine.link, "x" * 128, ranks, pair)
    refuses("in order", engine.link, "x", {3: 1, 2: 0}, pair)
    refuses("lacks this cluster_id", engine.link, "x", {1: 0, 2: 1}, pair)
    refuses("cannot read the rank table", engine.link, "x", ranks, TABLE.as_text())
    refuses("give this rank device 2", engine.link, "x", ranks, pair_table(*ENTRIES[1::2]))
    if CHIP.name == "a3":
        refuses("needs super_pod_list", engine.link, "x", ranks, pair.replace("super_pod", "x"))
    lonely = engine.link(f"lonely-{os.getpid()}", ranks, pair)
    assert engine.query_register_mem_status(lonely) is library.RegisterMemStatus.PREPARING
    refuses("must wait", pull, cluster=2)
    refuses("linked already", engine.link, "x", ranks, pair)
    refuses("before the first link", register, spare.data_ptr())
    engine.unlink(lonely)
    refuses("no link with this comm_id", engine.unlink, lonely)
    assert_pulls(ours, theirs, [1], [1])
    refuses("as many blocks", pull, [1, 2])
    refuses("out of range", pull, [6])
    refuses("out of range", pull, targets=[-1])
    refuses("no cache with this key", pull, key=2)
    refuses("of one size", pull, key=1)
    refuses("lies in the cache", pull, src_layer_range=range(2))
    refuses("as many tensors", pull, src_layer_range=range(1), tensor_num_per_layer=1)
    refuses("112 KiB", pull, [1] * 3600, [1] * 3600)
    engine.finalize()
    refuses("not initialized", pull)


# Launching


def launch(model, role="kv_consumer", **options):
    transfer = KVTransferConfig(kv_connector="LLMDataDistCMgrConnector", kv_role=role)
    return configure(model, kv_transfer_config=transfer, **options)


@pytest.mark.parametrize(
    ("variables", "options", "words"),
    [
        ({TABLE_VARIABLE: ""}, {}, "Write one with `vllm-cann ranktable` and set DISAGGREGATED"),
        ({TABLE_VARIABLE: "absent.json"}, {}, "absent.json cannot be used: there is no such file"),
        ({"VLLM_HOST_IP": "192.0.2.9"}, {}, "no entry whose server_id is 192.0.2.9"),
        ({}, {}, f"decode_device_list .* 0 of the 1 .* {VISIBLE_DEVICES}=2,3"),
        ({VISIBLE_DEVICES: "3,4"}, {"tensor_parallel_size": 2}, "1 of the 2"),
        ({VISIBLE_DEVICES: "1,2"}, {"role": "kv_producer", "data_parallel_size": 2}, "1 of the 2"),
        ({}, {"role": "kv_both"}, "one role"),
    ],
)
def test_a_launch_without_its_entries_is_refused(tiny, monkeypatch, variables, options, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(LaunchError, match=words):
        launch(tiny("qwen3"), **options)


def test_a_table_for_the_other_chip_and_a_missing_module_are_refused(tiny, table, monkeypatch):
    pod = None if CHIP.name == "a3" else 0
    others = [replace(entry, super_pod_id=pod, super_device_id=pod) for entry in ENTRIES]
    table.write_text(RankTable(others[:2], others[2:]).as_text())
    monkeypatch.setitem(sys.modules, "llm_datadist", None)
    with pytest.raises(LaunchError, match=f"set_env.sh.*\n.*is not for the {CHIP}"):
        launch(tiny("qwen3"))


def test_vllm_knows_the_variables(monkeypatch):
    for name in "ASCEND_LLMDD_RPC_IP", "LLMDD_RPC_PORT", "ASCEND_EXTERNAL_DP_LB_ENABLED":
        monkeypatch.setenv(f"VLLM_{name}", "1")
    current_platform.validate_environ(hard_fail=True)
    monkeypatch.setenv("VLLM_LLMDD_RPC_PROT", "1")
    with pytest.raises(ValueError, match="RPC_PROT"):
        current_platform.validate_environ(hard_fail=True)
