"""The proxy's options."""

import re
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv6Address
from urllib.parse import urlsplit

from vllm_cann.transfer.protocol import Address

_HOST_NAME = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", re.ASCII)


@dataclass(frozen=True)
class Options:
    """The parsed flags of `vllm-cann proxy`, whose --help describes each."""

    prefillers: list[Address]
    decoders: list[Address]
    layerwise: bool
    advertise_host: str | None
    client_keys: list[str]  # if empty, only the servers check a client's key
    backend_key: str | None  # sent to the servers in place of the client's key
    admin_key: str | None
    max_retries: int
    retry_delay: float
    max_waiting_retries: int
    waiting_retry_interval: float
    timeout: float
    health_interval: float
    health_timeout: float


def parse_address(text: str) -> Address:
    """Parse `host:port` or `[IPv6]:port`."""
    with suppress(ValueError):
        parts = urlsplit(f"//{text}")
        host = parts.hostname or ""
        # The comparison rejects what else a URL may have, such as a user or a path.
        if parts.port and str(Address(host, parts.port)).lower() == text.lower():
            host = host if _HOST_NAME.fullmatch(host) else str(IPv6Address(host))
            return Address(host, parts.port)
    raise ValueError(f"{text!r} is not host:port")
