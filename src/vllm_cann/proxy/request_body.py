"""Parses a client's request body, and builds the bodies for the prefiller and the decoder."""

from dataclasses import dataclass
from typing import Any

import msgspec

from vllm_cann.proxy.replies import refusal

KV = "kv_transfer_params"
COMPLETIONS = "/v1/completions"
_RESERVED = KV, "ec_transfer_params"

Fields = dict[str, msgspec.Raw]


def decode(body: bytes | bytearray, kind: Any) -> Any:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise refusal(400, f"The body is not the JSON object that is needed: {error}.") from None


def _without_reserved(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if name not in _RESERVED}


@dataclass(frozen=True)
class RequestBody:
    """A JSON request body. Values stay unparsed until they are needed."""

    route: str
    fields: Fields
    size: int  # in bytes, as an estimate of the number of tokens

    @classmethod
    def of(cls, route: str, body: bytes | bytearray) -> "RequestBody":
        """Parse a body and drop the client's transfer parameters, also from `vllm_xargs`."""
        fields = _without_reserved(decode(body, Fields))
        if (extra := bytes(fields.get("vllm_xargs", b""))).startswith(b"{"):
            kept = _without_reserved(decode(extra, Fields))
            fields["vllm_xargs"] = msgspec.Raw(msgspec.json.encode(kept))
        return cls(route, fields, len(body))

    @property
    def can_be_split(self) -> bool:
        """Whether prefill and decode may run on different servers. Prompt logprobs need the server
        that computes the prompt, and vLLM's beam search uses no connector."""
        scores_echo = self.route == COMPLETIONS and self._value("echo") and self._has("logprobs")
        return not (scores_echo or self._has("prompt_logprobs") or self._value("use_beam_search"))

    @property
    def is_single(self) -> bool:
        """Whether the body certainly makes just one engine request."""
        prompt = self._value("prompt")
        is_batch = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
        return not is_batch and self._value("n") in (None, 1)

    @property
    def prefill_cost(self) -> int:
        """vllm-ascend's load estimate, as an integer so that an idle server's load is exactly 0."""
        return round(0.0345 * self.size / 4 + 120.0745)

    def for_decoder(self, params: dict[str, Any] | None) -> bytes:
        return msgspec.json.encode({**self.fields, KV: params} if params else self.fields)

    def for_prefiller(self, params: dict[str, Any]) -> bytes:
        body = {**self.fields, KV: params, "stream": False, "max_tokens": 1, "min_tokens": 1}
        body.pop("stream_options", None)
        if "max_completion_tokens" in body:
            body["max_completion_tokens"] = 1
        return msgspec.json.encode(body)

    def with_tokens(self, token_ids: list[int]) -> "RequestBody":
        """Build the body that prefills a preempted request again. It keeps `model`, which may name
        a LoRA adapter, and `cache_salt`, so that the cache keys stay the same."""
        kept = self.fields.keys() & {"model", "cache_salt", "priority"}
        prompt = msgspec.Raw(msgspec.json.encode(token_ids))
        fields = {name: self.fields[name] for name in kept} | {"prompt": prompt}
        return RequestBody(COMPLETIONS, fields, len(prompt))

    def _has(self, name: str) -> bool:
        return name in self.fields and bytes(self.fields[name]) != b"null"

    def _value(self, name: str) -> Any:
        return decode(bytes(self.fields[name]), Any) if name in self.fields else None
