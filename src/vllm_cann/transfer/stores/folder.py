"""vLLM's shared-storage connector, with a folder for each prompt and a file for each rank.

It keeps vLLM's folder names and its rule for how much of a prompt is cached. Unlike vLLM's, it
saves a chunked prompt only when it is complete, keeps the ranks' files apart, and treats a folder
with missing files as a miss.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import example_connector as example
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorRole
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from vllm_cann.transfer.stores import tensor_files
from vllm_cann.transfer.stores.base import KVStore
from vllm_cann.transfer.stores.caches import BlockRows, digest, identity_of


@dataclass(frozen=True)
class _Copy:
    """One load or save: a request's blocks, and the file row at which they start."""

    request_id: str
    folder: str
    first_row: int
    blocks: list[int]


@dataclass
class _Copies(KVConnectorMetadata):
    loads: list[_Copy] = field(default_factory=list)
    saves: list[_Copy] = field(default_factory=list)


class ExampleConnector(KVStore, example.ExampleConnector):
    """A KV store in a shared folder. It loads and saves layer by layer within the step."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        parallel = vllm_config.parallel_config
        self._identity = identity_of(vllm_config)
        self._ranks = parallel.world_size
        self._rank = parallel.rank % parallel.world_size
        self._copies = _Copies()
        self._hit = "", 0  # the folder and first block of the latest lookup's hit
        self._unsaved: dict[str, Request] = {}
        self._loads: list[tuple[_Copy, dict[str, Tensor]]] = []
        self._saves: list[tuple[_Copy, dict[str, Tensor]]] = []
        self._failed_blocks: set[int] = set()
        self._files = tensor_files.TensorFolder(
            self._kv_transfer_config.kv_connector_extra_config,
            entry_names="[0-9a-f]{32}|[0-9a-f]{64}",
            file_names=r"rank-\d+\.safetensors",
        )

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return True

    @property
    def requires_kv_delivery(self) -> bool:
        return False  # nobody waits for a save

    # In the scheduler

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        if (tokens := self._length(request, False) - num_computed_tokens) <= 0:
            return 0, False
        # A prompt that ends on a block boundary is saved whole, although its last token is
        # recomputed. So two lengths may match.
        for length in {self._length(request, True), self._length(request, False)}:
            if self._is_whole(folder := self._folder(request, length)):
                self._hit = folder, num_computed_tokens // self._block_size
                return tokens, False
        return 0, False

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if num_external_tokens:
            folder, first = self._hit
            count = num_external_tokens // self._block_size
            wanted = blocks.get_block_ids()[0][first : first + count]
            self._copies.loads.append(_Copy(request.request_id, folder, first, wanted))
        if self._kv_transfer_config.is_kv_producer and self._length(request, True):
            self._unsaved[request.request_id] = request

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> KVConnectorMetadata:
        copies, self._copies = self._copies, _Copies()
        counts = scheduler_output.num_scheduled_tokens
        assert self._kv_cache_manager is not None
        for name in self._unsaved.keys() & counts.keys():
            request = self._unsaved[name]
            if request.num_computed_tokens + counts[name] < request.num_prompt_tokens:
                continue
            del self._unsaved[name]
            folder = self._folder(request, length := self._length(request, True))
            if not self._is_whole(folder) and all(folder != save.folder for save in copies.saves):
                blocks = self._kv_cache_manager.get_block_ids(name)[0]
                copies.saves.append(_Copy(name, folder, 0, blocks[: length // self._block_size]))
        return copies

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, None]:
        self._unsaved.pop(request.request_id, None)
        return False, None

    def reset_cache(self) -> bool:
        """Delete this model's entries, for all versions of its weights. Other models' stay."""
        return self._files.clear(self._identity)

    def _length(self, request: Request, is_store: bool) -> int:
        tokens = request.num_prompt_tokens
        lookahead = self._num_hash_lookahead_tokens
        return example.num_cached_tokens(tokens, self._block_size, lookahead, is_store)

    def _folder(self, request: Request, length: int) -> str:
        tokens: Sequence[int] = request.prompt_token_ids or ()
        others = digest(
            self._identity,
            self.cache_key(request),
            [(item.identifier, item.mm_position.offset) for item in request.mm_features],
        )
        key = torch.tensor(tokens[: length + self._num_hash_lookahead_tokens])
        return self._generate_foldername_debug(key, [others])

    def _is_whole(self, folder: str) -> bool:
        return all(tensor_files.shapes_in(*self._file(folder, n)) for n in range(self._ranks))

    def _file(self, folder: str, rank: int) -> tuple[Path, str]:
        """Return a file's path and owner tag. The tag exposes a file copied from another entry."""
        path = Path(folder, f"rank-{rank}.safetensors")
        return path, f"{self._identity}/{path.parent.name}/{rank}"

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._rows = BlockRows(kv_caches)

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        super().bind_connector_metadata(connector_metadata)
        loads = (load for load in connector_metadata.loads if self._may_load(load.request_id))
        self._loads = [(load, self._fetch(load)) for load in loads]
        saves = (save for save in connector_metadata.saves if self._may_save(save.request_id))
        self._saves = [(save, {}) for save in saves]

    def _fetch(self, load: _Copy) -> dict[str, Tensor]:
        """Read a load's rows, or mark its blocks as failed: the file may have changed since the
        scheduler saw it."""
        stored = self._files.load(*self._file(load.folder, self._rank)) or {}
        rows = {name: x[load.first_row :][: len(load.blocks)] for name, x in stored.items()}
        wanted = {name: (len(load.blocks), width) for name, width in self._rows.widths.items()}
        if {name: x.shape for name, x in rows.items() if x.dtype == torch.uint8} == wanted:
            return rows
        self._failed_blocks.update(load.blocks)
        return {}

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Do nothing: `wait_for_layer_load` loads each layer just before it runs."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        for load, layers in self._loads:
            if layer_name in layers:  # a draft model's layer runs once for each draft token
                self._rows.write(layer_name, load.blocks, layers.pop(layer_name))

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        if layer_name not in self._rows.widths:  # it reads another layer's cache
            return
        for save, layers in self._saves:
            if layer_name not in layers:
                shape = len(save.blocks), self._rows.widths[layer_name]
                layers[layer_name] = torch.empty(shape, dtype=torch.uint8, device="cpu")
                self._rows.read(layer_name, save.blocks, layers[layer_name])

    def wait_for_save(self) -> None:
        if self._loads:
            self._agree_on_loads(has_failed=bool(self._failed_blocks))
        for save, layers in self._saves:
            if self._may_save(save.request_id) and layers.keys() == self._rows.widths.keys():
                path, owner = self._file(save.folder, self._rank)
                self._files.save(path, layers, owner)
        self._loads, self._saves = [], []

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self._failed_blocks = self._failed_blocks, set()
        return failed


SharedStorageConnector = ExampleConnector
