"""The messages of the side channel, the TCP connection that coordinates a KV transfer.

Each decoder worker sends a `LeaseRequest` to the prefiller's engine and gets a `LeaseGrant`. It
then sends `Poll` to the prefiller's workers and reads the layers that are ready. A last `Check`
confirms that the blocks were not freed meanwhile.

A transfer id names all prompts and samples of one HTTP request. A lease keeps one prompt's blocks
on the prefiller. An attempt is one computation of that prompt, and a preemption starts another.
"""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

VERSION = 3
METASERVER = "/v1/metaserver"  # the proxy's route for decoders

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Size = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Name = Annotated[str, Meta(max_length=1024)]
Token = Annotated[bytes, Meta(min_length=32, max_length=32)]
# One table for each KV cache group. The number of tables is limited, because an empty list takes
# one byte on the wire and 56 in memory.
BlockTables = Annotated[list[Annotated[list[Count], Meta(max_length=2**20)]], Meta(max_length=1024)]


class Address(NamedTuple):
    host: Name
    port: Annotated[int, Meta(gt=0, lt=2**16)]

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


# A worker's KV cache


class Pages(Struct, frozen=True):
    """One cache tensor, viewed as bytes of shape [blocks, rows, heads, head_bytes]."""

    address: Size
    blocks: Count
    rows: Count
    head_bytes: Count


class Layer(Struct, frozen=True):
    """The layout of one layer's KV cache on one worker."""

    group: Count  # the KV cache group, whose block ids the layer uses
    first_head: Count  # index among the KV heads of all TP ranks
    heads: Count
    dtype: str
    is_drafters: bool  # the layer belongs to the draft model
    parts: tuple[Pages, ...]  # the parts of its `KVCache`, in order


class AgentMetadata(Struct, frozen=True):
    """What another server needs in order to read a worker's KV cache."""

    address: Address
    identity: dict[str, str]  # settings that must be equal on both servers
    endpoint: str  # the transport's address, in its own format
    layers: dict[str, Layer]


# To any listener


class Message(Struct, tag=True, frozen=True):
    pass


class Refusal(Message, frozen=True):
    reason: str


class Ack(Message, frozen=True):
    pass


class Hello(Message, frozen=True):
    """The first message of every connection. `handshake.py` has the steps that follow."""

    version: int


class Challenge(Message, frozen=True):
    nonce: Token


class Proof(Message, frozen=True):
    nonce: Token
    listener: Address  # the address that the caller dialled
    macs: list[Token]


# To an engine


class Origin(Struct, frozen=True):
    """Digests of what a prompt's KV cache depends on, apart from its tokens."""

    weights: Name = ""
    media: Name = ""
    cache_key: Name = ""  # covers the LoRA adapter's content, the RoPE factors and `cache_salt`


class LeaseRequest(Message, frozen=True):
    """Asks the prefiller to keep a prompt's blocks while this connection is open."""

    transfer_id: Name
    prompt: Name  # a digest of the tokens
    claimant: Name  # a random id that all of the decoder's workers share
    rank: Count
    ranks: Count
    known_engine: Name = ""  # the engine whose agent metadata the decoder has cached
    origin: Origin = Origin()  # as the decoder would compute it


class LeaseGrant(Message, frozen=True):
    """The reply to a `LeaseRequest`: the attempt to poll, and the workers to read from."""

    attempt_id: str
    engine: str  # a random id, new at each start
    agents: list[AgentMetadata] | None  # None if the request named this engine


class Check(Message, frozen=True):
    """Asks whether the lease is still valid. If not, the data read so far must be discarded."""

    is_last: bool


class Release(Message, frozen=True):
    """Ends the unclaimed lease on `prompt`, or all of the transfer's if that is None."""

    transfer_id: Name
    prompt: Name | None = None


class Announcement(Message, frozen=True):
    """Tells a decoder that asked the proxy for a prefill where to claim the prompt."""

    transfer_id: Name
    prompt: Name
    address: Address


# To a worker


class LinkRequest(Message, frozen=True):
    """Asks a worker to open its end of a link, for transports in which both ends must connect."""

    endpoint: Annotated[str, Meta(max_length=2**16)]


class Poll(Message, frozen=True):
    """Asks for the progress entries of an attempt after the first `seen`."""

    attempt_id: Name
    seen: Count


class Progress(Message, frozen=True):
    """The reply to a `Poll`. `seen` is unchanged if the poll timed out."""

    seen: Count
    tokens: dict[str, Count]  # tokens now in the cache, for each layer that has advanced
    blocks: BlockTables
    endpoint: str = ""  # replaces the agent metadata's, since a transport may restart


class Slice(Struct, frozen=True):
    """A range of heads in some blocks, across all cache parts of a layer."""

    layer: str
    first_head: Count  # index among the worker's own heads
    heads: Count
    blocks: list[Count]


class Read(Message, frozen=True):
    """Asks a worker for slices. The reply is `Ack`, followed by the raw bytes."""

    attempt_id: Name
    slices: list[Slice]

    def __post_init__(self) -> None:
        # With repeated blocks, a small message could make a worker stage unbounded memory.
        if any(len({*one.blocks}) < len(one.blocks) for one in self.slices):
            raise ValueError("a slice names a block twice")
