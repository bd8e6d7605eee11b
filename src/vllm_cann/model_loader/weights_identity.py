"""The identity of a model's weights: a digest of every byte of every tensor of its checkpoint.

It is the sum of the tensors' digests. So it does not depend on their order, on the files or buckets
that hold them, or on the parallel layout, and ranks can share the work.
"""

import secrets
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from blake3 import blake3
from torch import Tensor, nn
from vllm.config import LoadConfig, VllmConfig
from vllm.distributed import GroupCoordinator

from vllm_cann.distributed.messages import gather_texts
from vllm_cann.model_loader.checkpoint import Checkpoint
from vllm_cann.model_loader.loader import open_checkpoint
from vllm_cann.quantization.config import CannQuantConfig
from vllm_cann.quantization.method import quantized_methods

_MODULUS = 2**256
_THREADS = 4
_READ_FROM_FILES = "auto", "hf", "safetensors", "mistral", "pt"


def needs_identity(config: VllmConfig) -> bool:
    """Only the plugin's connectors keep caches that outlive an update, or the engine."""
    kv, ec = config.kv_transfer_config, config.ec_transfer_config
    modules = kv and kv.kv_connector_module_path, ec and ec.ec_connector_module_path
    return any(module and module.startswith("vllm_cann.") for module in modules)


def tensor_digest(name: str, tensor: Tensor) -> int:
    digest = blake3(f"{name} {tensor.dtype} {[*tensor.shape]}".encode())
    digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return int.from_bytes(digest.digest())


def sum_of(digests: Iterable[int]) -> int:
    return sum(digests) % _MODULUS


def chained(*digests: int) -> int:
    """A combined digest that, unlike the sum, depends on the order."""
    return int.from_bytes(blake3(repr(digests).encode()).digest())


class CheckpointDigest:
    """The digest of a checkpoint's files. Create it before loading, to detect changed files."""

    def __init__(self, config: VllmConfig, load_format: str) -> None:
        self._config, self._load_format = config, load_format
        self._checkpoint: Checkpoint | None = None
        if load_format in _READ_FROM_FILES:
            load = LoadConfig(load_format, download_dir=config.load_config.download_dir)
            load.ignore_patterns = config.load_config.ignore_patterns
            format = (
                config.quant_config if isinstance(config.quant_config, CannQuantConfig) else None
            )
            self._checkpoint = open_checkpoint(load, config.model_config, format, True)
        self._stamps = self._file_stamps()

    def compute(self, model: nn.Module, groups: list[GroupCoordinator]) -> int:
        """A collective call: every rank of the groups must make it, and each digests a share."""
        rank, ranks = 0, 1
        for group in groups:
            rank = rank * group.world_size + group.rank_in_group
            ranks *= group.world_size
        try:
            total = self._share(model, rank, ranks)
            is_stable = self._file_stamps() == self._stamps
        except Exception:  # of the file system or of safetensors
            is_stable = False
        if not is_stable:  # nobody knows what was loaded, so no cache may match
            total = secrets.randbelow(_MODULUS)
        for group in groups:
            total = sum_of(map(int, gather_texts(str(total), group)))
        return total

    def _share(self, model: nn.Module, rank: int, ranks: int) -> int:
        if self._load_format == "dummy":
            return chained(self._config.model_config.seed) if rank == 0 else 0
        checkpoint = self._checkpoint
        reads_more = ("secondary_weights", "allow_patterns_overrides")
        if checkpoint is None or any(getattr(model, name, None) for name in reads_more):
            return _loaded_digest(model, rank)
        names = [name for name in checkpoint if zlib.crc32(name.encode()) % ranks == rank]
        with ThreadPoolExecutor(_THREADS) as threads:
            return sum_of(threads.map(lambda n: tensor_digest(n, checkpoint.read(n)), names))

    def _file_stamps(self) -> list[tuple[int, int, int]]:
        files: Iterable[Path] = self._checkpoint.files if self._checkpoint else ()
        return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in map(Path.stat, files)]


def _loaded_digest(model: nn.Module, rank: int) -> int:
    """The digest of this rank's packed weights. It matches only under the same parallel layout."""
    methods = quantized_methods(model).values()
    tensors = [*model.parameters(), *(tensor for method in methods for tensor in method.matrices)]
    return sum_of(tensor_digest(f"{rank}/{at}", tensor) for at, tensor in enumerate(tensors))


class UpdateDigest:
    """The digest across updates. A round is a run of buckets in which no tensor repeats."""

    def __init__(self, digest: int) -> None:
        self._before = digest
        self._round: list[int] = []
        self._replaces_all = False

    @property
    def value(self) -> int:
        if not self._round:
            return self._before
        total = sum_of(self._round)
        return total if self._replaces_all else chained(self._before, total)

    def begin_round(self) -> None:
        self.restart(self.value)

    def restart(self, digest: int) -> None:
        self._before = digest
        self._round = []
        self._replaces_all = False

    def add(self, name: str, tensor: Tensor) -> None:
        self._round.append(tensor_digest(name, tensor))

    def note_whole(self) -> None:
        self._replaces_all = True

    def note_failure(self) -> None:
        """Make the digest unique, because it is unknown which tensors were written."""
        self._round.append(secrets.randbelow(_MODULUS))
