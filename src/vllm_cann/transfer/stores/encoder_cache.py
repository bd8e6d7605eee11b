"""vLLM's example connector for the encoder cache, with one file for each image's embeddings.

The scheduler reads the file and sends the tensor to the workers. If the workers read it, the file
could go bad after the scheduler had decided not to encode the image.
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
    # Items whose file is missing; a worker saves them again.
    lost: set[str] = field(default_factory=set)


class EmbeddingFiles(SupportsCacheKeys, ECExampleConnector):
    """An encoder cache connector that checks each file against the model and its weights."""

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
        self._metadata = _ECMetadata()
        self._asking: Request  # the request that is being scheduled
        # Tensors read in this step and the last, so that a request that waits for blocks does not
        # read its files again at every step.
        self._found: dict[str, Tensor] = {}
        self._found_before: dict[str, Tensor] = {}

    @property
    def _owner(self) -> str:
        return f"{self._identity}/{self.weights_identity}"

    def _path(self, item: str) -> Path:
        # A client may choose its image's id, which must not let it choose a path.
        name = item if _PLAIN_NAME.fullmatch(item) else f"{digest(item)}.hashed"
        return Path(self._generate_filename_debug(name, create_folder=False))

    # In the scheduler

    def set_weights_identity(self, identity: str) -> None:
        super().set_weights_identity(identity)
        self._found, self._found_before = {}, {}

    def reset(self) -> None:
        """Delete this model's files, on a producer only. A consumer keeps them, because requests
        that carry no image data depend on them."""
        if self.is_producer and self.role == ECConnectorRole.SCHEDULER:
            self._files.clear(self._identity)

    def on_new_request(self, request: Request) -> None:
        """Mark the request's images that have no file. An image that is still in the encoder cache
        is not encoded again, so it would otherwise never be saved."""
        if not self.weights_identity:  # no step has run, so the encoder cache is empty
            return
        for item in {feature.identifier for feature in request.mm_features if self.is_producer}:
            if not tensor_files.shapes_in(self._path(item), self._owner):
                self._metadata.lost.add(item)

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
            self._metadata.loads[item] = self._found.pop(item)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> ECConnectorMetadata:
        metadata, self._metadata = self._metadata, _ECMetadata()
        self._found_before, self._found = self._found, {}
        vars(self).pop("_asking", None)
        return metadata

    # In a worker

    def start_load_caches(self, encoder_cache: dict[str, Tensor], **kwargs: Any) -> None:
        metadata: Any = self._get_connector_metadata()
        if get_pp_group().is_first_rank:
            for item in metadata.loads.keys() - encoder_cache.keys():
                encoder_cache[item] = metadata.loads[item].to(current_backend().device)

    def start_save_caches(self, **kwargs: Any) -> None:
        cache = kwargs["encoder_cache"]
        metadata = self._get_connector_metadata()
        assert isinstance(metadata, _ECMetadata)
        for item in metadata.lost & cache.keys():
            self.save_caches(cache, item)
        self.start_load_caches(cache)  # the scheduler counts on these loads on a producer too

    def save_caches(self, encoder_cache: dict[str, Tensor], mm_hash: str, **kwargs: Any) -> None:
        if get_tp_group().is_first_rank:  # all TP ranks have the same tensor
            tensors = {_TENSOR: encoder_cache[mm_hash].cpu().contiguous()}
            self._files.save(self._path(mm_hash), tensors, self._owner)
