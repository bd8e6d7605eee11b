"""The prefiller's worker side: tells decoders which layers and tokens are ready to read."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm_cann.ops.pages import StreamEvent
from vllm_cann.transfer.params import ConnectorMetadata, PrefillChunk
from vllm_cann.transfer.protocol import Ack, LinkRequest, Poll, Progress, Read
from vllm_cann.transfer.transports import Transport
from vllm_cann.transfer.wire import Channel, TransferError

_POLL_SECONDS = 0.25  # between polls, a decoder checks that its lease and request still exist


class _Entry(NamedTuple):
    """A record that `layers` contain `tokens` tokens once the device has reached `mark`."""

    mark: StreamEvent
    layers: Sequence[str]
    tokens: int


@dataclass
class _Attempt:
    """The progress log of one prefill, which decoders poll."""

    blocks: list[list[int]] = field(default_factory=list)
    entries: list[_Entry] = field(default_factory=list)


class ProducerWorker:
    """Records the progress of each prefill, and serves decoders' polls and reads."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._regions = transport.regions
        self._attempts: dict[str, _Attempt] = {}
        self._changed = threading.Condition()
        self.begin(ConnectorMetadata())

    # In the model's thread

    def begin(self, metadata: ConnectorMetadata) -> None:
        self._metadata = metadata
        self._written = Counter[str]()
        self._published = set[str]()
        self._awaited = [chunk for chunk in metadata.chunks if chunk.is_awaited]

    def note_layer(self, name: str, tokens: int) -> None:
        """Publish a layer to waiting decoders once all of the step's tokens are written.

        With dual-batch overlap a layer is written once for each ubatch. Draft model layers run
        several times a step, so `finish` publishes them.
        """
        layer = self._regions.layers.get(name)  # None if it reads another layer's cache
        if self._awaited and layer and not layer.is_drafters:
            self._written[name] += tokens
            if self._written[name] == self._metadata.step_tokens:
                self._published.add(name)
                self._publish(self._awaited, [name])

    def finish(self) -> None:
        """Publish the step's remaining layers, and drop the attempts that have ended."""
        layers = [*self._regions.layers]
        self._publish(self._awaited, [name for name in layers if name not in self._published])
        self._publish([chunk for chunk in self._metadata.chunks if not chunk.is_awaited], layers)
        for name in self._metadata.ended_attempts:
            self._attempts.pop(name, None)

    def _publish(self, chunks: Sequence[PrefillChunk], layers: Sequence[str]) -> None:
        if not (chunks and layers):
            return
        mark = self._regions.ops.pages.mark()
        with self._changed:
            for chunk in chunks:
                attempt = self._attempts.setdefault(chunk.attempt_id, _Attempt())
                attempt.blocks = chunk.blocks
                attempt.entries.append(_Entry(mark, layers, chunk.tokens))
            self._changed.notify_all()

    # In a connection's thread

    def serve(self, channel: Channel) -> None:
        self._regions.ops.pages.enter_thread()
        while True:
            message = channel.receive(Poll | Read | LinkRequest)
            channel.set_read_timeout(self._regions.options.lease_seconds)
            if isinstance(message, Poll):
                channel.send(self._progress(message))
            elif isinstance(message, LinkRequest):
                self._transport.accept_link(message.endpoint)
                channel.send(Ack())
            else:
                self._require_leased(message)
                self._transport.answer(channel, message.slices)

    def _progress(self, poll: Poll) -> Progress:
        def new_entries() -> tuple[list[_Entry], list[list[int]]] | None:
            attempt = self._attempts.get(poll.attempt_id)
            entries = attempt.entries[poll.seen :] if attempt else None
            return (entries, attempt.blocks) if attempt and entries else None

        with self._changed:
            entries, blocks = self._changed.wait_for(new_entries, _POLL_SECONDS) or ([], [])
        seen = poll.seen
        tokens = dict[str, int]()
        for entry in entries:
            if seen == poll.seen:
                entry.mark.synchronize()
            elif not entry.mark.query():  # the host may be many layers ahead of the device
                break
            seen = seen + 1
            tokens = tokens | dict.fromkeys(entry.layers, entry.tokens)
        return Progress(seen, tokens, blocks, self._transport.endpoint)

    def _require_leased(self, read: Read) -> None:
        held = [{*blocks} for blocks in self._attempts.get(read.attempt_id, _Attempt()).blocks]
        for wanted in read.slices:
            layer = self._regions.layers.get(wanted.layer)
            if not (held and layer and wanted.blocks and held[layer.group] >= {*wanted.blocks}):
                raise TransferError("it does not hold those blocks")
            if not 0 < wanted.heads <= layer.heads - wanted.first_head:
                raise TransferError("it does not have those heads")
