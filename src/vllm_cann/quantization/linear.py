"""The vLLM quantization method for linear layers and LM heads."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fusion import quant_activation
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.utils import set_weight_attrs

from vllm_cann.device import current_backend
from vllm_cann.ops import INT8_STATIC, QuantizedActivation, QuantizedLinear, QuantizedWeight
from vllm_cann.ops.quant import row_spec
from vllm_cann.quantization.method import QuantizedMethod, quantized_methods, staging_device
from vllm_cann.quantization.quantize import online_quant_dtype, quantize
from vllm_cann.quantization.scheme import BIAS, INPUT, OFFSETS, SCALES, WEIGHT, Scheme


class QuantizedLinearMethod(QuantizedMethod, LinearMethodBase):
    """The method of a quantized linear layer or LM head.

    Until the layer is packed, its parameters are host tensors that take no memory until written.
    """

    _packed_bias: Tensor | None = None

    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme
        self._shapes: dict[str, tuple[nn.Parameter, torch.Size]] = {}
        self._tied: nn.Parameter | None = None

    @property
    def packed(self) -> QuantizedLinear | None:
        return self.packed_weights[0] if self.packed_weights else None

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self._dtype = params_dtype
        self._input_shards = input_size // input_size_per_partition
        outputs = sum(output_partition_sizes)
        is_static = self.scheme.input_spec == INT8_STATIC

        def add(name: str, columns: int, dtype: torch.dtype, **more: Any) -> None:
            device = staging_device() if name == WEIGHT else "cpu"
            data = torch.empty(outputs, columns, dtype=dtype, device=device)
            layer.register_parameter(name, parameter := nn.Parameter(data, requires_grad=False))
            set_weight_attrs(parameter, {"output_dim": 0, **attributes, **more})
            self._shapes[name] = parameter, data.shape

        if self.scheme.is_online:
            add(WEIGHT, input_size_per_partition, params_dtype, input_dim=1)
            return
        add(WEIGHT, input_size_per_partition, torch.int8, input_dim=1, dummy_weight_value=1)
        add(SCALES, 1, torch.float32, dummy_weight_value=1e-4)
        add(INPUT, 2 if is_static else 0, torch.float32, dummy_weight_value=1)
        add(OFFSETS, 0, torch.float32)
        add(BIAS, 0, torch.float32)

    def resize_parameter(self, name: str, parameter: Any, loaded: Tensor, is_first: bool) -> None:
        """Size a parameter for its tensor. Only the checkpoint shows the number of groups."""
        if name not in (SCALES, OFFSETS, BIAS):
            return
        columns = loaded.shape[1]
        if columns > 1:
            if columns % self._input_shards:
                raise ValueError(f"its groups do not divide among {self._input_shards} ranks")
            columns, parameter.input_dim = columns // self._input_shards, 1
        if is_first:
            parameter.data = parameter.new_zeros(len(parameter), columns)
        elif parameter.shape[1] != columns:
            raise ValueError("its groups are not those of the layers that it is fused with")

    def pack(self, layer: Any) -> None:
        weight = self._quantize(layer) if self.scheme.is_online else self._as_loaded(layer)
        ops = current_backend()
        pack = ops.pack_quantized_head if isinstance(layer, ParallelLMHead) else ops.pack_quantized
        with self.refusing(layer.prefix, self.scheme):
            self.store(layer.prefix, pack(weight, self._dtype))
        self._packed_bias = layer.bias

    def open(self, layer: Any) -> None:
        super().open(layer)
        for parameter, shape in self._shapes.values():
            parameter.data = parameter.new_empty(shape)
        if self._tied is not None:
            layer.weight = self._tied

    def close(self, layer: Any) -> None:
        super().close(layer)
        if layer.weight is not (own := self._shapes[WEIGHT][0]):  # it is the embedding's
            self._tied, layer.weight, self.is_tied = layer.weight, own, True
        for parameter, _ in self._shapes.values():  # in place, as a model's loader may hold them
            parameter.data = parameter.new_empty(0)

    def _quantize(self, layer: Any) -> QuantizedWeight:
        dtype = online_quant_dtype(layer.weight.shape[1], self.scheme)
        values, scales = quantize(layer.weight.data.to(staging_device()), dtype)
        spec = row_spec(dtype, values, scales)
        adds_bias = layer.bias is not None and not getattr(layer, "skip_bias_add", False)
        bias = self._on_one_rank(layer, layer.bias.data.cpu().float()) if adds_bias else None
        return QuantizedWeight(values, scales, spec, self.scheme.input_spec, bias)

    def _as_loaded(self, layer: Any) -> QuantizedWeight:
        values, scales, offsets, bias, input_quant = (
            getattr(layer, name).data for name in (WEIGHT, SCALES, OFFSETS, BIAS, INPUT)
        )
        if layer.bias is not None:  # some models add it themselves, after the matmul has
            layer.bias.data.zero_()
        if values.is_meta:
            scales = values.new_empty(len(values), self.scheme.groups(values.shape[1])).float()
        input_scale, input_offset = input_quant[0].tolist() or (1.0, 0)
        return QuantizedWeight(
            values,
            scales,
            row_spec(self.scheme.dtype, values, scales),
            self.scheme.input_spec,
            bias=self._on_one_rank(layer, bias[:, 0]) if bias.any() else None,
            offsets=offsets if offsets.any() else None,
            input_scale=input_scale,
            input_offset=int(input_offset),
        )

    def _on_one_rank(self, layer: Any, bias: Tensor) -> Tensor | None:
        """Keep a row-parallel layer's bias on rank 0 only, as the ranks' results are summed."""
        return None if self._input_shards > 1 and layer.tp_rank > 0 else bias

    def apply(
        self,
        layer: nn.Module,
        x: Tensor | quant_activation.QuantizedActivation,
        bias: Tensor | None = None,
    ) -> Tensor:
        """`bias` is ignored, because the packed weight includes it."""
        rows = x if isinstance(x, Tensor) else QuantizedActivation(x.data, x.scale)
        return current_backend().quantized_linear(rows, self.packed_weights[0])

    def logits(self, layer: nn.Module, hidden: Tensor, bias: Tensor | None) -> Tensor:
        logits = current_backend().quantized_linear(hidden, self.packed_weights[0], torch.float32)
        # Transformers' models give a head its bias only when that is loaded, after its weight.
        return logits if bias is None or bias is self._packed_bias else logits + bias


def packed_bytes(model: nn.Module) -> int:
    """The memory of the packed quantized weights, which are not among the model's parameters."""
    return sum(method.nbytes for method in quantized_methods(model).values())
