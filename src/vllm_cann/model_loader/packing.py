"""Linear layers and embeddings on weights in the back end's own layout."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from vllm_cann.device import current_backend


class PackedLinearMethod(UnquantizedLinearMethod):
    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return current_backend().linear(x, weight_of(layer).data, bias)


class PackedEmbeddingMethod(UnquantizedEmbeddingMethod):
    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return current_backend().linear(x, weight_of(layer).data, bias)

    def logits(self, layer: nn.Module, hidden: Tensor, bias: Tensor | None) -> Tensor:
        return current_backend().linear(hidden, weight_of(layer).data, bias, torch.float32)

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
        self._model = model
        layers = []
        self._repacking = ExitStack()
        self._users = 0
        for layer in model.modules():
            if method := _PACKED_METHODS.get(type(vars(layer).get("quant_method"))):
                layer.quant_method = method()
                layers.append(layer)
        # By identity, as tied layers share one.
        tables = {id(layer.weight) for layer in layers if _needs_table(layer)}
        self._weights = list({id(layer.weight): weight_of(layer) for layer in layers}.values())
        ops = current_backend()
        for weight in self._weights:
            weight.data = (ops.pack_table if id(weight) in tables else ops.pack_weight)(weight.data)
        self._derive()

    @contextmanager
    def unpacked(self) -> Iterator[None]:
        """Unpack the weights in place, to be read or overwritten, and repack them on exit."""
        if not self._users:
            self._repacking = self._unpack()
        self._users += 1  # an update lasts until the next step, so it may outlive another
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._repacking.close()

    def _unpack(self) -> ExitStack:
        with ExitStack() as repacking:
            repacking.callback(self._derive)
            for weight in self._weights:
                repacking.enter_context(_unpacked(weight))
            for layer in self._model.modules():
                if isinstance(layer, RoutedExperts) and hasattr(layer.quant_method, "unpacked"):
                    repacking.enter_context(layer.quant_method.unpacked(layer))
            return repacking.pop_all()

    def _derive(self) -> None:
        with torch.inference_mode():  # some derived tensors were created in this mode
            for module in self._model.modules():
                if derive := getattr(type(module), "derive_weights", None):
                    derive(module)


def _needs_table(layer: nn.Module) -> bool:
    """An embedding, an output head, or a router that asks for float32 scores."""
    is_wide_router = isinstance(layer, GateLinear) and layer.out_dtype == torch.float32
    return is_wide_router or isinstance(layer.quant_method, PackedEmbeddingMethod)


@contextmanager
def _unpacked(weight: Tensor) -> Iterator[None]:
    ops = current_backend()
    packed = weight.data
    weight.data = ops.plain_alias(packed).copy_(ops.unpack_weight(packed))
    try:
        yield
    finally:
        ops.repack_weight(packed, weight.data)
        weight.data = packed


def weight_of(layer: nn.Module) -> Tensor:
    weight = layer.weight
    assert isinstance(weight, Tensor)
    return weight
