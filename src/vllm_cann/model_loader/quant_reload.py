"""New weights for a quantized model that is being served. No address changes."""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from vllm.config import VllmConfig

from vllm_cann.model_loader.checkpoint import Checkpoint, InMemoryCheckpoint
from vllm_cann.model_loader.loader import QuantizedModelLoader, check_caches
from vllm_cann.model_loader.tracker import WeightLoadTracker
from vllm_cann.quantization.config import CannQuantConfig, mtp_prefixes
from vllm_cann.quantization.method import quantized_methods


class QuantizedReload:
    """It takes tensors in the format that the engine started with. The model's float weights must
    be in checkpoint layout until `finish`, which is to be called whatever happens."""

    def __init__(self, config: VllmConfig, model: nn.Module) -> None:
        assert isinstance(config.quant_config, CannQuantConfig)
        self._config, self._model, self._format = config, model, config.quant_config
        self._methods = quantized_methods(model)
        for layer, method in self._methods.items():
            method.open(layer)
        self._filling = WeightLoadTracker(model, self._format, is_first=False)
        self._held: dict[str, Tensor] = {}  # those whose scales may come in a later call
        self._names: set[str] = set()
        self._has_failed = False

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Any of the tensors. The caller may reuse their memory."""

        drafters = mtp_prefixes(self._config.model_config.hf_text_config)

        def ready() -> Iterator[Checkpoint]:
            for name, tensor in tensors:
                if name.startswith(drafters):
                    continue
                self._names.add(name)
                if self._format.stands_alone(name, tensor):
                    yield InMemoryCheckpoint({name: tensor.detach().cpu()})
                else:
                    self._held[name] = tensor.detach().to("cpu", copy=True)

        before = set(self._filling.loaded)
        self._fill(ready())
        if (names := self._format.tensor_names) and self._names.issuperset(names):
            self.flush()
        return self._filling.loaded - before

    @property
    def holds_tensors(self) -> bool:
        return bool(self._held)

    def flush(self) -> None:
        """Load what was held back."""
        held, self._held = self._held, {}
        if held:
            self._fill([InMemoryCheckpoint(held)])

    def load_files(self) -> None:
        """The whole checkpoint that the model's configuration now names."""
        self._fill([QuantizedModelLoader(self._config, self._format).checkpoint])

    def missing(self) -> list[str]:
        """The tensors that a whole model needs beyond those loaded so far."""
        return self._filling.missing(is_whole=True)

    def dropped(self) -> list[str]:
        """What integer layers lack that have had only some of their tensors."""
        return self._filling.missing(is_whole=False)

    def finish(self) -> None:
        """An integer layer with only some of its tensors is an error, and keeps its weights."""
        try:
            if not self._has_failed:
                self.flush()
                if missing := self.dropped():
                    raise InMemoryCheckpoint({}).missing(missing)
        finally:
            self._filling.stop()
            for layer, method in self._methods.items():
                if method.is_tied:
                    method.process_weights_after_loading(layer)
                method.close(layer)

    def _fill(self, checkpoints: Iterable[Checkpoint]) -> None:
        def checked() -> Iterator[Checkpoint]:
            for checkpoint in checkpoints:
                check_caches(self._model, self._config.model_config, self._format, checkpoint)
                yield checkpoint

        try:
            self._filling.load(checked())
        except Exception:
            self._has_failed = True  # so that `finish` does not hide this error behind its effects
            raise
