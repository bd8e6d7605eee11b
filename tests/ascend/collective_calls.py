"""What each of three ranks does and expects, with torch.distributed over the simulated HCCL."""

import gc
import os
import time
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.distributed as dist

from tests.ascend.ranks import SIZE, scenario

RANKS = range(SIZE)


def values(index, dtype=torch.float32, length=6):
    return (torch.arange(length) % 7 + 10 * index).to(dtype)


def types(chip):
    floats = [getattr(torch, name) for name in chip.dtypes]
    return *floats, torch.float32, torch.int8, torch.uint8, torch.int32, torch.int64


def same(found, expected):
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0)


def connected(ranks=RANKS, **options):
    group = dist.new_group(list(ranks), backend="hccl", **options)
    if dist.get_rank() in ranks:
        dist.all_reduce(values(0).npu(), group=group)
        torch.npu.synchronize()
    return group


@contextmanager
def fails(pattern):
    with pytest.raises(RuntimeError, match=pattern):
        yield
        torch.npu.synchronize()


@contextmanager
def variable(name, value):
    before, os.environ[name] = os.environ[name], value
    try:
        yield
    finally:
        os.environ[name] = before


@scenario
def reductions(rank):
    for dtype in types(rank.chip):
        x, part = values(rank.index, dtype).npu(), torch.empty(2, dtype=dtype, device="npu")
        if dtype == torch.int64 and rank.chip.name == "310p":
            with fails("does not reduce int64"):
                dist.all_reduce(x)
            continue
        total = sum(values(index, dtype) for index in RANKS)
        if dtype != torch.uint8:  # torch_npu refuses that, and widens it for all_reduce
            dist.reduce_scatter_tensor(part, x)
            same(part, total.chunk(SIZE)[rank.index])
        dist.all_reduce(x)
        same(x, total)
    x = values(rank.index, length=2**19).npu()
    dist.all_reduce(x, dist.ReduceOp.MAX)
    same(x, values(SIZE - 1, length=2**19))
    dist.barrier()


@scenario
def gathers(rank):
    for dtype in types(rank.chip):
        x, whole = values(rank.index, dtype).npu(), torch.empty(18, dtype=dtype, device="npu")
        parts = [torch.empty_like(x) for _ in RANKS]
        dist.all_gather_into_tensor(whole, x)
        dist.all_gather(parts, x)
        for found in whole, torch.cat([part.cpu() for part in parts]):
            same(found, torch.cat([values(index, dtype) for index in RANKS]))


@scenario
def broadcasts(rank):
    for dtype in types(rank.chip):
        x = values(rank.index, dtype).npu()
        with nullcontext() if rank.chip.name != "310p" else fails("has no broadcast"):
            dist.broadcast(x, 1)
            same(x, values(1, dtype))


@scenario
def all_to_all(rank):
    for dtype in types(rank.chip):
        out = torch.empty(6, dtype=dtype, device="npu")
        dist.all_to_all_single(out, values(rank.index, dtype).npu())
        same(out, torch.cat([values(index, dtype).chunk(SIZE)[rank.index] for index in RANKS]))
    # In the second, rank 2 sends nothing and rank 0 gets nothing.
    for splits in [[1, 2, 3], [4, 0, 1], [2, 2, 5]], [[0, 2, 1], [0, 0, 3], [0, 0, 0]]:
        rows = [values(i, length=4 * sum(splits[i])).view(-1, 4) for i in RANKS]
        wanted = [row[rank.index] for row in splits]
        out = torch.empty(sum(wanted), 4, device="npu")
        dist.all_to_all_single(out, rows[rank.index].npu(), wanted, splits[rank.index])
        same(out, torch.cat([rows[i].split(splits[i])[rank.index] for i in RANKS]))


@scenario
def point_to_point(rank):
    for dtype in types(rank.chip):
        x = values(rank.index, dtype).npu()
        if rank.index > 0:
            dist.recv(x, rank.index - 1)
        if rank.index < SIZE - 1:
            dist.send(x, rank.index + 1)
        same(x, values(0, dtype))


@scenario
def a_pending_recv_blocks_no_other_stream(rank):
    x = values(rank.index).npu()
    if rank.index == 1:
        work = dist.irecv(x, 0)
        same(values(1).npu() * 2, values(1) * 2)
    rank.meet()
    if rank.index < 2:
        (work if rank.index else dist.isend(x, 1)).wait()
        same(x, values(0))


