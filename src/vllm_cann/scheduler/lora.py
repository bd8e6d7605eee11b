"""The scheduler's view of LoRA adapters: their content, and which of them occupy a slot.

A request is admitted only after a worker has loaded its adapter and reported a digest of it.
Requests with a bad adapter therefore never run, and cached blocks are keyed by adapter content.
"""

from collections import Counter
from collections.abc import Iterable
from weakref import WeakKeyDictionary, WeakSet

from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

MOST_TIMES_OVERTAKEN = 8  # after that, later requests wait so that a slot comes free


class LoRATracker:
    """The admission control for requests that use a LoRA adapter."""

    def __init__(self, max_loras: int) -> None:
        self._max_loras = max_loras
        self.pinned: frozenset[int] = frozenset()
        self._digests: dict[int, str] = {}
        self._generations = Counter[str]()  # by adapter name; see `forget_blocks`
        self._loading: set[int] = set()  # adapters that in-flight steps are loading
        self._reloaded = WeakSet[Request]()  # `load_inplace` requests whose reload is done
        self._times_overtaken = WeakKeyDictionary[Request, int]()
        # State of the step that is being built.
        self._without_slot: list[Request] = []  # refused a slot, and not yet overtaken
        self._is_slot_owed = False
        self._in_slots: set[int] = set()
        self.to_load: dict[str, LoRARequest] = {}

    def begin_step(self, running: Iterable[Request]) -> None:
        self._in_slots = {r.lora_request.lora_int_id for r in running if r.lora_request}
        self._in_slots |= self.pinned | self._loading
        self.to_load = {}
        self._without_slot = []
        self._is_slot_owed = False

    def admits(self, request: Request) -> bool:
        """Whether the request's adapter is loaded and has a slot. If needed, queue its load."""
        adapter = request.lora_request
        assert adapter is not None
        lora_id = adapter.lora_int_id
        if lora_id in self._loading:
            return False
        # If pinned adapters fill every slot, let the load run so that it fails with the cause.
        is_hopeless = len(self.pinned - {lora_id}) >= self._max_loras
        if not is_hopeless and not self._take_slot(request, lora_id):
            return False
        must_reload = adapter.load_inplace and request not in self._reloaded
        if lora_id in self._digests and not (must_reload or is_hopeless):
            return True
        self._loading.add(lora_id)
        self.to_load[request.request_id] = adapter
        return False

    def _take_slot(self, request: Request, lora_id: int) -> bool:
        if lora_id in self.pinned:
            return True
        if self._is_slot_owed:
            return False
        if len(self._in_slots | {lora_id}) > self._max_loras:
            self._without_slot.append(request)
            self._is_slot_owed = self._times_overtaken.get(request, 0) >= MOST_TIMES_OVERTAKEN
            return False
        for earlier in self._without_slot:
            self._times_overtaken[earlier] = self._times_overtaken.get(earlier, 0) + 1
        self._without_slot = []
        self._in_slots.add(lora_id)
        return True

    def digests_in_slots(self) -> dict[int, str]:
        known = self._in_slots & self._digests.keys()
        return {lora_id: self._digests[lora_id] for lora_id in known}

    def digest(self, adapter: LoRARequest) -> str:
        return self._digests.get(adapter.lora_int_id, "")

    def generation(self, adapter: LoRARequest) -> int:
        return self._generations[adapter.lora_name]

    def note_loaded(self, adapter: LoRARequest, request: Request | None) -> None:
        """Record that the step with this load has ended. `request` is None if it did not run."""
        self._loading.discard(adapter.lora_int_id)
        if request is not None:
            self._reloaded.add(request)

    def update_digests(self, reported: dict[int, str | None]) -> set[int]:
        """Store the workers' digests. Returns the ids of the adapters whose content changed."""
        changed = set()
        for lora_id, digest in reported.items():
            if self._digests.pop(lora_id, digest) != digest:
                changed.add(lora_id)
            if digest is not None:
                self._digests[lora_id] = digest
        return changed

    def forget_blocks(self, names: set[str]) -> None:
        """Change these adapters' cache keys. In-flight steps have cached blocks under the digest of
        content that did not compute them."""
        self._generations.update(names)
