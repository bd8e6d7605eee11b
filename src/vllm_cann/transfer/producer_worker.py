"""A prefiller's worker tells decoders which layers and tokens its device has written."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm_cann.ops.pages import StreamEvent
from vllm_cann.transfer.params import ConnectorMetadata, PrefillChunk
from vllm_cann.transfer.protocol import Greeting, Poll, Progress, Read, Yes
from vllm_cann.transfer.transports import Transport
from vllm_cann.transfer.wire import Channel, TransferError

_POLL_SECONDS = 0.25  # after which a decoder looks whether its claim and its request still stand


class _Entry(NamedTuple):
    mark: StreamEvent
    layers: Sequence[str]
    tokens: int


@dataclass
class _Feed:
    blocks: list[list[int]] = field(default_factory=list)
    entries: list[_Entry] = field(default_factory=list)


class ProducerWorker:
    def __init__(self, transport: Transport) -> None:
        self._transport, self._site = transport, transport.site
        self._feeds: dict[str, _Feed] = {}
        self._changed = threading.Condition()
        self.begin(ConnectorMetadata())

    # In the model's thread

    def begin(self, orders: ConnectorMetadata) -> None:
        self._orders, self._written, self._offered = orders, Counter[str](), set[str]()
        self._awaited = [chunk for chunk in orders.chunks if chunk.is_awaited]

    def note_layer(self, name: str, tokens: int) -> None:
        """A step may run in halves, and a drafter makes several passes."""
        if self._awaited and not self._site.layers[name].is_drafters:
            self._written[name] += tokens
            if self._written[name] == self._orders.step_tokens:
                self._offered.add(name)
                self._offer(self._awaited, [name])

    def finish(self) -> None:
        layers = [*self._site.layers]
        self._offer(self._awaited, [name for name in layers if name not in self._offered])
        self._offer([chunk for chunk in self._orders.chunks if not chunk.is_awaited], layers)
        for name in self._orders.ended_feeds:
            self._feeds.pop(name, None)

    def _offer(self, chunks: Sequence[PrefillChunk], layers: Sequence[str]) -> None:
        if not (chunks and layers):
            return
        mark = self._site.ops.pages.mark()
        with self._changed:
            for chunk in chunks:
                feed = self._feeds.setdefault(chunk.feed, _Feed())
                feed.blocks = chunk.blocks
                feed.entries.append(_Entry(mark, layers, chunk.tokens))
            self._changed.notify_all()

    # In a connection's thread

    def serve(self, channel: Channel) -> None:
        self._site.ops.pages.enter_thread()
        while True:
            message = channel.receive(Poll | Read | Greeting)
            channel.be_patient(self._site.options.hold_seconds)
            if isinstance(message, Poll):
                channel.send(self._progress(message))
            elif isinstance(message, Greeting):
                self._transport.greet(message.endpoint)
                channel.send(Yes())
            else:
                self._require_held(message)
                self._transport.answer(channel, message.slices)

    def _progress(self, poll: Poll) -> Progress:
        def news() -> tuple[list[_Entry], list[list[int]]] | None:
            feed = self._feeds.get(poll.feed)
            entries = feed.entries[poll.seen :] if feed else None
            return (entries, feed.blocks) if feed and entries else None

        with self._changed:
            entries, blocks = self._changed.wait_for(news, _POLL_SECONDS) or ([], [])
        seen, tokens = poll.seen, dict[str, int]()
        for entry in entries:
            if seen == poll.seen:
                entry.mark.synchronize()
            elif not entry.mark.query():  # the host may be many layers ahead of the device
                break
            seen, tokens = seen + 1, tokens | dict.fromkeys(entry.layers, entry.tokens)
        return Progress(seen, tokens, blocks, self._transport.endpoint)

    def _require_held(self, read: Read) -> None:
        held = [{*blocks} for blocks in self._feeds.get(read.feed, _Feed()).blocks]
        for wanted in read.slices:
            layer = self._site.layers.get(wanted.layer)
            if not (held and layer and wanted.blocks and held[layer.group] >= {*wanted.blocks}):
                raise TransferError("it does not hold those blocks")
            if not 0 < wanted.heads <= layer.heads - wanted.first_head:
                raise TransferError("it does not have those heads")
