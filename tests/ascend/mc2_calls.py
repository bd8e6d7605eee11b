"""What each of three ranks does and expects with MC2, and with the sorting around all-to-all."""

import torch
import torch.distributed as dist

from tests.ascend.collective_calls import RANKS, fails, same
from tests.ascend.ranks import SIZE, scenario

TOKENS, HIDDEN, EXPERTS, K = 5, 64, 6, 2
LOCAL = EXPERTS // SIZE


def inputs(index, seed=0, experts=EXPERTS):
    generator = torch.Generator().manual_seed(10 * seed + index)
    x = torch.randn(TOKENS, HIDDEN, generator=generator).half()
    weights, ids = torch.rand(TOKENS, experts, generator=generator).topk(K)
    return x, ids.int(), weights


class Mc2:
    def __init__(self, rank, **options):
        self.group = dist.new_group(backend="hccl", **options)
        name = self.group._get_backend(torch.device("npu")).get_hccl_comm_name(rank.index)
        self.shared = {"group_ep": name, "ep_world_size": SIZE, "ep_rank_id": rank.index}
        self.shared["moe_expert_num"] = EXPERTS

    def dispatch(self, x, ids, **more):
        return torch.ops.npu.npu_moe_distribute_dispatch_v2(x, ids, **self.shared | more)

    def combine(self, rows, ids, weights, sent, **more):
        arguments = rows, ids, sent[2], sent[4], weights
        return torch.ops.npu.npu_moe_distribute_combine_v2(*arguments, **self.shared | more)


def has_mc2(rank):
    if rank.chip.name == "a3":
        return True
    x, ids, _ = inputs(rank.index)
    with fails(
        "ep_world_size must be in .8, 16" if rank.chip.name == "a2" else "only the A2 and A3"
    ):
        Mc2(rank).dispatch(x.npu(), ids.npu())
    return False


