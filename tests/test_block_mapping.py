"""Which bytes go where, at the sizes of a real deployment, on arrays that stand for the caches."""

from collections import Counter

import numpy as np
import pytest
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from vllm_cann.transfer.block_mapping import Copy, paired_runs, shares_of
from vllm_cann.transfer.consumer_scheduler import _order_alike
from vllm_cann.transfer.protocol import Address, AgentMetadata, Layer, Pages, Slice
from vllm_cann.transfer.wire import TransferError

_BLOCKS = 9


def agents(ranks, total_heads, rows, part_bytes, identity=None):
    heads, parts = (
        max(1, total_heads // ranks),
        tuple(Pages(0, _BLOCKS, rows, n) for n in part_bytes),
    )
    layers = (
        Layer(0, rank * total_heads // ranks, heads, "bfloat16", False, parts)
        for rank in range(ranks)
    )
    return [
        AgentMetadata(Address("host", 1), identity or {}, "", {"layer": layer}) for layer in layers
    ]


@pytest.mark.parametrize("rows", [1, 4], ids=["heads first", "tokens first"])
@pytest.mark.parametrize(("heads", "part_bytes"), [(8, (6, 6)), (4, (6, 6)), (1, (16, 2))])
@pytest.mark.parametrize(("theirs", "ours"), [(8, 4), (8, 8), (8, 1), (2, 8), (1, 2)])
def test_each_rank_gets_its_heads(theirs, ours, heads, part_bytes, rows):
    sources, targets = [3, 4, 5, 8, 1], [1, 2, 6, 7, 8]
    prefiller = agents(theirs, heads, rows, part_bytes)
    for part, size in enumerate(part_bytes):
        whole = np.random.default_rng(0).integers(0, 256, (_BLOCKS, rows, heads, size), np.uint8)
        for rank, agent in enumerate(agents(ours, heads, rows, part_bytes)):
            layer = agent.layers["layer"]
            block_bytes = layer.parts[part].rows * layer.heads * layer.parts[part].head_bytes
            cache = np.zeros((_BLOCKS, block_bytes), np.uint8)
            wanted = np.zeros_like(cache)
            for share in shares_of(agent, prefiller, rank)["layer"]:
                other = prefiller[share.worker].layers["layer"]
                held = whole[:, :, other.first_head :][:, :, : other.heads].ravel()
                piece = Slice("layer", share.their_first_head, share.heads, sources)
                runs = paired_runs(layer, other, part, Copy(piece, share.our_first_head, targets))
                for target, source, count in zip(*runs, strict=True):
                    cache.ravel()[target : target + count] = held[source : source + count]
                first, start = layer.first_head + share.our_first_head, share.our_first_head
                span = slice(start * rows * size, (start + share.heads) * rows * size)
                wanted[targets, span] = whole[sources, :, first : first + share.heads].reshape(
                    5, -1
                )
            assert (cache == wanted).all() and wanted[targets].any(0).all()


def test_blocks_that_follow_on_both_sides_are_one_run():
    layer = agents(1, 2, 4, (8,))[0].layers["layer"]
    copy = Copy(Slice("layer", 0, 2, [3, 4, 5, 8, 1]), 0, [1, 2, 6, 7, 8])
    assert paired_runs(layer, layer, 0, copy)[2].tolist() == [128, 64, 64, 64]


def test_replicas_share_the_load():
    prefiller, (agent,) = agents(8, 1, 4, (16, 2)), agents(1, 1, 4, (16, 2))
    workers = Counter(shares_of(agent, prefiller, n)["layer"][0].worker for n in range(16))
    assert workers == dict.fromkeys(range(8), 2)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"identity": {"--dtype": "float16"}}, "--dtype is float16, and this server's is bfloat16"),
        ({"part_bytes": (4, 4)}, "another shape or type"),
        ({"total_heads": 1}, "another shape or type"),
    ],
)
def test_a_cache_of_another_kind_is_not_read(other, words):
    usual = {"total_heads": 2, "rows": 4, "part_bytes": (8, 8), "identity": {"--dtype": "bfloat16"}}
    with pytest.raises(TransferError, match=words):
        shares_of(agents(1, **usual)[0], agents(1, **usual | other), 0)


def test_a_decoders_empty_blocks_take_the_order_of_the_prefillers():
    ours = [KVCacheBlock(number) for number in (9, 8, 7, 6, 2)]
    _order_alike(ours, [30, 11, 12, 10], first=1)
    assert [block.block_id for block in ours] == [9, 7, 8, 6, 2]
