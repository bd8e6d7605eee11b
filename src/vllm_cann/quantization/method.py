"""What linear layers and experts on integer weights share: they are packed once all their tensors
are in, and packed again, at the same addresses, when new ones come."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from vllm_cann.config import Settings
from vllm_cann.errors import LaunchError
from vllm_cann.ops import UnsupportedError
from vllm_cann.quantization.scheme import Scheme


class QuantizedMethod(QuantizeMethodBase):
    requires_device_loading = False
    scheme: Scheme
    kept: Any = None  # what the back end has packed
    is_open = True  # its layer takes tensors
    is_tied = False  # it is a head that is made from the embedding

    @property
    def nbytes(self) -> int:
        return int(self.kept.nbytes)

    @property
    def integers(self) -> list[Tensor]:
        """Nearly all of its memory."""
        return [x for x in _tensors(self.kept) if x.dim() > 1 and not x.is_floating_point()]

    @abstractmethod
    def pack(self, layer: Any) -> None:
        """Ends in `keep`."""

    def open(self, layer: Any) -> None:
        self.is_open = True

    def close(self, layer: Any) -> None:
        """Drop what was loaded."""
        self.is_open = False

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.is_open:
            self.pack(layer)
            self.close(layer)

    def keep(self, name: str, packed: Any) -> None:
        if self.kept is None:
            self.kept = packed
            return
        if _outline(self.kept) != _outline(packed):
            raise LaunchError(
                f"The new tensors of {name} have other groups, offsets, biases or input scales "
                "than those that the engine started with. Start a new engine for them."
            )
        for old, new in zip(_tensors(self.kept), _tensors(packed), strict=True):
            is_turned = old.dim() == 2 and not old.is_contiguous()  # NZ is copied only as stored
            old.T.copy_(new.T) if is_turned else old.copy_(new)

    @contextmanager
    def refusing(self, name: str, scheme: Scheme) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as reason:
            raise LaunchError(
                f"{name} is {scheme.name}, and {reason}. Serve a W8A8 checkpoint, or a float "
                "one with --quantization w8a8."
            ) from None


def staging_device() -> str:
    """Where a weight waits to be packed. A dry run needs only its shape."""
    return "meta" if Settings.from_environment().is_dry_run else "cpu"


def quantized_methods(model: nn.Module) -> dict[nn.Module, QuantizedMethod]:
    """By the layer that each belongs to. Its wrappers show its method too, and come first."""
    methods = ((layer, vars(layer).get("quant_method")) for layer in model.modules())
    owners = {method: layer for layer, method in methods if isinstance(method, QuantizedMethod)}
    return {layer: method for method, layer in owners.items()}


def _leaves(packed: Any) -> Iterator[Any]:
    """The tensors and the plain values of a packed layer."""
    if isinstance(packed, dict):
        packed = list(packed.items())
    elif hasattr(packed, "__dict__") and not isinstance(packed, Tensor | int | str):
        packed = type(packed).__name__, vars(packed)
    if isinstance(packed, list | tuple):
        for part in packed:
            yield from _leaves(part)
    else:
        yield packed


def _outline(packed: Any) -> list[Any]:
    """What graphs have recorded of a packed layer by value."""
    return [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in _leaves(packed)]


def _tensors(packed: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(packed) if isinstance(leaf, Tensor)]
