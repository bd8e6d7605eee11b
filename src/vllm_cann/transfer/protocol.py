"""What servers say to each other. A decoder asks, and a prefiller's engine or worker answers."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

VERSION = 2
METASERVER = "/v1/metaserver"  # the proxy's route for decoders

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Size = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Name = Annotated[str, Meta(max_length=1024)]
Token = Annotated[bytes, Meta(min_length=32, max_length=32)]
# By group. An empty list takes one byte to send and 56 to hold, so their number is limited.
BlockTables = Annotated[list[Annotated[list[Count], Meta(max_length=2**20)]], Meta(max_length=1024)]


class Address(NamedTuple):
    host: Name
    port: Annotated[int, Meta(gt=0, lt=2**16)]

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


# What a worker has


class Pages(Struct, frozen=True):
    """A tensor of bytes that is shaped [blocks, rows, heads, head_bytes]."""

    address: Size
    blocks: Count
    rows: Count
    head_bytes: Count


class Layer(Struct, frozen=True):
    group: Count  # whose block ids it uses
    first_head: Count  # among those of all TP ranks
    heads: Count
    dtype: str
    is_drafters: bool
    parts: tuple[Pages, ...]  # those of its `KVCache`, in order


class AgentMetadata(Struct, frozen=True):
    address: Address
    identity: dict[str, str]  # what both sides must have alike
    endpoint: str  # the transport's own
    layers: dict[str, Layer]


# To any listener


class Message(Struct, tag=True, frozen=True):
    pass


class Refusal(Message, frozen=True):
    reason: str


class Yes(Message, frozen=True):
    pass


class Hello(Message, frozen=True):
    """The first message of every connection. `handshake.py` has the steps that follow."""

    version: int


class Challenge(Message, frozen=True):
    nonce: Token


class Proof(Message, frozen=True):
    nonce: Token
    listener: Address  # as it was called
    macs: list[Token]


# To an engine


class Origin(Struct, frozen=True):
    """Digests of what a prompt's KV cache depends on beside its tokens."""

    weights: Name = ""
    media: Name = ""
    cache_key: Name = ""  # which also covers the adapter's content, the rope and `cache_salt`


class Claim(Message, frozen=True):
    """Keep a prompt's blocks for as long as this connection is open."""

    ticket: Name  # of all the prompts and samples of one client's request
    prompt: Name  # a digest
    claimant: Name  # the same from each of the decoder's workers
    rank: Count
    ranks: Count
    known_engine: Name = ""
    origin: Origin = Origin()  # as the decoder would compute it


class Offer(Message, frozen=True):
    feed: str
    engine: str  # new at each start
    cards: list[AgentMetadata] | None  # unless the engine is known


class Check(Message, frozen=True):
    """Has the claim held all along? Only then is what was read under it valid."""

    is_last: bool


class Release(Message, frozen=True):
    """Nobody will claim this prompt, or without one, any more prompts of the ticket."""

    ticket: Name
    prompt: Name | None = None


class Announcement(Message, frozen=True):
    """From a prefiller, to a decoder that went first: claim it here."""

    ticket: Name
    prompt: Name
    address: Address


# To a worker


class Greeting(Message, frozen=True):
    """For a transport whose two ends must both connect."""

    endpoint: Annotated[str, Meta(max_length=2**16)]


class Poll(Message, frozen=True):
    feed: Name
    seen: Count


class Progress(Message, frozen=True):
    """With the same `seen` as the poll's if nothing has happened for a while."""

    seen: Count
    tokens: dict[str, Count]  # that are in the cache, for each layer that has advanced
    blocks: BlockTables
    endpoint: str = ""  # in place of the card's, since a transport may restart


class Slice(Struct, frozen=True):
    """Some heads of some blocks, in all parts of a layer."""

    layer: str
    first_head: Count  # among its worker's
    heads: Count
    blocks: list[Count]


class Read(Message, frozen=True):
    """After `Yes` come the bytes, with no frame."""

    feed: Name
    slices: list[Slice]

    def __post_init__(self) -> None:
        # Or a few bytes could make a worker stage any amount of memory.
        if any(len({*one.blocks}) < len(one.blocks) for one in self.slices):
            raise ValueError("a slice names a block twice")
