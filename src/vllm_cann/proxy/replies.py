"""Responses to clients: copies of a server's response, and errors in vLLM's format."""

from http import HTTPStatus

import msgspec
from aiohttp import ClientResponse, web

JSON = "application/json"
_HOP_BY_HOP = {"connection", "keep-alive", "transfer-encoding", "date", "server"}
_HOP_BY_HOP |= {"content-length", "content-encoding"}


class EarlyReply(Exception):
    """An exception that ends the request with `response`."""

    def __init__(self, response: web.Response) -> None:
        self.response = response


def error_body(status: int, message: str) -> bytes:
    kind = HTTPStatus(status).phrase.replace(" ", "") + "Error"
    error = {"message": message, "type": kind, "param": None, "code": status}
    return msgspec.json.encode({"error": error})


def error_response(status: int, message: str) -> web.Response:
    return web.Response(status=status, body=error_body(status, message), content_type=JSON)


def refusal(status: int, message: str) -> EarlyReply:
    return EarlyReply(error_response(status, message))


def headers_of(reply: ClientResponse) -> dict[str, str]:
    return {name: text for name, text in reply.headers.items() if name.lower() not in _HOP_BY_HOP}


async def copy_of(reply: ClientResponse) -> web.Response:
    return web.Response(status=reply.status, body=await reply.read(), headers=headers_of(reply))