@scenario
def mc2_delivers_rows_and_sums_them(rank):
    if not has_mc2(rank):
        return
    mc2 = Mc2(rank)
    # In the last, rank 1 has no real token, and nobody chooses rank 2's experts.
    for quant_mode, real, experts in (0, [5] * 3, 6), (2, [5, 2, 4], 6), (2, [1, 0, 5], 4):
        everyone = [inputs(index, experts=experts) for index in RANKS]
        x, ids, weights = (tensor.npu() for tensor in everyone[rank.index])
        more = {"x_active_mask": (torch.arange(TOKENS) < real[rank.index]).npu()}
        more = more if quant_mode else {}
        runs = [
            torch.cat([x[:n][(i[:n] == e).any(1)] for (x, i, _), n in zip(everyone, real)])  # noqa: B905
            for e in range(rank.index * LOCAL, (rank.index + 1) * LOCAL)
        ]
        wanted, sizes = torch.cat(runs), torch.tensor([len(run) for run in runs])
        with rank.simulator.counting() as counts:
            sent = mc2.dispatch(
                x, ids, quant_mode=quant_mode, expert_token_nums_type=quant_mode // 2, **more
            )
        mine = everyone[rank.index][1][: real[rank.index]]
        away = int((mine // LOCAL != rank.index).sum())
        assert counts.bytes_sent["mc2_dispatch"] == away * (HIDDEN + 4 if quant_mode else 128)
        same(sent[3], sizes if quant_mode else sizes.cumsum(0))
        rows = (sent[0].cpu() * sent[1].cpu()[:, None]).half() if quant_mode else sent[0].cpu()
        assert rows.shape == (TOKENS * SIZE * K, HIDDEN) and rows[len(wanted) :].isnan().all()
        torch.testing.assert_close(rows[: len(wanted)], wanted, rtol=0, atol=0.01 * quant_mode)

        # Expert e multiplies by e + 1.
        factors = (torch.arange(LOCAL) + rank.index * LOCAL + 1).repeat_interleave(sizes)
        rows[: len(wanted)] = wanted * factors[:, None]
        with rank.simulator.counting() as counts:
            out = mc2.combine(rows.npu(), ids, weights, sent, **more).cpu()
        assert counts.collectives == {"mc2_combine": 1}
        assert counts.bytes_sent["mc2_combine"] == (len(wanted) - (mine.numel() - away)) * 128
        x, ids, weights = (tensor[: len(mine)] for tensor in everyone[rank.index])
        expected = x * ((ids + 1) * weights).sum(1, keepdim=True)
        torch.testing.assert_close(out[: len(mine)].float(), expected, rtol=2e-3, atol=1e-3)
        assert out[len(mine) :].isnan().all()


@scenario
def mc2_replays(rank):
    if not has_mc2(rank):
        return
    mc2, graph = Mc2(rank), torch.npu.NPUGraph()
    x, ids, weights = held = [tensor.npu() for tensor in inputs(rank.index)]
    with torch.npu.graph(graph):
        sent = mc2.dispatch(x, ids)
        out = mc2.combine(sent[0] * 2, ids, weights, sent, shared_expert_x=x)
    for seed in 1, 2:
        x, ids, weights = fresh = inputs(rank.index, seed)
        for target, source in zip(held, fresh, strict=True):
            target.copy_(source)
        with rank.simulator.counting() as counts:
            graph.replay()
        assert counts.collectives == {"mc2_dispatch": 1, "mc2_combine": 1}
        assert counts.bytes_sent["mc2_dispatch"] == (ids // LOCAL != rank.index).sum() * 128
        torch.testing.assert_close(out.cpu(), (2 * x * weights.sum(1, keepdim=True) + x).half())


@scenario
def mc2_keeps_to_its_limits(rank):
    import torch_npu

    if not has_mc2(rank):
        return
    mc2, (x, ids, weights) = Mc2(rank), (tensor.npu() for tensor in inputs(rank.index))
    with fails("from 1 to 512 tokens"):
        mc2.dispatch(x.repeat(103, 1), ids.repeat(103, 1))
    with fails("must be the group's"):
        mc2.dispatch(x, ids, ep_rank_id=(rank.index + 1) % SIZE)
    with fails("no communicator is named"):
        mc2.dispatch(x, ids, group_ep="other")
    with fails("rank . called mc2_dispatch of [45] tokens.*rank . called mc2_dispatch of [45]"):
        mc2.dispatch(x[rank.index % 2 :], ids[rank.index % 2 :], global_bs=TOKENS * SIZE)
    with fails("real tokens first"):
        mc2.dispatch(x, ids, x_active_mask=(torch.arange(TOKENS) > 0).npu())
    with fails("an expert once"):
        mc2.dispatch(x, ids * 0)
    with fails("those of the dispatch"):
        sent = mc2.dispatch(x, ids)
        mc2.combine(sent[0], ((ids.cpu() + LOCAL) % EXPERTS).npu(), weights, sent)
    with fails("shared_expert_x must have shape"):
        mc2.combine(sent[0], ids, weights, sent, shared_expert_x=x[1:])
    with fails("a process group of its own"):
        dist.all_reduce(x, group=mc2.group)
    with fails("A race.*mc2_dispatch"):
        with torch.npu.stream(torch.npu.Stream()):
            x.add_(1)
        mc2.dispatch(x, ids)
    small = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    small.hccl_config = {"hccl_buffer_size": 1}
    with fails("HCCL_BUFFSIZE must be 5 or more"):
        Mc2(rank, pg_options=small).dispatch(x.repeat(100, 1), ids.repeat(100, 1))


@scenario
def a_matmul_scatters_its_sums(rank):
    pair = dist.new_group([0, 1], backend="hccl")
    if rank.index == 2:
        return
    name = pair._get_backend(torch.device("npu")).get_hccl_comm_name(rank.index)
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(2, rows, 256, generator=generator).half() / 4 for rows in (6, 32))

    def run(x=x[rank.index], weight=weight[rank.index], ranks=2, mode="aiv"):
        operands = x.npu(), weight.npu().T, name, ranks
        return torch.ops.npu.npu_mm_reduce_scatter_base(*operands, comm_mode=mode)

    if rank.chip.name == "310p":
        with fails("only the A2 and A3"):
            run()
        return
    dist.all_reduce(x.npu(), group=pair)  # unlike MC2, it shares its group
    with rank.simulator.counting() as counts:
        share = run().cpu()
    expected = (x.float() @ weight.float().mT).sum(0).chunk(2)[rank.index]
    torch.testing.assert_close(share.float(), expected, rtol=2e-3, atol=2e-3)
    assert counts.bytes_sent == {"matmul_reduce_scatter": 3 * 32 * 2}
    with fails('must be "aiv"'):
        run(mode=None)
    with fails("must be 2, 4 or 8"):
        run(ranks=16)
    with fails("must be the group's"):
        run(x[0, :4], ranks=4)
    with fails("K must be from 256"):
        run(x[0, :, :128].contiguous(), weight[0, :, :128].contiguous())
    with fails("multiple of world_size"):
        run(x[0, :5])


@scenario
def tokens_are_sorted_for_an_exchange(rank):
    x, ids, _ = inputs(rank.index)
    if rank.chip.name == "310p":
        return
    held = [rank.index * LOCAL, (rank.index + 1) * LOCAL]
    results = torch.ops.npu.npu_moe_init_routing_v2(
        *(x.npu(), ids.npu()),
        expert_num=EXPERTS,
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        active_expert_range=held,
        quant_mode=-1,
    )
    rows, places, counts = (tensor.cpu() for tensor in results[:3])
    is_here = ids.flatten() // LOCAL == rank.index
    same(places == -1, ~is_here)
    same(rows[places[is_here]], x.repeat_interleave(K, 0)[is_here])
    same(counts, ids.flatten().bincount(minlength=EXPERTS)[slice(*held)])
