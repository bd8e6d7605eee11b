"""Tracks whether each request's KV cache was computed with LongRoPE's short or long factors.

transformers switches a whole sequence to the long factors once it exceeds the model's original
length, and its `generate` recomputes the cache at that point. The scheduler does the same.
"""

from collections.abc import Mapping
from weakref import WeakSet

from vllm.config import ModelConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_cann.config.rope import long_rope_threshold


class LongRopeRequests:
    """The set of requests that use the long factors."""

    def __init__(self, config: ModelConfig) -> None:
        self._threshold = long_rope_threshold(config)
        # Length is not enough: a request that ends on the first token past the threshold is short.
        self._long: WeakSet[Request] = WeakSet()

    def add(self, request: Request) -> None:
        if self._threshold and request.num_tokens > self._threshold:
            self._long.add(request)

    def cache_key(self, request: Request) -> str:
        """Return the key that separates long-factor blocks from short-factor blocks."""
        return "long-rope" if request in self._long else ""

    def trim(self, output: ModelRunnerOutput, requests: Mapping[str, Request]) -> None:
        """Drop the tokens that speculative decoding or an in-flight step produced with the short
        factors after the request had passed the threshold."""
        if not self._threshold:
            return
        for request_id, tokens in zip(output.req_ids, output.sampled_token_ids, strict=False):
            request = requests.get(request_id)
            if request is not None and request not in self._long:
                room = self._threshold + 1 - request.num_tokens
                del tokens[max(0, room) :]

    def take_outgrown(self, requests: Mapping[str, Request]) -> list[Request]:
        """Mark and return the requests that just became long. They must be recomputed."""
        if not self._threshold:
            return []
        outgrown = [
            request
            for request in requests.values()
            if request.num_tokens > self._threshold
            and request not in self._long
            and not request.is_finished()
            and request.status != RequestStatus.WAITING_FOR_STREAMING_REQ
        ]
        self._long.update(outgrown)
        return outgrown
