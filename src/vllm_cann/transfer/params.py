"""What a request asks of the connector, and what a scheduler then asks of its workers."""

import hashlib
import re
from array import array
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)
from vllm.logger import init_logger
from vllm.v1.request import Request

from vllm_cann.scheduler.connector_hooks import SupportsCacheKeys
from vllm_cann.transfer.protocol import Address, BlockTables, Name, Origin

logger = init_logger("vllm.cann")

ENDED = "the request has ended"


class KVTransferParams(msgspec.Struct, frozen=True):
    """A request's `kv_transfer_params`. Other keys are ignored."""

    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    remote_host: Name | None = None
    remote_port: int | None = None
    remote_request_id: Name | None = None
    remote_block_ids: BlockTables | None = None  # only a hint
    metaserver: Name | None = None
    aborted_request: Annotated[list[str], msgspec.Meta(max_length=2**16)] | None = None
    server_has_key: bool = False  # set by this engine's API server

    def __post_init__(self) -> None:
        if self.remote_host and not 0 < (self.remote_port or 0) < 2**16:
            raise ValueError("remote_host needs a remote_port from 1 to 65535")
        if self.metaserver and not self.metaserver.startswith("http://"):
            raise ValueError("metaserver must be the http:// URL of a vllm-cann proxy")
        msgspec.msgpack.encode(self)  # JSON may hold half a surrogate pair, which no message can

    @classmethod
    def of(cls, request: Request) -> "KVTransferParams":
        try:
            return msgspec.convert(request.kv_transfer_params or {}, cls, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            logger.warning(
                "Request %s is served here alone, as its kv_transfer_params are wrong: %.200s",
                *(request.request_id, error),
            )
            return cls()

    @property
    def peer(self) -> Address | None:
        return Address(self.remote_host, self.remote_port or 0) if self.remote_host else None


def public_id(request: Request) -> str:
    """As the API server named it: vLLM adds a sample's number before, and random letters after."""
    name = request.request_id
    name = name if envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION else name[:-9]
    return re.sub(r"^\d+_", "", name)


def ticket_of(name: str) -> str:
    """The `X-Request-Id` within a public id, which the prompts of one request share."""
    match = re.fullmatch(r"chatcmpl-(.+)|cmpl-(.+)-\d+", name)
    return (match[1] or match[2] if match else name)[:1024]


def digest_of(request: Request) -> str:
    """Of its tokens so far."""
    return hashlib.sha256(array("i", request.all_token_ids[:])).hexdigest()


def origin_of(request: Request, keys: SupportsCacheKeys) -> Origin:
    """Once it is being scheduled."""
    media = [feature.identifier for feature in request.mm_features]
    return Origin(
        weights=keys.weights_identity,
        media=hashlib.sha256(ascii(media).encode()).hexdigest(),
        cache_key=hashlib.sha256(keys.cache_key(request).encode()).hexdigest(),
    )


def mismatch_of(prefillers: Origin, decoders: Origin) -> str | None:
    """As the prefiller answers it."""
    if prefillers.weights != decoders.weights:
        return (
            f"it has other weights ({prefillers.weights[:12]}, and the decoder "
            f"{decoders.weights[:12]}). Serve one checkpoint on both, and send both every update"
        )
    if prefillers.media != decoders.media:
        return "it saw other images, or processed them with other options"
    if prefillers.cache_key != decoders.cache_key:
        return "its LoRA adapter has other content, or the request had another cache_salt"
    return None


@dataclass(frozen=True)
class PrefillChunk:
    """After this step, a prefiller's blocks hold so many tokens of a prompt."""

    request_id: str
    feed: str
    tokens: int
    blocks: list[list[int]]  # by group
    is_awaited: bool  # so that each layer is worth offering by itself


@dataclass(frozen=True)
class RecvRequest:
    request_id: str
    ticket: str
    prompt: str
    origin: Origin
    prompt_tokens: int
    claimant: str
    first_token: int  # those before it are cached here
    blocks: tuple[list[int], ...]  # by group
    prefiller: Address | str  # or why there is none


@dataclass
class ConnectorMetadata(KVConnectorMetadata):
    step_tokens: int = 0
    chunks: list[PrefillChunk] = field(default_factory=list)
    ended_feeds: list[str] = field(default_factory=list)
    pulls: list[RecvRequest] = field(default_factory=list)
    may_rest: bool = False  # the engine only polls for transfers


@dataclass
class FailedRecvs(KVConnectorWorkerMetadata):
    reasons: dict[str, str]  # by request

    def aggregate(self, other: Any) -> "FailedRecvs":
        return FailedRecvs(other.reasons | self.reasons)


def offer_params(address: Address, ticket: str, engine: str) -> dict[str, Any]:
    """What both flows send to the other side, through the proxy."""
    where = {"remote_host": address.host, "remote_port": address.port}
    return where | {"remote_request_id": ticket, "remote_engine_id": engine}
