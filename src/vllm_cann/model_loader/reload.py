"""Replacing a served model's weights in place, so that captured graphs stay valid.

Trainers call `load_weights` once for each bucket of tensors, and never say which bucket is the
last. The first call unpacks the weights. `ReloadSync` has them repacked once every tensor has
arrived, or once the trainer makes a call that ends an update.
"""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import filter as matching
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from vllm.config import LoadConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights

from vllm_cann.distributed.messages import FailedElsewhereError, failing_together
from vllm_cann.errors import LaunchError
from vllm_cann.model_loader.float_reload import FloatReload, Tensors
from vllm_cann.model_loader.packing import PackedWeights
from vllm_cann.model_loader.quant_reload import QuantizedReload
from vllm_cann.model_loader.weights_identity import CheckpointDigest, UpdateDigest
from vllm_cann.quantization.method import quantized_methods

_ROUNDS_PER_RELOAD = 65537  # any number that keeps likely counts apart


class WeightReloader:
    """The owner of a model's weight updates. It replaces the model's `load_weights`."""

    def __init__(
        self,
        config: VllmConfig,
        model: Any,
        weights: PackedWeights,
        require_awake: Callable[[], None],
        digest: UpdateDigest | None,
    ) -> None:
        self._config = config
        self._model = model
        self._weights = weights
        self._require_awake = require_awake
        self._frozen = _frozen_parameters(config, model)
        self._update: FloatReload | QuantizedReload | None = None
        self._unpacking = ExitStack()
        self._invalid: list[str] | None = []  # weights without valid values; None means all
        self.digest = digest  # None unless a connector needs the weights' identity
        self._names: set[str] = set()  # of the tensors that `_update` has had
        # A round is a run of buckets in which no tensor comes twice. Unlike an update, it does not
        # depend on when steps ran, so all ranks count alike.
        self._reloads = 0
        self._rounds = 0  # since the last reload
        self._round_names: set[str] | None = None  # None if the next tensor begins a round
        self.last_bucket_at = 0.0
        self.has_failed = False  # the last reload or bucket
        self.has_changed = self.needs_sync = digest is not None  # since `note_synced`
        model.load_weights = self.load

    @property
    def awaits_buckets(self) -> bool:
        if (update := self._update) is None or not (missing := update.missing()):
            return False
        is_holding = isinstance(update, QuantizedReload) and update.holds_tensors
        # An update that has had only a tied head's copy has not begun.
        return is_holding or missing != self._all_parameters

    @property
    def tag(self) -> int:
        """Equal on ranks that have had the same updates. Reloads that have failed do not count."""
        return (self._reloads * _ROUNDS_PER_RELOAD + self._rounds) % 2**29

    def note_synced(self) -> None:
        self.has_changed = self.needs_sync = False

    @property
    def problem(self) -> str | None:
        """Why the model cannot serve."""
        if (invalid := self._still_invalid()) == []:
            return None
        state = "were discarded" if invalid is None else f"are incomplete, without {_some(invalid)}"
        return f"The model's weights {state}. Load them with reload_weights or model.load_weights."

    def discardable(self) -> list[Tensor]:
        """The tensors that a full update overwrites, so that sleep may discard them."""
        floats = [p for name, p in self._model.named_parameters() if name not in self._frozen]
        methods = quantized_methods(self._model).values()
        return floats + [tensor for method in methods for tensor in method.matrices]

    def note_discarded(self) -> None:
        self._invalid = None
        self._round_names = None
        self.has_changed = self.needs_sync = True

    def load(self, weights: Tensors) -> set[str]:
        """The model's `load_weights` while it is served. It takes any subset of a checkpoint."""
        self._require_awake()
        self.needs_sync = True
        self.last_bucket_at = time.monotonic()
        try:
            loaded = self._load_bucket(weights)
        except BaseException:
            self._note_failure()
            with suppress(ValueError, LaunchError):  # they would only hide the cause
                self.finish_reload()
            raise
        self.has_failed = False
        return loaded

    def _load_bucket(self, weights: Tensors) -> set[str]:
        """Load one bucket. A tensor that arrives a second time starts the next update."""
        pairs = _pairs(weights)
        loaded: set[str] = set()
        needs_validation = isinstance(weights, Collection)
        ahead = list(islice(pairs, 1))
        while ahead:
            if ahead[0][0] in self._names:
                self.finish_reload()
            with self._writing() as update:
                try:
                    if needs_validation and isinstance(update, FloatReload):
                        update.validate(_pairs(weights))
                    rest = self._until_a_repeat(chain([ahead.pop()], pairs), ahead)
                    loaded |= update.load(self._noted(rest))
                except BaseException:
                    self._invalidate_unwritten(update)
                    raise
            needs_validation = False
        return loaded

    def _until_a_repeat(self, tensors: Tensors, repeated: list[tuple[str, Tensor]]) -> Tensors:
        for name, tensor in tensors:
            if name in self._names:
                repeated.append((name, tensor))
                return
            yield name, tensor

    def _noted(self, tensors: Tensors) -> Tensors:
        for name, tensor in tensors:
            if self._round_names is None or name in self._round_names:
                self._rounds += 1
                self._round_names = set()
                if self.digest:
                    self.digest.begin_round()
            self._round_names.add(name)
            self._names.add(name)
            self.has_changed = True
            if self.digest:
                self.digest.add(name, tensor)
            yield name, tensor

    def _note_failure(self) -> None:
        self.has_failed = True
        self._round_names = None
        if self.digest and self.problem:
            self.digest.note_failure()

    def reload(self, tensors: Tensors | None, path: str | None, is_checkpoint_format: bool) -> None:
        """Replace all weights. Float tensors that can be read twice are validated first."""
        if tensors is not None and path is not None:
            raise ValueError("reload_weights takes weights_iterator or weights_path, not both.")
        if tensors is None and not is_checkpoint_format:
            raise ValueError("is_checkpoint_format=False needs weights_iterator.")
        if self._config.quant_config is not None and not is_checkpoint_format:
            raise ValueError("A quantized model takes only is_checkpoint_format=True.")
        self.needs_sync = True
        try:
            self._reload(tensors, path, is_checkpoint_format)
        except BaseException:
            self._note_failure()
            raise
        self.has_failed = False
        self._round_names = None
        self._reloads += 1
        self._rounds = 0

    def _reload(
        self, tensors: Tensors | None, path: str | None, is_checkpoint_format: bool
    ) -> None:
        has_begun = False
        files = None
        try:
            with ExitStack() as ending:
                read = self._read_files if tensors is None else partial(_pairs, tensors)
                with failing_together():
                    self.finish_reload()
                    self._round_names = None
                    ending.callback(self.finish_reload)
                    update = ending.enter_context(self._writing())
                    if tensors is None:
                        ending.enter_context(self._reading_from(path))
                        files = self._open_digest()
                    can_reread = is_checkpoint_format and isinstance(tensors, Collection | None)
                    if isinstance(update, FloatReload) and can_reread:
                        # Check every expert in the files, so that all DP ranks get one result.
                        _require_whole(update.validate(read(), every_expert=tensors is None))
                has_begun = self.has_changed = True
                ending.callback(self._invalidate_unwritten, update)
                with failing_together():
                    source = read() if tensors is None else self._noted(read())
                    if isinstance(update, FloatReload):
                        (update.load if is_checkpoint_format else update.assign)(source)
                    elif tensors is None:
                        update.load_files()
                    else:
                        update.load(source)
                        update.flush()
                    _require_whole(update.missing())
                if files and self.digest:
                    groups = [get_tp_group(), get_pp_group()]
                    self.digest.restart(files.compute(self._model, groups))
        except FailedElsewhereError:
            if has_begun:  # this rank has new weights, and another rank does not
                self.note_discarded()
            raise

    def _open_digest(self) -> CheckpointDigest | None:
        if self.digest is None:
            return None
        try:
            return CheckpointDigest(self._config, self._loader.load_config.load_format)
        except (LaunchError, OSError, ValueError) as error:
            model = self._config.model_config.model
            raise ValueError(f"Cannot read weights from {model}: {error}") from None

    def finish_reload(self) -> None:
        """Pack what was loaded, and rebuild what derives from it."""
        if self._update is None:
            return
        self.needs_sync = True
        with self._own_loader(), self._unpacking:
            try:
                self._update.finish()
                if not self._update.missing():
                    self._note_whole()
                finalize_model_weights(self._model)
            finally:
                invalid = self._still_invalid()
                update = self._update
                self._update = None
                if invalid is not None and isinstance(update, QuantizedReload):
                    invalid = sorted({*invalid, *update.dropped()})
                self._invalid = invalid
                self._names = set()

    def _note_whole(self) -> None:
        is_one_round = self._names <= (self._round_names or set())
        if self.digest and is_one_round and not self._frozen:  # which a trainer need not send
            self.digest.note_whole()

    @contextmanager
    def plain_weights(self) -> Iterator[None]:
        self._require_awake()
        self.finish_reload()
        with _outside_inference(), self._weights.unpacked():
            yield

    def close(self) -> None:
        del self._model.load_weights

    @contextmanager
    def _writing(self) -> Iterator[FloatReload | QuantizedReload]:
        self._require_awake()
        with self._own_loader():
            if self._update is None:
                with ExitStack() as unpacking:
                    unpacking.enter_context(self._weights.unpacked())
                    self._update = (
                        FloatReload(self._model, self._frozen)
                        if self._config.quant_config is None
                        else QuantizedReload(self._config, self._model)
                    )
                    self._unpacking = unpacking.pop_all()
                    self._all_parameters = self._update.missing()
            yield self._update

    def _invalidate_unwritten(self, update: FloatReload | QuantizedReload) -> None:
        """If the update has written anything, the weights that it has not written are stale."""
        if update.missing() != self._all_parameters:
            self._invalid = None

    @contextmanager
    def _own_loader(self) -> Iterator[None]:
        """Restore the model's own `load_weights` within the context."""
        del self._model.load_weights
        try:
            with _outside_inference(), set_current_vllm_config(self._config):
                yield
        finally:
            self._model.load_weights = self.load

    def _still_invalid(self) -> list[str] | None:
        if self._update is None or self._invalid == []:
            return self._invalid
        missing = self._update.missing()
        return missing if self._invalid is None else sorted({*missing} & {*self._invalid})

    @contextmanager
    def _reading_from(self, path: str | None) -> Iterator[None]:
        """Point the model at `path`. Later reloads read it too, unless this one fails."""
        model, load = self._config.model_config, self._config.load_config
        before = model.model, model.model_weights, model.revision
        if path is not None:
            model.model, model.model_weights, model.revision = str(path), "", None
        try:
            loader = get_model_loader(load)
            if not isinstance(loader, DefaultModelLoader):
                if path is None and load.load_format != "dummy":
                    raise ValueError(
                        f"--load-format {load.load_format} cannot be read again. Give "
                        "reload_weights a weights_path with safetensors files."
                    )
                loader = DefaultModelLoader(LoadConfig(download_dir=load.download_dir))
            self._loader = loader
            yield
        except BaseException:
            model.model, model.model_weights, model.revision = before
            raise

    def _read_files(self) -> Tensors:
        model = self._config.model_config
        try:
            yield from self._loader.get_all_weights(model, self._model)
        except Exception as error:  # of the hub, of safetensors or of vLLM
            raise ValueError(f"Cannot read weights from {model.model}: {error}") from None


