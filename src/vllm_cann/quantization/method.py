"""The base of the vLLM quantization methods for linear layers and for experts."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from vllm_cann.config import Settings
from vllm_cann.device import current_backend
from vllm_cann.errors import LaunchError
from vllm_cann.ops import (
    INT8_DYNAMIC,
    QuantizedLinear,
    QuantizedWeight,
    QuantSupport,
    UnsupportedError,
)
from vllm_cann.quantization.scheme import Scheme


class QuantizedMethod(QuantizeMethodBase):
    """Packs a layer's weights for the device once all its tensors have been loaded.

    A reload opens the layer again and copies the new packed weights over the old ones. Addresses do
    not change, so captured graphs stay valid.
    """

    requires_device_loading = False
    scheme: Scheme
    packed_weights: tuple[QuantizedLinear, ...] = ()  # one for each matmul of the layer
    is_open = True  # the layer accepts tensors
    is_tied = False  # the layer is an LM head that is quantized from the embedding

    @property
    def nbytes(self) -> int:
        return sum(packed.nbytes for packed in self.packed_weights)

    @property
    def matrices(self) -> list[Tensor]:
        """The packed tensors of quantized elements, which take nearly all of the layer's memory."""
        tensors = (x for packed in self.packed_weights for x in packed.tensors.values())
        return [
            x for x in tensors if x.dim() > 1 and (x.itemsize == 1 or not x.is_floating_point())
        ]

    @abstractmethod
    def pack(self, layer: Any) -> None:
        """Pack the loaded tensors, and pass the result to `store`."""

    def open(self, layer: Any) -> None:
        self.is_open = True

    def close(self, layer: Any) -> None:
        """Free the tensors that were loaded, and accept no more."""
        self.is_open = False

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.is_open:
            self.pack(layer)
            self.close(layer)

    def store(self, name: str, *weights: QuantizedLinear) -> None:
        """Keep the first packed weights of the layer `name`, and copy later ones into them."""
        if not self.packed_weights:
            self.packed_weights = weights
            return
        if [*map(_layout, self.packed_weights)] != [*map(_layout, weights)]:
            raise LaunchError(
                f"The new tensors of {name} have other groups, offsets, biases or input scales "
                "than those that the engine started with. Start a new engine for them."
            )
        for current, update in zip(self.packed_weights, weights, strict=True):
            for old, new in zip(current.tensors.values(), update.tensors.values(), strict=True):
                if old.dim() == 2 and not old.is_contiguous():
                    old.T.copy_(new.T)  # an NZ matrix can be copied only as it is stored
                else:
                    old.copy_(new)

    @contextmanager
    def refusing(self, name: str, scheme: Scheme) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as reason:
            raise LaunchError(
                f"{name} is {scheme.name}, and {reason}. Serve a W8A8 checkpoint, or a float "
                "one with --quantization w8a8."
            ) from None


def for_backend(weight: QuantizedWeight, dtype: torch.dtype) -> QuantizedWeight:
    """A 4-bit weight with float activations, in the form that the back end multiplies best."""
    if weight.input_spec is not None or weight.spec.bits == 8:
        return weight
    support = current_backend().quant_support
    # Only `cpu` has such kernels. They give activations a scale for each 32 or 64 values.
    if dtype != torch.float32 and support(weight.spec, INT8_DYNAMIC) is QuantSupport.NATIVE:
        return replace(weight, input_spec=INT8_DYNAMIC)
    if weight.spec.dtype == "fp4_e2m1" and support(weight.spec, None) is QuantSupport.REFUSE:
        return weight.fp4_as_int8()
    return weight


def staging_device() -> str:
    """The device that holds a weight until it is packed. A dry run needs only the shape."""
    return "meta" if Settings.from_environment().is_dry_run else "cpu"


def quantized_methods(model: nn.Module) -> dict[nn.Module, QuantizedMethod]:
    """Each quantized layer's method. A wrapper exposes its layer's method too, and is skipped."""
    methods = ((layer, vars(layer).get("quant_method")) for layer in model.modules())
    owners = {method: layer for layer, method in methods if isinstance(method, QuantizedMethod)}
    return {layer: method for method, layer in owners.items()}


def _layout(packed: QuantizedLinear) -> tuple[object, ...]:
    """Everything about a packed weight but its tensors' contents."""
    tensors = [(name, tensor.shape, tensor.dtype) for name, tensor in packed.tensors.items()]
    return type(packed), packed.input_spec, packed.constants, tensors
