"""Per-layer load trackers for a quantized model.

vLLM's weight loaders silently cut an oversized tensor to fit, and do not notice that a quantized
layer misses a tensor. A tracker wraps a layer's loaders to check both.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_cann.model_loader.shards import (
    EXPERT_SHARDS,
    expert_shape,
    named_shards,
    outputs_by_shard,
)
from vllm_cann.moe.method import held_experts
from vllm_cann.moe.quant_method import kinds_of, projection_names
from vllm_cann.quantization.config import CannQuantConfig
from vllm_cann.quantization.linear import QuantizedLinearMethod
from vllm_cann.quantization.method import QuantizedMethod
from vllm_cann.quantization.scheme import BIAS, INPUT, SCALES, WEIGHT


class _ClosedLoader:
    """The weight loader of a quantized parameter outside a load, when nothing would pack it."""

    def __init__(self, load: Any) -> None:
        self.load = load

    def __call__(self, *arguments: Any, **options: Any) -> None:
        raise ValueError(
            "A quantized model's weights cannot be loaded directly. Use the worker's "
            "reload_weights, or the whole model's load_weights."
        )


class QuantizedLayerTracker(ABC):
    """The tracker of one layer. It packs a quantized layer as soon as the layer is complete."""

    def __init__(self, layer: Any, parameters: dict[str, Any]) -> None:
        self.layer = layer
        self.is_quantized = isinstance(layer.quant_method, QuantizedMethod)
        self.awaited: dict[str, set[Any]] = {}  # by parameter: its shards
        self.begun: set[str] = set()
        self._loaders: list[tuple[Any, Any]] = []
        for name, parameter in parameters.items():
            if load := getattr(parameter, "weight_loader", None):
                load = load.load if isinstance(load, _ClosedLoader) else load
                self._loaders.append((parameter, load))
                parameter.weight_loader = partial(self._load, name, load)

    def stop(self) -> None:
        for parameter, load in self._loaders:
            parameter.weight_loader = _ClosedLoader(load) if self.is_quantized else load

    @abstractmethod
    def missing(self, format: CannQuantConfig, module: str) -> list[str]:
        """The checkpoint's names for the tensors that have not been loaded yet."""

    @abstractmethod
    def _load(self, name: str, load: Any, *arguments: Any, **options: Any) -> Any: ...

    def _arrived(self, name: str, shards: Iterable[Any], can_pack: bool = True) -> None:
        self.begun.add(name)
        self.awaited.get(name, set()).difference_update(shards)
        if can_pack and self.is_quantized and not any(self.awaited.values()):
            self.layer.quant_method.process_weights_after_loading(self.layer)

    def _check_type(self, parameter: Tensor, loaded: Tensor) -> None:
        if loaded.dtype.is_floating_point != parameter.dtype.is_floating_point:
            kind = "float" if parameter.dtype.is_floating_point else "quantized"
            raise ValueError(f"it is {loaded.dtype}, and its layer is described as {kind}")
        if loaded.dtype.is_floating_point and loaded.itemsize == 1:
            raise ValueError(f"it is {loaded.dtype}, which this format has no scales for")
        if not getattr(self.layer.quant_method, "is_open", True):
            raise ValueError("its layer has had all its tensors already")


class MoETracker(QuantizedLayerTracker):
    """The tracker of a layer of routed experts."""

    def __init__(self, layer: Any, parameters: dict[str, Any]) -> None:
        super().__init__(layer, parameters)
        schemes = getattr(layer.quant_method, "schemes", {})
        self._names = projection_names(layer)
        self._held = experts = set(held_experts(layer))
        for matmul, shards in EXPERT_SHARDS.items():
            for kind in kinds_of(schemes.get(matmul)):
                self.awaited[f"{matmul}_{kind}"] = {(e, s) for e in experts for s in shards}

    def missing(self, format: CannQuantConfig, module: str) -> list[str]:
        module = format.experts_name(self.layer.layer_name)
        return [
            f"{module}.{expert}.{self._names[shard]}.{name.partition('_')[2]}"
            for name, shards in self.awaited.items()
            for expert, shard in sorted(shards)
        ]

    def _load(
        self,
        name: str,
        load: Any,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> Any:
        if expert_id not in self._held:  # it may come after the layer is complete
            return False
        self._check_type(param, loaded_weight)
        outputs, inputs = expert_shape(self.layer, shard_id)
        if name.endswith(WEIGHT) and loaded_weight.shape != (outputs, inputs):
            raise ValueError(f"its expert has {outputs} outputs and {inputs} inputs")
        result = load(param, loaded_weight, weight_name, shard_id, expert_id, return_success)
        self._arrived(name, [(expert_id, shard_id)])
        return result


class LinearTracker(QuantizedLayerTracker):
    """The tracker of a linear layer or an embedding."""

    def __init__(self, layer: Any, parameters: dict[str, Any], may_keep: bool) -> None:
        super().__init__(layer, parameters)
        self._may_keep = may_keep and isinstance(layer, VocabParallelEmbedding)
        method = layer.quant_method
        self._method = method if isinstance(method, QuantizedLinearMethod) else None
        self._outputs = outputs_by_shard(layer)
        self._input_quant: Tensor | None = None
        needed = list(parameters)
        if self._method and not self._method.scheme.is_online:
            needed = [WEIGHT, *([BIAS] if "bias" in parameters else []), SCALES]
        self.awaited = {name: set(self._outputs) for name in needed}

    def missing(self, format: CannQuantConfig, module: str) -> list[str]:
        parts = format.parts_of(module)
        names = parts if len(parts) == len(self._outputs) else parts[:1] * len(self._outputs)
        missing = (
            f"{part}.{'bias' if name == BIAS else name}"
            for name, shards in self.awaited.items()
            for part, shard in zip(names, self._outputs, strict=True)
            if shard in shards
        )
        return list(dict.fromkeys(missing))

    def _load(
        self, name: str, load: Any, parameter: Any, loaded: Tensor, *more: Any, **options: Any
    ) -> None:
        shards = named_shards(more, options) or self._outputs
        self._check(name, parameter, loaded, sum(self._outputs[one] for one in shards))
        if self._method:
            self._method.resize_parameter(name, parameter, loaded, is_first=name not in self.begun)
        if self._can_keep(parameter, loaded):
            parameter.data = loaded
        else:
            load(parameter, loaded, *more, **options)
        self._arrived(name, shards, can_pack=WEIGHT in self.awaited)  # a tied head is packed later

    def _can_keep(self, parameter: Any, loaded: Tensor) -> bool:
        """Whether to use the tensor itself. Copying an embedding would set the peak memory."""
        return self._may_keep and all(
            getattr(parameter, key) == getattr(loaded, key) for key in ("shape", "dtype", "device")
        )

    def _check(self, name: str, parameter: Any, loaded: Tensor, outputs: int) -> None:
        self._check_type(parameter, loaded)
        if name == WEIGHT and parameter.dim() == 3:  # a convolution that is built as a linear layer
            loaded = loaded.flatten(1)
        if name == WEIGHT and loaded.shape != (outputs, self.layer.input_size):
            raise ValueError(f"its layer has {outputs} outputs and {self.layer.input_size} inputs")
        if name == "bias" and loaded.shape != (outputs,):
            raise ValueError(f"its layer has {outputs} outputs")
        if name == INPUT:
            if self._input_quant is None:
                self._input_quant = loaded[0]
            if not loaded[0].allclose(self._input_quant, rtol=1e-3, atol=0):
                raise ValueError("its scale or offset is not that of the layers it is fused with")
