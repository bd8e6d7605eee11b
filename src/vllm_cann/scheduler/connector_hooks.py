"""The hooks by which the plugin's connectors learn which weights a cache belongs to."""

from collections.abc import Callable, Collection

from vllm.v1.request import Request


class SupportsCacheKeys:
    """A mixin for a KV or encoder connector. All its methods are called between steps."""

    # Set before the first request is scheduled, but possibly after it is added.
    weights_identity = ""
    # Scheduler only. The key covers what a request's KV cache depends on apart from its tokens and
    # multimodal inputs: the weights, its LoRA adapter's content, its RoPE factors and `cache_salt`.
    # It is valid from when the request is being scheduled until `invalidate_request`.
    cache_key: Callable[[Request], str]

    def set_weights_identity(self, identity: str) -> None:
        """Record new weights. The workers are told first and the scheduler a step or more later;
        the steps in between are skipped."""
        self.weights_identity = identity

    def invalidate_request(self, request: Request) -> None:
        """Scheduler only: discard everything that was computed or loaded for the request."""

    def failure_of(self, request_id: str) -> str | None:
        """Scheduler only: return why a recent request's KV load failed, as a clause."""
        return None

    def discard_requests(self, request_ids: Collection[str]) -> None:
        """Worker only: note the requests for which this step will leave no valid KV cache.

        It is called before each step's metadata is bound. The scheduler invalidates these requests
        when it gets the step's output.
        """
