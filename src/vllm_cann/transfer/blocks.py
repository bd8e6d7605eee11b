"""Which bytes of a prefiller's workers go where in a decoder's worker."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_cann.transfer.messages import Card, Layer, Slice
from vllm_cann.transfer.wire import TransferError

Integers = NDArray[np.int64]


class Share(NamedTuple):
    """The heads of a layer that one of the prefiller's workers supplies."""

    worker: int
    their_first_head: int
    our_first_head: int
    heads: int


class Copy(NamedTuple):
    """In each of our blocks, the share's bytes go to one range. Where a block has several rows and
    several shares, its heads must therefore be interleaved afterwards."""

    source: Slice
    first_head: int
    blocks: list[int]


def shares_of(ours: Card, theirs: Sequence[Card], choice: int) -> dict[str, list[Share]]:
    """By layer, less those of a drafter that the prefiller lacks. `choice` picks among replicas."""
    for key, value in ours.identity.items():
        if others := {card.identity.get(key) for card in theirs} - {value}:
            raise TransferError(
                f"the prefiller's {key} is {others.pop()}, and this server's is {value}. Launch "
                "both with the same"
            )
    shares = {}
    for name, layer in ours.layers.items():
        try:
            shares[name] = [*_layer_shares(name, layer, theirs, choice)]
        except TransferError:
            if not layer.is_drafters:
                raise
    return shares


def _layer_shares(name: str, ours: Layer, theirs: Sequence[Card], choice: int) -> Iterator[Share]:
    layers = [(at, card.layers[name]) for at, card in enumerate(theirs) if name in card.layers]
    head, end = ours.first_head, ours.first_head + ours.heads
    while head < end:
        holders = [(at, one) for at, one in layers if 0 <= head - one.first_head < one.heads]
        if not holders or _form(holders[0][1]) != _form(ours):
            raise TransferError(f"the prefiller's cache of {name} has another shape or type")
        worker, layer = holders[choice % len(holders)]
        if layer.weights != ours.weights:
            raise TransferError(
                f"the prefiller has other weights for {name}. Serve one checkpoint on both"
            )
        heads = min(end, layer.first_head + layer.heads) - head
        yield Share(worker, head - layer.first_head, head - ours.first_head, heads)
        head += heads


def _form(layer: Layer) -> object:
    return layer.dtype, [(part.rows, part.head_bytes) for part in layer.parts]


def source_spans(layer: Layer, part: int, source: Slice) -> tuple[Integers, int]:
    """Where in the part's tensor each span starts, and how long all are."""
    pages, stride = layer.parts[part], layer.block_bytes(part)
    starts = np.array(source.blocks, np.int64) * stride + source.first_head * pages.head_bytes
    if source.heads == layer.heads:
        return starts, stride
    rows = np.arange(pages.rows) * (stride // pages.rows)
    return (starts[:, None] + rows).ravel(), source.heads * pages.head_bytes


def target_spans(layer: Layer, part: int, copy: Copy) -> tuple[Integers, int]:
    head_bytes = layer.parts[part].rows * layer.parts[part].head_bytes
    starts = np.array(copy.blocks, np.int64) * layer.block_bytes(part)
    return starts + copy.first_head * head_bytes, copy.source.heads * head_bytes


def runs(size: int, *starts: Integers) -> tuple[Integers, ...]:
    """Join the spans that follow one another in each of `starts`. Returns those, then the sizes."""
    is_first = np.zeros(len(starts[0]), bool)
    is_first[:1] = True
    for side in starts:
        is_first[1:] |= np.diff(side) != size
    firsts = np.flatnonzero(is_first)
    return *(side[firsts] for side in starts), np.diff(firsts, append=len(is_first)) * size


def paired_runs(ours: Layer, theirs: Layer, part: int, copy: Copy) -> tuple[Integers, ...]:
    """Our addresses, theirs, and the sizes."""
    sources, size = source_spans(theirs, part, copy.source)
    targets, whole = target_spans(ours, part, copy)
    targets = (targets[:, None] + np.arange(0, whole, size)).ravel()
    return runs(size, targets + ours.parts[part].address, sources + theirs.parts[part].address)
