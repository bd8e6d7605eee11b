"""Which of LongRoPE's factors each request's KV cache has.

transformers takes the long factors for all of a sequence once it is longer than the model's
original length, and its `generate` computes the cache anew at that point. So does the scheduler.
"""

from collections.abc import Mapping
from weakref import WeakSet

from vllm.config import ModelConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_cann.config.rope import long_rope_threshold


class LongRopeRequests:
    def __init__(self, config: ModelConfig) -> None:
        self._threshold = long_rope_threshold(config)
        # The length does not tell: a request that ends on the token past the threshold is short.
        self._long: WeakSet[Request] = WeakSet()

    def add(self, request: Request) -> None:
        if self._threshold and request.num_tokens > self._threshold:
            self._long.add(request)

    def cache_key(self, request: Request) -> str:
        """What sets its blocks apart from those of the same tokens under the other factors."""
        return "long-rope" if request in self._long else ""

    def trim(self, output: ModelRunnerOutput, requests: Mapping[str, Request]) -> None:
        """Drop the tokens that drafts, or a step in flight, gave with factors no longer due."""
        if not self._threshold:
            return
        for request_id, tokens in zip(output.req_ids, output.sampled_token_ids, strict=False):
            request = requests.get(request_id)
            if request is not None and request not in self._long:
                room = self._threshold + 1 - request.num_tokens
                del tokens[max(0, room) :]

    def take_outgrown(self, requests: Mapping[str, Request]) -> list[Request]:
        """Those that have become long, and must be recomputed before their next step."""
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
