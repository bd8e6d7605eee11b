"""The transports that move KV bytes. Decoders pull, so no peer can write to a server's cache."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module

from torch import Tensor

from vllm_cann.config.kv_transfer import TransferOptions
from vllm_cann.ops import Backend
from vllm_cann.transfer.block_mapping import Copy
from vllm_cann.transfer.protocol import AgentMetadata, Layer, Slice
from vllm_cann.transfer.wire import Channel, TransferError

_CLASSES = {"tcp": "Tcp", "mooncake": "Mooncake", "datadist": "DataDist"}


@dataclass(frozen=True)
class LocalKVRegions:
    """This worker's KV cache tensors and their layout. Layers of different groups may share one."""

    options: TransferOptions
    ops: Backend
    rank: int  # within the engine: PP rank * TP size + TP rank
    layers: Mapping[str, Layer]
    tensors: Mapping[str, Sequence[Tensor]]  # each layer's cache parts


@dataclass(frozen=True)
class RemoteKVRegions:
    """A prefiller worker's KV cache, as one transfer reaches it."""

    agent: AgentMetadata
    channel: Channel
    attempt_id: str


class Transport(ABC):
    """A way to read another worker's KV cache. The constructor registers the local cache, or raises
    `LaunchError`."""

    endpoint = ""  # what a peer's transport needs to reach this one
    fault = ""  # why a failed read could not be stopped; the worker must then exit

    def __init__(self, regions: LocalKVRegions) -> None:
        self.regions = regions

    @abstractmethod
    def read(self, source: RemoteKVRegions, copies: Sequence[Copy]) -> None:
        """Copy slices into local blocks. Many threads may call this at once.

        It returns or raises `TransferError` within a bounded time. After that nothing writes to the
        blocks, unless `fault` is set.
        """

    def accept_link(self, endpoint: str) -> None:
        """Start this end of a link to a decoder's worker, without waiting for it."""
        raise TransferError("its transport takes no link requests")

    def answer(self, channel: Channel, slices: Sequence[Slice]) -> None:
        """Serve a `Read`. Only for transports that send the bytes on the side channel."""
        raise TransferError("it does not send blocks over this connection")

    def close(self) -> None:
        return


def open_transport(regions: LocalKVRegions) -> Transport:
    name = regions.options.transport
    transport: Transport = getattr(import_module(f"{__name__}.{name}"), _CLASSES[name])(regions)
    return transport