def _frozen_parameters(config: VllmConfig, model: Any) -> set[str]:
    names = [name for name, _ in model.named_parameters()]
    frozen: set[str] = set()
    for pattern in config.model_config.sleep_preserve_parameter_names:
        if config.quant_config is not None and pattern != "draft.*":
            raise LaunchError(
                "--sleep-preserve-parameter-names is not supported with quantization. Remove it."
            )
        if not (matches := matching(names, pattern)) and pattern != "draft.*":
            raise LaunchError(
                f"--sleep-preserve-parameter-names {pattern} matches no parameter. Their names "
                f"are like {names[0]}."
            )
        frozen.update(matches)
    return frozen


@contextmanager
def _outside_inference() -> Iterator[None]:
    """Leave inference mode, because a parameter cannot take an inference tensor's data."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _pairs(tensors: Any) -> Tensors:
    for pair in tensors:
        match pair:
            case (str(name), Tensor() as tensor):
                yield name, tensor
            case _:
                raise ValueError(
                    "Weights must be pairs of a name and a tensor. vLLM does not carry tensors to "
                    "an engine in another process: use weights_path there, or a worker extension."
                )


def _require_whole(missing: list[str]) -> None:
    if missing:
        raise ValueError(
            f"The new weights lack {_some(missing)}. reload_weights takes them all; "
            "model.load_weights takes any part."
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
