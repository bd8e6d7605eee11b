"""Each of the simulator's own checks, fired by a deliberately wrong call on the real torch_npu."""

import gc
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch_npu
from torch.nn.functional import linear
from torch_npu import npu

from vllm_cann.hardware import CHIPS
from vllm_cann.simulator import SimulatorError, install


def ones(*shape, dtype=torch.float16, device="npu"):
    return torch.ones(shape, dtype=dtype, device=device)


def nz(*shape):
    return torch_npu.npu_format_cast(ones(*shape), 29)


@contextmanager
def refused(words):
    """The device runs late, so a fault may surface only when the host waits."""
    with pytest.raises(RuntimeError, match=words):
        yield
        npu.synchronize()
    assert ones(2).sum().item() == 2  # and it works again afterwards


def captured(function):
    graph = npu.NPUGraph()
    with npu.graph(graph):
        result = function()
    return graph, result


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ones(3).tan(), "does not know the operator aten.tan"),
        (lambda: torch_npu.fast_gelu(ones(3)), "does not know the operator npu.fast_gelu"),
        (lambda: torch.linalg.eig(ones(2, 2).float()), "silently run .*linalg_eig.* on the CPU"),
        (lambda: linear(ones(2, 16), ones(4, 16).float()), "of one type"),
        (lambda: ones(2, 2).int() @ ones(2, 2).int(), "must be floats"),
        (lambda: torch.mm(ones(2, 2), ones(2, 2), out_dtype=torch.float16), "not modelled"),
        (lambda: torch.empty(2, dtype=torch.float8_e5m2, device="npu").clone(), "no chip here"),
        (lambda: ones(3) + ones(3, device="cpu"), "must be on the device"),
        (lambda: ones(3) + ones(3, device="npu:1"), "on one device"),
        (lambda: torch_npu.npu_swiglu(nz(16, 64)), "must be ND, not NZ"),
        (lambda: torch.embedding(nz(32, 32), ones(1, dtype=torch.int64)), "must be ND, not NZ"),
        (lambda: linear(ones(2, 32), nz(64, 32)[16:32]), "slice of an NZ tensor"),
        (lambda: torch_npu.npu_format_cast(ones(16, 16).float(), 29), "float32 is never cast"),
        (lambda: ones(3, 2).index_select(0, ones(1).long() * 3), "index_select.* faulted"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_call_is_refused(call, words):
    with refused(words):
        call()


def test_a_fault_is_not_lost_on_torch_npu_s_own_polling():
    x = ones(4)
    with refused("index_select.* faulted"):
        x.index_select(0, ones(1).long() * 9)
        for _ in range(4):  # its allocator of pinned memory polls events, and ignores errors
            x.copy_(torch.ones(4).half().pin_memory(), non_blocking=True)


def test_another_thread_s_read_is_not_taken_for_a_fall_back_to_the_cpu():
    from vllm_cann.backends.ascend import acl

    cache, copy = ones(4), ones(4, device="cpu") * 0
    npu.synchronize()

    def allocate():
        for _ in range(6000):
            cache.new_empty(4)

    with ThreadPoolExecutor(1) as thread:
        allocating, spans = thread.submit(allocate), (copy.data_ptr(), cache.data_ptr(), 8)
        while not allocating.done():
            acl.copy(*spans, acl.TO_HOST)
        allocating.result()
    assert copy.tolist() == [1] * 4


def test_a_tensor_that_belongs_on_the_host_is_refused_on_the_device():
    q, lengths = ones(1, 1, 16), ones(1, dtype=torch.int32)
    with refused("seq_len must be on the host"):
        torch_npu._npu_flash_attention_v3(q, q, q, q, lengths, 1.0, 1, 1, out=q)


def test_only_the_310p_lacks_bfloat16(chip):
    if chip.name != "310p":
        assert (ones(2, dtype=torch.bfloat16) * 3).tolist() == [3, 3]
        return
    with refused("bfloat16, which this chip lacks"):
        ones(2, dtype=torch.bfloat16)


def test_torch_npu_sees_the_chip(chip):
    assert npu.get_soc_version() in chip.soc_versions
    assert (npu.device_count(), npu.mem_get_info()[1]) == (chip.devices_per_node, chip.memory)
    with pytest.raises(SimulatorError, match="already simulates"):
        install(next(other for other in CHIPS.values() if other != chip))


def test_every_kernel_that_the_wheel_looks_up_is_defined():
    wheel = (Path(torch_npu.__file__).with_name("lib") / "libtorch_npu.so").read_bytes()
    wanted = {name.decode() for name in re.findall(rb"\0aclnn(\w+)GetWorkspaceSize(?=\0)", wheel)}
    listed = (Path(__file__).parents[2] / "csrc/simulator/kernels.inc").read_text()
    assert wanted - set(re.findall(r"K\((\w+)\)", listed)) == set() != wanted


class TestMemory:
    def test_fresh_and_reused_memory_is_poisoned(self):
        gc.collect()  # or an earlier test's tensor, freed midway, could be the better fit
        for count in 8, 3 * 2**20 + 5:
            address = torch.zeros(count, device="npu").data_ptr()
            fresh = torch.empty(count, device="npu")
            assert fresh.data_ptr() == address and fresh.cpu().isnan().all()
        assert torch.empty_like(ones(8) + ones(8)).cpu().isnan().all()
        assert (torch.empty(4, dtype=torch.int32, device="npu").cpu() > 2**30).all()

    def test_the_chip_can_be_filled_on_a_smaller_host_but_not_overfilled(self, chip):
        def resident():
            return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

        npu.empty_cache()
        before = resident()
        most = torch.zeros(npu.mem_get_info()[0] - 2**30, dtype=torch.uint8, device="npu")
        assert most[-3:].tolist() == [0, 0, 0] and resident() - before < 2**28
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(chip.memory // 2, dtype=torch.uint8, device="npu")
        del most
        npu.empty_cache()


class TestStreams:
    @pytest.fixture
    def shared(self):
        x = ones(64)
        npu.synchronize()
        return x

    def test_only_the_blocks_that_a_kernel_touches_can_race(self, shared):
        cache, first, side = shared.view(8, 8), torch.tensor([0, 2]).npu(), npu.Stream()
        rows = ones(2, 8)
        npu.synchronize()
        cache.index_copy_(0, first, rows)
        with npu.stream(side):
            cache[1].neg_()
        npu.synchronize()
        with refused("A race"):
            cache.index_copy_(0, first, rows)
            with npu.stream(side):
                cache[2].neg_()

    def test_work_beside_the_main_stream_races_until_it_is_finished(self, shared):
        from vllm_cann.device import current_backend

        with refused("A race"):
            finish = current_backend().on_side_stream(torch.Tensor.abs, shared)
            shared.neg_()
        assert finish().sum() == 64
        shared.neg_()

    @pytest.mark.parametrize(
        ("first", "second", "words"),
        [
            (torch.Tensor.neg_, torch.Tensor.abs, "abs reads memory that aten::neg_ writes"),
            (torch.Tensor.abs, torch.Tensor.neg_, "neg_ writes memory that aten::abs reads"),
            (torch.Tensor.neg_, torch.Tensor.cpu, "copy reads memory that aten::neg_ writes"),
        ],
    )
    def test_a_race_is_refused_and_an_event_mends_it(self, shared, first, second, words):
        side = npu.Stream()
        with refused(f"A race: .*{words}"):
            first(shared)
            with npu.stream(side):
                second(shared)
        first(shared)
        side.wait_stream(npu.current_stream())
        with npu.stream(side):
            second(shared)
        npu.synchronize()

    def test_streams_may_share_reads_and_write_apart(self, shared):
        shared[:32].neg_(), shared[48:].abs()
        with npu.stream(npu.Stream()):
            shared[32:48].neg_(), shared[48:].abs()
        npu.synchronize()
        assert shared.sum().item() == -32

    def test_a_host_that_does_not_wait_sees_no_result_and_spoils_its_source(self, shared):
        source, result = (
            torch.full((64,), 2.0).half().pin_memory(),
            torch.zeros(64).half().pin_memory(),
        )
        result.copy_(shared.copy_(source, non_blocking=True), non_blocking=True)
        source.fill_(3)
        assert result[0] == 0
        npu.synchronize()
        assert result[0] == 3

    def test_waiting_for_an_event_that_never_comes_is_an_error_not_a_hang(self):
        with refused("would hang"):
            npu.ExternalEvent().wait()


class TestGraphs:
    @pytest.mark.parametrize(
        "blocking",
        [
            lambda x: x.sum().item(),
            lambda x: x.cpu(),
            lambda x: x.copy_(torch.ones(4).half()),
            lambda x: npu.current_stream().synchronize(),
        ],
    )
    def test_a_host_sync_during_capture_is_refused(self, blocking):
        x = ones(4)
        with refused("being captured"):
            captured(lambda: blocking(x))

    def test_a_capture_cannot_wait_for_work_outside_it(self):
        outside = npu.Event()
        outside.record()
        with refused("from outside it"):
            captured(outside.wait)

    def test_a_replay_uses_the_addresses_and_host_values_of_its_capture(self):
        first, number, total = ones(4), torch.tensor(2.0), ones(4)
        inputs = [first]
        graph, _ = captured(lambda: total.add_(inputs[0] * number))
        assert total[0].item() == 1  # capturing ran nothing
        inputs[0] = ones(4) * 100
        number.fill_(50)
        first.fill_(3)
        graph.replay()
        assert total[0].item() == 1 + 3 * 2

    def test_a_replay_over_freed_memory_is_refused(self):
        # Too large for any block that torch_npu holds, so that its memory goes back to CANN.
        size = npu.memory_reserved() - npu.memory_allocated() + 2**25
        inputs = [torch.empty(size, dtype=torch.uint8, device="npu")]
        graph, _ = captured(lambda: inputs[0][:4].sum())
        inputs.clear()
        npu.empty_cache()
        with refused("freed after it was queued or captured"):
            graph.replay()

    def test_a_capture_may_fork_to_a_second_stream_if_it_joins(self):
        x, side = ones(4), npu.Stream()

        def forked(join):
            side.wait_stream(npu.current_stream())
            with npu.stream(side):
                doubled = x * 2
            if join:
                npu.current_stream().wait_stream(side)
            return doubled + 1

        graph, result = captured(lambda: forked(join=True))
        for value in 2, 5:
            x.fill_(value)
            graph.replay()
            assert result[0].item() == 2 * value + 1
        with refused("A race"):
            captured(lambda: forked(join=False))[0].replay()

    def test_an_update_must_be_ordered_and_must_match(self):
        x, side, graph, group = ones(4), npu.Stream(), npu.NPUGraph(), None
        with refused("belongs in a capture"):
            npu.graph_task_group_begin(npu.current_stream())
        with npu.graph(graph):
            npu.graph_task_group_begin(npu.current_stream())
            x.mul_(2)
            group = npu.graph_task_group_end(npu.current_stream())

        def update(call):
            with npu.stream(side):
                npu.graph_task_update_begin(side, group)
                call()
                npu.graph_task_update_end(side)

        update(lambda: x.mul_(7))
        npu.current_stream().wait_stream(side)
        graph.replay()
        assert x[0].item() == 7
        with refused("A race: a task update writes memory that a replay reads"):
            graph.replay()
            update(lambda: x.mul_(3))
        with refused("must make the same calls"):
            update(x.neg_)

    def test_too_many_graphs_run_out_of_streams(self, chip):
        gc.unfreeze()  # so that the graphs of earlier tests are collected
        gc.collect()
        x, graphs, pool = ones(4), [], npu.graph_pool_handle()
        with pytest.raises(RuntimeError, match="Too many streams"), npu.stream(npu.Stream()):
            while len(graphs) < chip.streams:
                graph = npu.NPUGraph()
                graph.capture_begin(pool)
                x.neg_()
                graph.capture_end()
                graphs.append(graph)
        assert len(graphs) > chip.streams - 184
        graphs.clear()
        gc.collect()
        captured(x.neg_)

    def test_the_list_of_visible_devices_ends_at_a_space(self, simulator, monkeypatch):
        for text, count in ("0,1 ", 2), ("0, 1", 1), (" 0,1", 0):
            monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", text)
            assert simulator.runtime.device_count() == count


class TestCounters:
    def work(self, x, graph):
        x.copy_(torch.ones(4).half().pin_memory(), non_blocking=True)
        graph.replay()
        return (x * 2 + 1).tolist()

    def test_they_count_what_the_host_asks_for(self, simulator):
        x = ones(4)
        with simulator.counting() as counts:
            graph, _ = captured(x.neg_)
        assert counts.operators["aten::neg_"] == 1
        with simulator.counting() as counts:
            assert self.work(x, graph) == [-1] * 4
        assert (counts.launches, counts.replays, counts.syncs) == (2, 1, 1)
        assert (counts.copies_to_device, counts.copies_to_host) == (1, 1)
        assert counts.operators == {"aten::mul": 1, "aten::add": 1}

    def test_a_hollow_device_counts_the_same_and_computes_nothing(self, simulator):
        x = ones(4)
        graph, _ = captured(x.neg_)
        with simulator.hollow(), simulator.counting() as counts:
            assert self.work(x, graph) == [0] * 4
        assert (counts.launches, counts.replays, counts.syncs) == (2, 1, 1)
        assert not counts.operators and self.work(x, graph) == [-1] * 4
