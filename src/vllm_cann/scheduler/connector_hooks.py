"""How the plugin's own connectors learn which weights a cache belongs to."""

from collections.abc import Callable, Collection

from vllm.v1.request import Request


class SupportsCacheKeys:
    """A mixin for a KV or encoder connector. All its methods are called between steps."""

    weights_identity = ""  # known before the first request is scheduled, but not when it is added
    # In the scheduler. It covers all that a request's KV cache depends on beside its tokens and
    # media: the weights, its adapter's content, its rope and the client's `cache_salt`. Read it
    # once the request is being scheduled. It holds until `invalidate_request`.
    cache_key: Callable[[Request], str]

    def set_weights_identity(self, identity: str) -> None:
        """In the workers, and a step or more later in the scheduler. Steps between are skipped."""
        self.weights_identity = identity

    def invalidate_request(self, request: Request) -> None:
        """In the scheduler: nothing that has been computed or loaded for it may be used."""

    def failure_of(self, request_id: str) -> str | None:
        """In the scheduler: why a recent request's KV cache could not be loaded, as a clause."""
        return None

    def discard_requests(self, request_ids: Collection[str]) -> None:
        """In a worker, before each step's metadata is bound: the step will leave no valid KV cache
        for these requests. The scheduler invalidates them once it has the step's output."""