@scenario
def collectives_go_on_while_the_host_is_elsewhere(rank):
    x = values(0).npu() + 1
    for _ in range(3):
        dist.all_reduce(x)
    if rank.index == 0:
        same(x, (values(0) + 1) * SIZE**3)
    rank.meet()  # the others have not waited for their devices


@scenario
def subgroups_reserve_their_buffers(rank):
    import torch_npu

    small = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    small.hccl_config = {"hccl_buffer_size": 50}
    names = set()
    for members, options, megabytes in ([0, 2], None, 400), ([1, 2], small, 100), ([1], None, 400):
        x = values(rank.index).npu()
        outside = torch.npu.mem_get_info()[0] + torch.npu.memory_reserved()
        group = dist.new_group(members, backend="hccl", pg_options=options)
        if rank.index in members:
            dist.all_reduce(x, group=group)
            same(x, sum(values(index) for index in members))
            taken = outside - torch.npu.mem_get_info()[0] - torch.npu.memory_reserved()
            assert taken == megabytes * 2**20
            name = group._get_backend(torch.device("npu")).get_hccl_comm_name(rank.index)
            assert name and name not in names
            names.add(name)


@scenario
def graphs_replay_and_count(rank):
    x, whole, graph = values(0).npu(), torch.empty(18, device="npu"), torch.npu.NPUGraph()
    with rank.simulator.counting() as captured, torch.npu.graph(graph):
        y = x * 2
        dist.all_reduce(y)
        dist.all_gather_into_tensor(whole, y + rank.index, async_op=True).wait()
    assert not captured.collectives
    with rank.simulator.counting() as counts:
        for step in range(2):
            x.copy_(values(rank.index + step))
            graph.replay()
            total = 2 * sum(values(index + step) for index in RANKS)
            same(whole, torch.cat([total + index for index in RANKS]))
    assert counts.collectives == {"all_reduce": 2, "all_gather": 2}
    assert counts.bytes_sent == {"all_reduce": 2 * 32, "all_gather": 2 * 48}


def captured_all_reduces(x, count):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        for _ in range(count):
            dist.all_reduce(x)
    return graph


@scenario
def ranks_must_replay_the_same_capture(rank):
    x = values(0).npu()
    first, second = (captured_all_reduces(x, 1) for _ in range(2))
    with fails(r"from capture \d+, but rank . called all_reduce .* from capture \d+"):
        (second if rank.index == 1 else first).replay()
    with fails("Ranks disagree.*from capture"):
        dist.all_reduce(x) if rank.index == 1 else first.replay()
    x.copy_(values(0))
    second.replay()
    same(x, values(0) * SIZE)


@scenario
def only_bytes_for_other_ranks_count(rank):
    x, out = values(0).npu(), torch.empty(6, device="npu")
    expected = {"reduce_scatter": 16, "all_to_all": 16}
    with rank.simulator.counting() as counts:
        dist.reduce_scatter_tensor(out[:2], x)
        dist.all_to_all_single(out, x)
        if rank.chip.name != "310p":
            dist.broadcast(x, 1)
            expected["broadcast"] = 24 if rank.index else 0
        if rank.index == 0:
            dist.send(x, 1)
            expected["send"] = 24
        elif rank.index == 1:
            dist.recv(x, 0)
    assert counts.bytes_sent == expected
    assert counts.collectives == dict.fromkeys(expected, 1)


@scenario
def races_are_reported(rank):
    x, whole = values(rank.index).npu(), torch.empty(18, device="npu")
    dist.all_gather_into_tensor(whole, x, async_op=True).wait()
    same(whole + 1, torch.cat([values(index) for index in RANKS]) + 1)
    for mistake in (lambda: whole + 1), (lambda: x.add_(1)):
        # The others may finish before rank 0's fault, or be told of it.
        try:
            work = dist.all_gather_into_tensor(whole, x, async_op=True)
            if rank.index == 0:
                mistake()
            work.wait()
            torch.npu.synchronize()
        except RuntimeError as error:
            assert "A race" in str(error) and "all_gather" in str(error)
        else:
            assert rank.index != 0


