"""Linear layers and embeddings on weights in the back end's own layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from vllm_cann.device import current_backend


class PackedLinearMethod(UnquantizedLinearMethod):
    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return current_backend().linear(x, weight_of(layer).data, bias)


class PackedEmbeddingMethod(UnquantizedEmbeddingMethod):
    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return current_backend().linear(x, weight_of(layer).data, bias)

    def embedding(self, layer: nn.Module, input_: Tensor) -> Tensor:
        return current_backend().embedding(input_, weight_of(layer).data)


_PACKED_METHODS: dict[type, Any] = {
    UnquantizedLinearMethod: PackedLinearMethod,
    UnquantizedEmbeddingMethod: PackedEmbeddingMethod,
}


class PackedWeights:
    """Packs a loaded model's float weights, and gives their layers the methods that read them.

    It walks the model because vLLM finds a plugin's layer classes by exact name. That misses
    subclasses, and a missed embedding would read its tied head's packed weight as plain.
    """

    def __init__(self, model: nn.Module) -> None:
        weights = {}  # by identity, as tied layers share one
        for layer in model.modules():
            if method := _PACKED_METHODS.get(type(getattr(layer, "quant_method", None))):
                layer.quant_method = method()
                weights[id(layer.weight)] = weight_of(layer)
        self._weights = list(weights.values())
        for weight in self._weights:
            weight.data = current_backend().pack_weight(weight.data)

    @contextmanager
    def unpacked(self) -> Iterator[None]:
        """Lend the weights in checkpoint layout, to be read or overwritten. No address changes."""
        ops = current_backend()
        for weight in self._weights:
            weight.data.copy_(ops.unpack_weight(weight.data))
        try:
            yield
        finally:
            for weight in self._weights:
                ops.repack_weight(weight.data, weight.data)


def weight_of(layer: nn.Module) -> Tensor:
    weight = layer.weight
    assert isinstance(weight, Tensor)
    return weight
