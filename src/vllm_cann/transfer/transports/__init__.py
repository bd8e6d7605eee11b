"""The ways in which bytes travel. A decoder only ever reads, so no peer can write to its cache."""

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
    """One worker and its caches. Layers of different groups may share tensors."""

    options: TransferOptions
    ops: Backend
    rank: int  # in its engine: the pipeline stage times TP, plus the TP rank
    layers: Mapping[str, Layer]
    tensors: Mapping[str, Sequence[Tensor]]  # each layer's parts


@dataclass(frozen=True)
class RemoteKVRegions:
    """A prefiller's worker, during one request."""

    card: AgentMetadata
    channel: Channel
    feed: str


class Transport(ABC):
    """Making one registers the caches, or raises `LaunchError`."""

    endpoint = ""  # what a peer's transport needs to reach this one
    fault = ""  # why it has not recovered from a failed read, after which the worker must not go on

    def __init__(self, site: LocalKVRegions) -> None:
        self.site = site

    @abstractmethod
    def read(self, source: RemoteKVRegions, copies: Sequence[Copy]) -> None:
        """Called from many threads. Within a bounded time it returns or raises `TransferError`.
        Either way nothing writes to the blocks any longer, unless `fault` has been set."""

    def greet(self, endpoint: str) -> None:
        """Start this end of a link to a decoder's worker, without waiting for it."""
        raise TransferError("its transport needs no greeting")

    def answer(self, channel: Channel, slices: Sequence[Slice]) -> None:
        """Serve a `Read`, if the bytes travel on the side channel."""
        raise TransferError("it does not send blocks over this connection")

    def close(self) -> None:
        return


def open_transport(site: LocalKVRegions) -> Transport:
    name = site.options.transport
    transport: Transport = getattr(import_module(f"{__name__}.{name}"), _CLASSES[name])(site)
    return transport
