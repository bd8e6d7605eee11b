"""The base of the formats that config.json describes by rules, and not layer by layer."""

import re
from abc import abstractmethod
from typing import Any

from vllm_cann.model_loader.checkpoint import Checkpoint
from vllm_cann.quantization.config import CannQuantConfig, Tensors, by_module, is_tower
from vllm_cann.quantization.scheme import Scheme

_AN_EXPERT = r"\.experts\.\d+\."


class SurveyedConfig(CannQuantConfig):
    """A format whose tensors show which layers are quantized.

    The rules alone decide only where there are no tensors, as in `vllm-cann check`.
    """

    has_float_towers = True

    def __init__(self) -> None:
        super().__init__()
        self._surveyed: dict[str, Scheme | None] = {}  # by vLLM's names, once its model is built
        self._lacks_single_experts = False

    @abstractmethod
    def described_scheme(self, module: str) -> Scheme | None:
        """The scheme that the rules give a layer, by vLLM's name."""

    @abstractmethod
    def stored_scheme(self, checkpoint: Checkpoint, module: str) -> Scheme | None:
        """The scheme of a checkpoint's module, which is None unless its tensors are quantized."""

    @abstractmethod
    def layer(
        self, checkpoint: Checkpoint, module: str, names: list[str], scheme: Scheme
    ) -> Tensors:
        """A quantized layer's tensors, by the names in `scheme.py`."""

    def survey(self, checkpoint: Checkpoint) -> None:
        self._lacks_single_experts = _lacks_single_experts(checkpoint)
        modules = by_module(checkpoint)
        self._surveyed = {module: self.stored_scheme(checkpoint, module) for module in modules}

    def survey_mtp_layer(self, checkpoint: Checkpoint) -> None:
        super().survey_mtp_layer(checkpoint)
        self._lacks_single_experts = _lacks_single_experts(checkpoint)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        surveyed = self._surveyed.items()
        self._surveyed = {renamed(hf_to_vllm_mapper, module): s for module, s in surveyed}

    def scheme_of(self, module: str) -> Scheme | None:
        if module in self._surveyed:
            return self._surveyed[module]
        if self._is_stacked_expert(module):
            return None  # stacked experts are not Linear modules, so they were not quantized
        return None if self.has_float_towers and is_tower(module) else self.described_scheme(module)

    def _is_stacked_expert(self, module: str) -> bool:
        """A stack is a tensor of the module `experts` itself. Some models name it otherwise."""
        parent, *leaf = re.split(_AN_EXPERT, module)
        return bool(leaf) and (f"{parent}.experts" in self._surveyed or self._lacks_single_experts)

    def describes(self, module: str) -> bool:
        return module in self._surveyed

    def tensors(self, checkpoint: Checkpoint) -> Tensors:
        for module, names in by_module(checkpoint).items():
            if module == "lm_head" and self.has_tied_head:
                continue
            if scheme := self.stored_scheme(checkpoint, module):
                layer = self.layer(checkpoint, module, names, scheme)
                yield from self.as_served(checkpoint, module, scheme, layer)
            else:
                yield from ((name, checkpoint.read(name)) for name in names)


def _lacks_single_experts(checkpoint: Checkpoint) -> bool:
    return not any(re.search(_AN_EXPERT, name) for name in checkpoint)


def renamed(hf_to_vllm_mapper: Any, module: str) -> str:
    """vLLM's name for a checkpoint's module."""
    weight: str = hf_to_vllm_mapper.map_name(f"{module}.weight") or module
    return weight.removesuffix(".weight")
