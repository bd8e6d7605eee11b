"""The default transport, which needs no package: it sends KV bytes on the side channel."""

from collections.abc import Sequence

from vllm_cann.transfer.block_mapping import Copy, source_runs, target_runs
from vllm_cann.transfer.protocol import Ack, Read, Slice
from vllm_cann.transfer.transports import RemoteKVRegions, Transport
from vllm_cann.transfer.wire import Channel


class Tcp(Transport):
    def read(self, source: RemoteKVRegions, copies: Sequence[Copy]) -> None:
        source.channel.ask(Read(source.attempt_id, [copy.source for copy in copies]), Ack)
        regions = self.regions
        for copy in copies:
            for part, tensor in enumerate(regions.tensors[name := copy.source.layer]):
                starts, sizes = target_runs(regions.layers[name], part, copy)
                regions.ops.pages.write(tensor, starts, sizes, source.channel.receive_bytes)

    def answer(self, channel: Channel, slices: Sequence[Slice]) -> None:
        channel.send(Ack())
        regions = self.regions
        for wanted in slices:
            for part, tensor in enumerate(regions.tensors[wanted.layer]):
                starts, sizes = source_runs(regions.layers[wanted.layer], part, wanted)
                channel.send_bytes(regions.ops.pages.read(tensor, starts, sizes))
