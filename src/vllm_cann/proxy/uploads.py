"""Reads request bodies, with limits on each body and on their total size."""

import asyncio
from dataclasses import dataclass, field

from aiohttp import web

from vllm_cann.proxy.replies import EarlyReply, refusal

MOST_BODY_BYTES, MOST_TOTAL_BYTES = 2**27, 2**28
SILENT_SECONDS, UPLOAD_SECONDS = 10, 300


@dataclass(eq=False)
class _Upload:
    started: float
    limit: asyncio.Timeout
    body: bytearray = field(default_factory=bytearray)
    is_dropped: bool = False


class Uploads:
    """The request bodies that are being received. When they exceed the memory limit, the one with
    the largest size times age is dropped, so slow uploads cannot lock out new ones."""

    def __init__(self) -> None:
        self._open: set[_Upload] = set()
        self.total_bytes = 0

    async def read(self, request: web.Request) -> bytearray:
        if (request.content_length or 0) > MOST_BODY_BYTES:
            raise _too_large()
        upload = _Upload(asyncio.get_running_loop().time(), asyncio.timeout(SILENT_SECONDS))
        self._open.add(upload)
        try:
            async with upload.limit:
                async for chunk in request.content.iter_any():
                    self._add(upload, chunk)
            if upload.is_dropped:
                raise _no_room()
            return upload.body
        except TimeoutError:
            raise (_no_room() if upload.is_dropped else _too_slow()) from None
        except web.RequestPayloadError:
            raise refusal(400, "The body is not encoded as its headers say.") from None
        finally:
            self._forget(upload)

    def _add(self, upload: _Upload, chunk: bytes) -> None:
        if upload.is_dropped:
            raise _no_room()
        if len(upload.body) + len(chunk) > MOST_BODY_BYTES:
            raise _too_large()
        now = asyncio.get_running_loop().time()
        upload.limit.reschedule(min(now + SILENT_SECONDS, upload.started + UPLOAD_SECONDS))
        upload.body += chunk
        self.total_bytes += len(chunk)
        while self.total_bytes > MOST_TOTAL_BYTES:
            # The clock counts in milliseconds, so a new upload's age may be 0.
            worst = max(self._open, key=lambda one: len(one.body) * (now - one.started + 0.001))
            self._forget(worst)
            worst.is_dropped = True
            if not worst.limit.expired():
                worst.limit.reschedule(now)

    def _forget(self, upload: _Upload) -> None:
        self._open.discard(upload)
        self.total_bytes -= len(upload.body)
        upload.body = bytearray()  # free it now: a traceback may keep the upload alive


def _too_large() -> EarlyReply:
    return refusal(413, f"The body is over {MOST_BODY_BYTES} bytes. Send a smaller one.")


def _too_slow() -> EarlyReply:
    limits = f"paused for {SILENT_SECONDS} s, or taken over {UPLOAD_SECONDS} s"
    return refusal(408, f"The body's upload has {limits}. Send it again.")


def _no_room() -> EarlyReply:
    cause = f"All uploads together are over {MOST_TOTAL_BYTES} bytes, so this one is dropped"
    reply = refusal(503, f"{cause}. Send it again.")
    reply.response.headers["Retry-After"] = "1"
    return reply
