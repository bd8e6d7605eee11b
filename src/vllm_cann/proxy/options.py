"""What the proxy is told at start."""

import re
from dataclasses import dataclass
from ipaddress import IPv6Address

from vllm_cann.transfer.protocol import Address


@dataclass(frozen=True)
class Options:
    """`vllm-cann proxy --help` says what each means."""

    prefillers: list[Address]
    decoders: list[Address]
    layerwise: bool
    advertise_host: str | None
    client_keys: list[str]  # without any, the servers alone judge a client's key
    backend_key: str | None  # which the servers get in place of a client's
    admin_key: str | None
    max_retries: int
    retry_delay: float
    max_waiting_retries: int
    waiting_retry_interval: float
    timeout: float
    health_interval: float
    health_timeout: float


def parse_address(text: str) -> Address:
    match = re.fullmatch(
        r"(?:((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)|\[(.+)\]):(\d{1,5})", text, re.ASCII
    )
    if not match or not 0 < int(match[3]) < 2**16:
        raise ValueError(f"{text!r} is not host:port")
    return Address(match[1] or str(IPv6Address(match[2])), int(match[3]))
