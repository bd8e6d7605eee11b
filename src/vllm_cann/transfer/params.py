"""A request's `kv_transfer_params`, and the metadata between the scheduler and its workers."""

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
    remote_block_ids: BlockTables | None = None  # only a hint for ordering the local blocks
    metaserver: Name | None = None
    aborted_request: Annotated[list[str], msgspec.Meta(max_length=2**16)] | None = None
    server_has_key: bool = False  # set by this engine's API server

    def __post_init__(self) -> None:
        if self.remote_host and not 0 < (self.remote_port or 0) < 2**16:
            raise ValueError("remote_host needs a remote_port from 1 to 65535")
        if self.metaserver and not self.metaserver.startswith("http://"):
            raise ValueError("metaserver must be the http:// URL of a vllm-cann proxy")
        # Rejects lone surrogates, which JSON allows and msgpack does not.
        msgspec.msgpack.encode(self)

    @classmethod
    def of(cls, request: Request) -> "KVTransferParams":
        try:
            return msgspec.convert(request.kv_transfer_params or {}, cls, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            logger.warning(
                "Request %s is served without KV transfer, because its kv_transfer_params are "
                "wrong: %.200s",
                request.request_id,
                error,
            )
            return cls()

    @property
    def peer(self) -> Address | None:
        return Address(self.remote_host, self.remote_port or 0) if self.remote_host else None


def public_id(request: Request) -> str:
    """Return the API server's request id, without vLLM's sample prefix and random suffix."""
    name = request.request_id
    name = name if envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION else name[:-9]
    return re.sub(r"^\d+_", "", name)


def transfer_id_of(name: str) -> str:
    """Extract the `X-Request-Id` from a public id. All prompts of one HTTP request share it."""
    match = re.fullmatch(r"chatcmpl-(.+)|cmpl-(.+)-\d+", name)
    return (match[1] or match[2] if match else name)[:1024]


def digest_of(request: Request) -> str:
    """Hash the request's tokens so far."""
    return hashlib.sha256(array("i", request.all_token_ids[:])).hexdigest()


def origin_of(request: Request, keys: SupportsCacheKeys) -> Origin:
    """Hash what else the request's KV cache depends on. Valid once it is being scheduled."""
    media = [feature.identifier for feature in request.mm_features]
    return Origin(
        weights=keys.weights_identity,
        media=hashlib.sha256(ascii(media).encode()).hexdigest(),
        cache_key=hashlib.sha256(keys.cache_key(request).encode()).hexdigest(),
    )


def mismatch_of(prefillers: Origin, decoders: Origin) -> str | None:
    """Describe how two origins differ, as a refusal in which "it" is the prefiller."""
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
    """The part of a prompt that a prefiller's blocks contain after this step."""

    request_id: str
    attempt_id: str
    tokens: int  # counted from the start of the prompt
    blocks: list[list[int]]  # by KV cache group
    is_awaited: bool  # a decoder is waiting, so each layer is published as soon as it is written


@dataclass(frozen=True)
class RecvRequest:
    """The scheduler's instruction to a decoder's workers to read one request's KV cache."""

    request_id: str
    transfer_id: str
    prompt: str  # a digest of the tokens
    origin: Origin
    prompt_tokens: int
    claimant: str
    first_token: int  # earlier tokens are already cached locally
    blocks: tuple[list[int], ...]  # by KV cache group
    prefiller: Address | str  # a string says why no prefiller was found


@dataclass
class ConnectorMetadata(KVConnectorMetadata):
    """What the scheduler sends to its workers' connectors with each step."""

    step_tokens: int = 0
    chunks: list[PrefillChunk] = field(default_factory=list)
    ended_attempts: list[str] = field(default_factory=list)
    pulls: list[RecvRequest] = field(default_factory=list)
    may_rest: bool = False  # the engine is idle but for transfers, so workers may sleep


@dataclass
class FailedRecvs(KVConnectorWorkerMetadata):
    """A worker's report of the transfers that failed."""

    reasons: dict[str, str]  # by request id

    def aggregate(self, other: Any) -> "FailedRecvs":
        return FailedRecvs(other.reasons | self.reasons)


def remote_params(address: Address, transfer_id: str, engine: str) -> dict[str, Any]:
    """Build the `kv_transfer_params` that tell the other server how to reach this one."""
    where = {"remote_host": address.host, "remote_port": address.port}
    return where | {"remote_request_id": transfer_id, "remote_engine_id": engine}
