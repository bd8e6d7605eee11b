"""vLLM's example connector for the encoder cache: a file for each picture's embeddings.

The scheduler reads a file and sends its tensor to the workers. Only the scheduler can still choose
to encode the picture after all, so no file can go bad between the choice and the load.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorMetadata, ECConnectorRole
from vllm.distributed.ec_transfer.ec_connector.example_connector import ECExampleConnector
from vllm.logger import init_logger
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_cann.device import current_backend
from vllm_cann.scheduler.connector_hooks import SupportsCacheKeys
from vllm_cann.transfer.model_settings import model_settings
from vllm_cann.transfer.stores import tensor_files
from vllm_cann.transfer.stores.caches import digest

logger = init_logger("vllm.cann")

_FORMAT, _TENSOR = "2", "ec_cache"
_PLAIN_NAME = re.compile(r"[\w:-]{1,128}", re.ASCII)


@dataclass
class _ECMetadata(ECConnectorMetadata):
    loads: dict[str, Tensor] = field(default_factory=dict)
    lost: set[str] = field(default_factory=set)  # to be saved again, if the worker has them


class EmbeddingFiles(SupportsCacheKeys, ECExampleConnector):
    def __init__(self, vllm_config: VllmConfig, role: ECConnectorRole) -> None:
        super().__init__(vllm_config, role)
        model = vllm_config.model_config
        self._identity = digest(
            _FORMAT,
            model.dtype,
            model_settings(model),
            model.hf_image_processor_config,
            model.get_multimodal_config().mm_processor_kwargs,
        )
        assert vllm_config.ec_transfer_config is not None
        self._files = tensor_files.TensorFolder(
            vllm_config.ec_transfer_config.ec_connector_extra_config,
            entry_names=r"[\w:-]{1,128}(\.hashed)?",
            file_names=r"encoder_cache\.safetensors",
        )
        self._orders = _ECMetadata()
        self._asking: Request  # the request that is being scheduled
        # A request may wait for blocks. What it has found is kept while each step asks for it.
        self._found: dict[str, Tensor] = {}
        self._found_before: dict[str, Tensor] = {}

    @property
    def _owner(self) -> str:
        return f"{self._identity}/{self.weights_identity}"

    def _path(self, item: str) -> Path:
        # A client may name its picture, and must not choose a path with that.
        name = item if _PLAIN_NAME.fullmatch(item) else f"{digest(item)}.hashed"
        return Path(self._generate_filename_debug(name, create_folder=False))

    # In the scheduler

    def set_weights_identity(self, identity: str) -> None:
        super().set_weights_identity(identity)
        self._found, self._found_before = {}, {}

    def reset(self) -> None:
        """A consumer leaves the files, which requests that bring no picture depend on."""
        if self.is_producer and self.role == ECConnectorRole.SCHEDULER:
            self._files.clear(self._identity)

    def on_new_request(self, request: Request) -> None:
        """A picture that is still in the encoder cache is not encoded, and so not saved."""
        if not self.weights_identity:  # then that cache is empty
            return
        for item in {feature.identifier for feature in request.mm_features if self.is_producer}:
            if not tensor_files.shapes_in(self._path(item), self._owner):
                self._orders.lost.add(item)

    def ensure_cache_available(self, request: Request, num_computed_tokens: int) -> bool:
        self._asking = request
        return True

    def has_cache_item(self, identifier: str) -> bool:
        found = self._found.pop(identifier, self._found_before.get(identifier))
        if found is None:
            path = self._path(identifier)
            found = (self._files.load(path, self._owner) or {}).get(_TENSOR)
        if found is None:
            return False
        features = (item for item in self._asking.mm_features if item.identifier == identifier)
        if {item.mm_position.get_num_embeds() for item in features} != {*found.shape[:1]}:
            logger.warning_once(
                "%s counts as a miss: its size differs.", str(self._path(identifier))
            )
            return False
        self._found[identifier] = found
        return True

    def update_state_after_alloc(self, request: Request, index: int) -> None:
        if (item := request.mm_features[index].identifier) in self._found:
            self._orders.loads[item] = self._found.pop(item)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> ECConnectorMetadata:
        orders, self._orders = self._orders, _ECMetadata()
        self._found_before, self._found = self._found, {}
        vars(self).pop("_asking", None)
        return orders

    # In a worker

    def start_load_caches(self, encoder_cache: dict[str, Tensor], **kwargs: Any) -> None:
        orders: Any = self._get_connector_metadata()
        if get_pp_group().is_first_rank:
            for item in orders.loads.keys() - encoder_cache.keys():
                encoder_cache[item] = orders.loads[item].to(current_backend().device)

    def start_save_caches(self, **kwargs: Any) -> None:
        cache, orders = kwargs["encoder_cache"], self._get_connector_metadata()
        assert isinstance(orders, _ECMetadata)
        for item in orders.lost & cache.keys():
            self.save_caches(cache, item)
        self.start_load_caches(cache)  # as the scheduler believes, also of a mere producer

    def save_caches(self, encoder_cache: dict[str, Tensor], mm_hash: str, **kwargs: Any) -> None:
        if get_tp_group().is_first_rank:  # all have the same
            tensors = {_TENSOR: encoder_cache[mm_hash].cpu().contiguous()}
            self._files.save(self._path(mm_hash), tensors, self._owner)
