"""Reloading a quantized model's weights in place."""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from vllm.config import VllmConfig

from vllm_cann.model_loader.checkpoint import Checkpoint, InMemoryCheckpoint
from vllm_cann.model_loader.loader import QuantizedModelLoader, check_kv_scales
from vllm_cann.model_loader.quant_load_tracker import WeightLoadTracker
from vllm_cann.quantization.config import CannQuantConfig, mtp_prefixes
from vllm_cann.quantization.method import quantized_methods


class QuantizedReload:
    """One update of a quantized model, in the checkpoint format that the engine started with.

    Always call `finish`. The model's float weights must stay unpacked until then.
    """

    def __init__(self, config: VllmConfig, model: nn.Module) -> None:
        assert isinstance(config.quant_config, CannQuantConfig)
        self._config = config
        self._model = model
        self._format = config.quant_config
        self._methods = quantized_methods(model)
        for layer, method in self._methods.items():
            method.open(layer)
        self._tracker = WeightLoadTracker(model, self._format, is_first=False)
        self._deferred: dict[str, Tensor] = {}  # tensors whose scales may come in a later call
        self._names: set[str] = set()
        self._has_failed = False

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Load any subset of a checkpoint. The caller may reuse the tensors' memory afterwards."""

        draft_prefixes = mtp_prefixes(self._config.model_config.hf_text_config)

        def ready() -> Iterator[Checkpoint]:
            for name, tensor in tensors:
                if name.startswith(draft_prefixes):
                    continue
                self._names.add(name)
                if self._format.stands_alone(name, tensor):
                    yield InMemoryCheckpoint({name: tensor.detach().cpu()})
                else:
                    self._deferred[name] = tensor.detach().to("cpu", copy=True)

        before = set(self._tracker.loaded)
        self._load_checkpoints(ready())
        if (names := self._format.tensor_names) and self._names.issuperset(names):
            self.flush()
        return self._tracker.loaded - before

    @property
    def holds_tensors(self) -> bool:
        return bool(self._deferred)

    def flush(self) -> None:
        """Load the tensors that were deferred."""
        deferred, self._deferred = self._deferred, {}
        if deferred:
            self._load_checkpoints([InMemoryCheckpoint(deferred)])

    def load_files(self) -> None:
        """Load the whole checkpoint that the model's configuration now names."""
        self._load_checkpoints([QuantizedModelLoader(self._config, self._format).checkpoint])

    def missing(self) -> list[str]:
        """The tensors that a whole model needs beyond those loaded so far."""
        return self._tracker.missing(is_whole=True)

    def dropped(self) -> list[str]:
        """The missing tensors of quantized layers that are partly loaded."""
        return self._tracker.missing(is_whole=False)

    def finish(self) -> None:
        """End the update. A partly loaded quantized layer raises, and keeps its old weights."""
        try:
            if not self._has_failed:
                self.flush()
                if missing := self.dropped():
                    raise InMemoryCheckpoint({}).missing(missing)
        finally:
            self._tracker.stop()
            for layer, method in self._methods.items():
                if method.is_tied:
                    method.process_weights_after_loading(layer)
                method.close(layer)

    def _load_checkpoints(self, checkpoints: Iterable[Checkpoint]) -> None:
        def checked() -> Iterator[Checkpoint]:
            for checkpoint in checkpoints:
                check_kv_scales(self._model, self._config.model_config, self._format, checkpoint)
                yield checkpoint

        try:
            self._tracker.load(checked())
        except Exception:
            self._has_failed = True  # so that `finish` does not hide this error behind its effects
            raise
