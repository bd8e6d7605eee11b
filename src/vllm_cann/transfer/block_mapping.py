"""Maps the bytes in a prefiller's KV blocks to those in a decoder worker's.

The two servers may differ in TP and PP size, so a layer's heads can come from several workers.
"Ours" is the decoder's side and "theirs" the prefiller's. A run is a contiguous range of bytes.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from vllm_cann.ops.pages import Integers
from vllm_cann.transfer.protocol import AgentMetadata, Layer, Slice
from vllm_cann.transfer.wire import TransferError


class Share(NamedTuple):
    """The heads of a layer that one of the prefiller's workers supplies."""

    worker: int
    their_first_head: int
    our_first_head: int
    heads: int


class Copy(NamedTuple):
    """A slice of a prefiller worker's cache, and the local blocks that it is copied to.

    The slice fills one contiguous range in each local block. If a block has several rows and
    several shares, its heads must be interleaved afterwards.
    """

    source: Slice
    first_head: int
    blocks: list[int]


def shares_of(
    ours: AgentMetadata, theirs: Sequence[AgentMetadata], choice: int
) -> dict[str, list[Share]]:
    """Find the prefiller workers that supply each layer's heads.

    Draft model layers that the prefiller lacks are left out. Where several workers have the same
    head, `choice` selects one of them.
    """
    for key in sorted({key for agent in (ours, *theirs) for key in agent.identity}):
        value = ours.identity.get(key)
        if others := {agent.identity.get(key) for agent in theirs} - {value}:
            raise TransferError(
                f"the prefiller's {key} is {others.pop()}, and this server's is {value}. Launch "
                "both servers with the same value"
            )
    shares = {}
    for name, layer in ours.layers.items():
        try:
            shares[name] = [*_layer_shares(name, layer, theirs, choice)]
        except TransferError:
            if not layer.is_drafters:
                raise
    return shares


def _layer_shares(
    name: str, ours: Layer, theirs: Sequence[AgentMetadata], choice: int
) -> Iterator[Share]:
    layers = [(at, agent.layers[name]) for at, agent in enumerate(theirs) if name in agent.layers]
    head, end = ours.first_head, ours.first_head + ours.heads
    while head < end:
        holders = [(at, one) for at, one in layers if 0 <= head - one.first_head < one.heads]
        if not holders or _form(holders[0][1]) != _form(ours):
            raise TransferError(f"the prefiller's cache of {name} has another shape or type")
        worker, layer = holders[choice % len(holders)]
        heads = min(end, layer.first_head + layer.heads) - head
        yield Share(worker, head - layer.first_head, head - ours.first_head, heads)
        head += heads


def _form(layer: Layer) -> object:
    return layer.dtype, [(part.rows, part.head_bytes) for part in layer.parts]


class _Cut(NamedTuple):
    """A range of heads in some blocks of a tensor. Most layers have equal cuts, so a cut is the key
    under which runs are cached."""

    rows: int
    row_bytes: int
    first_byte: int  # offset within a row
    size: int  # bytes within a row
    blocks: tuple[int, ...]

    def spans(self) -> tuple[Integers, int]:
        """Return each span's offset in the tensor, and the size that all spans have."""
        starts = np.array(self.blocks, np.int64) * self.rows * self.row_bytes + self.first_byte
        if self.size == self.row_bytes:
            return starts, self.rows * self.size
        return (starts[:, None] + np.arange(self.rows) * self.row_bytes).ravel(), self.size


def _source_cut(layer: Layer, part: int, source: Slice) -> _Cut:
    rows = layer.parts[part].rows
    head = layer.parts[part].head_bytes
    first, size = source.first_head * head, source.heads * head
    return _Cut(rows, layer.heads * head, first, size, (*source.blocks,))


def _target_cut(layer: Layer, part: int, copy: Copy) -> _Cut:
    head = layer.parts[part].rows * layer.parts[part].head_bytes
    first, size = copy.first_head * head, copy.source.heads * head
    return _Cut(1, layer.heads * head, first, size, (*copy.blocks,))


def source_runs(layer: Layer, part: int, source: Slice) -> Integers:
    """Return two rows: each run's offset in the tensor of the cache part, and its size."""
    return _runs(_source_cut(layer, part, source))


def target_runs(layer: Layer, part: int, copy: Copy) -> Integers:
    return _runs(_target_cut(layer, part, copy))


def paired_runs(ours: Layer, theirs: Layer, part: int, copy: Copy) -> Integers:
    """Return three rows: each run's local address, remote address and size."""
    runs = _runs(_target_cut(ours, part, copy), _source_cut(theirs, part, copy.source))
    bases: Integers = np.array([[ours.parts[part].address], [theirs.parts[part].address], [0]])
    return runs + bases


@lru_cache(16)
def _runs(*cuts: _Cut) -> Integers:
    """Merge spans that are adjacent in every cut. Returns a row of offsets for each cut, then a row
    of sizes."""
    spans = [cut.spans() for cut in cuts]
    size = min(whole for _, whole in spans)
    starts = np.stack([(at[:, None] + np.arange(0, whole, size)).ravel() for at, whole in spans])
    firsts = np.flatnonzero(np.r_[True, (np.diff(starts) != size).any(0)])
    return np.vstack([starts[:, firsts], np.diff(firsts, append=starts.shape[1]) * size])
