"""A decoder's request to the proxy for a prefill. The proxy must pass the handshake first."""

import json
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import urlsplit

import msgspec

from vllm_cann.config.kv_transfer import TransferOptions
from vllm_cann.transfer.params import ENDED, KVTransferParams
from vllm_cann.transfer.protocol import METASERVER, Address
from vllm_cann.transfer.wire import MOST_BYTES, Channel, TransferError


def ask_for_prefill(url: str, body: dict[str, Any], options: TransferOptions) -> Address | str:
    """Return the side channel of the prefiller that computed the prompt, or why there is none."""
    try:
        status, answer = _post(url, json.dumps(body).encode(), options)
        if status == HTTPStatus.GONE:
            return ENDED
        if status != HTTPStatus.OK:
            return f"the proxy has found no prefiller (status {status})"
        peer = msgspec.convert(json.loads(answer) or {}, KVTransferParams, strict=False).peer
    except TransferError as error:
        return str(error)
    except (OSError, ValueError, RecursionError, HTTPException, msgspec.MsgspecError) as error:
        return f"the proxy has found no prefiller ({error})"
    return peer or "the prefiller has finished without announcing itself"


def _post(url: str, body: bytes, options: TransferOptions) -> tuple[int, bytes]:
    """POST on the authenticated connection, so no redirect or DNS lookup can lead elsewhere."""
    parts = urlsplit(url)
    proxy = Address(parts.hostname or "", parts.port or 80)
    with Channel.connect(proxy, options.link_seconds, options.secrets) as channel:
        connection = HTTPConnection(proxy.host, proxy.port)
        connection.sock = channel.link
        channel.link.settimeout(options.lease_seconds)
        headers = {"Content-Type": "application/json"}
        # Ignore the URL's path, or a client could use it to reach the proxy's admin routes.
        connection.request("POST", f"{METASERVER}?{parts.query}", body, headers)
        with connection.getresponse() as reply:
            return reply.status, reply.read(MOST_BYTES)