@scenario
def ranks_that_disagree_are_named(rank):
    x, whole = values(0).npu(), torch.empty(18, device="npu")
    usual = r"all_reduce \(sum\) of 6 float32"
    for call, odd in (
        (lambda: dist.all_gather_into_tensor(whole, x), "all_gather of 6 float32"),
        (lambda: dist.all_reduce(x[:4]), r"all_reduce \(sum\) of 4 float32"),
        (lambda: dist.all_reduce(x.int()), r"all_reduce \(sum\) of 6 int32"),
        (lambda: dist.all_reduce(x, dist.ReduceOp.MAX), r"all_reduce \(max\) of 6 float32"),
    ):
        if rank.index == 1:
            with fails(f"rank 1 called {odd}, but rank 0 called {usual}"):
                call()
        else:
            with fails(f"rank {rank.index} called {usual}, but rank 1 called {odd}"):
                dist.all_reduce(x)
    if rank.chip.name != "310p":
        with fails("from rank [01], but rank . called broadcast of 6 float32 from rank [01]"):
            dist.broadcast(x, rank.index % 2)
    with fails("sending 4 bytes to rank 1.*receiving 8|receiving 8.*sending 4 bytes to rank 1"):
        wanted = [2, 1, 2] if rank.index == 1 else [1, 1, 1]
        dist.all_to_all_single(whole[: sum(wanted)], x[:3], wanted, [1, 1, 1])
    if rank.index < 2:
        with fails("sending 24 bytes.*but rank . called send/recv.*sending 24 bytes"):
            dist.send(x, 1 - rank.index)


@scenario
def a_fault_reaches_the_peers(rank):
    table, graph = values(0).npu(), torch.npu.NPUGraph()
    index = torch.tensor([99 if rank.index == 2 else 0]).npu()
    with torch.npu.graph(graph):
        dist.all_reduce(table.index_select(0, index))
    with fails("index_select" if rank.index == 2 else "rank 2 called nothing.*index_select"):
        graph.replay()


@scenario
def a_rank_that_never_comes_times_out(rank):
    fresh, used = dist.new_group([0, 1], backend="hccl"), connected([1, 2])
    if rank.index == 0:
        with variable("HCCL_CONNECT_TIMEOUT", "1"), fails("rank 1 did not come"):
            dist.all_reduce(values(0).npu(), group=fresh)
    if rank.index == 2:
        with variable("HCCL_EXEC_TIMEOUT", "1"), fails("all_reduce.*rank 0 did not within"):
            dist.all_reduce(values(0).npu(), group=used)


@scenario
def ranks_that_wait_in_different_groups_are_named(rank):
    """Each waits for the next, so no group sees more than a part of it."""
    pairs = [connected(sorted([index, (index + 1) % SIZE])) for index in RANKS]
    waits = (rf"rank {index} waits for rank {(index + 1) % SIZE} in all_reduce" for index in RANKS)
    with fails(f"A deadlock: {'.*'.join(waits)}"):
        dist.all_reduce(values(0).npu(), group=pairs[rank.index])


@scenario
def a_deadlock_is_found_behind_a_busy_host_but_a_late_rank_is_none(rank):
    first, second, late = connected([0, 1]), connected([0, 1]), connected([1, 2])
    x = values(0).npu()
    if rank.index == 2:
        time.sleep(4)  # 0 waits for 1, which waits for this one in another group
    for group in [[first], [late, first], [late]][rank.index]:
        dist.all_reduce(x, group=group)
    torch.npu.synchronize()
    if rank.index < 2:
        with fails("rank 0 waits for rank 1.*rank 1 waits for rank 0"):
            for group in (first, second) if rank.index else (second, first):
                dist.all_reduce(x, group=group)
            if rank.index == 0:
                dist.recv(torch.empty(1), 1, rank.host)  # this host waits for no device
        if rank.index == 1:
            dist.send(torch.empty(1), 0, rank.host)


@scenario
def a_310p_has_events_for_two_graphs_of_64_layers(rank):
    if rank.chip.name != "310p":
        return
    x = values(0).npu()
    graphs = [captured_all_reduces(x, 129) for _ in range(2)]
    with pytest.raises(RuntimeError, match="Too many events"):
        captured_all_reduces(x, 129)
    graphs.clear()
    gc.collect()
    captured_all_reduces(x, 129)


@scenario
def a_310p_s_group_stays_on_one_host(rank):
    """The simulator tells hosts apart by the address at which a rank listens."""
    detector = rank.simulator._cann.handlers[b"hccl"]._detector
    own = detector.address
    detector.address = own.replace("127.0.0.1", f"127.0.0.{1 + rank.index}")
    try:
        with fails("within one host") if rank.chip.name == "310p" else nullcontext():
            connected()
    finally:
        detector.address = own


def a_dead_peer_is_noticed(rank):
    groups = [connected([index, 2]) for index in (0, 1)]  # so that neither sees the other end
    if rank.index == 2:
        os._exit(0)
    start = time.monotonic()
    with fails("all_reduce.*rank 1 has died"):  # its rank in the group
        dist.all_reduce(values(0).npu(), group=groups[rank.index])
    assert time.monotonic() - start < 10
