"""The vLLM quantization method for linear layers and LM heads."""

from dataclasses import replace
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
from vllm_cann.quantization.groups import LoadedMatrix, dummy_groups, kernel_weights
from vllm_cann.quantization.method import (
    QuantizedMethod,
    for_backend,
    quantized_methods,
    staging_device,
)
from vllm_cann.quantization.quantize import online_quant_dtype, quantize
from vllm_cann.quantization.scheme import BIAS, GROUPS, INPUT, OFFSETS, SCALES, WEIGHT, Scheme


class QuantizedLinearMethod(QuantizedMethod, LinearMethodBase):
    """The method of a quantized linear layer or LM head.

    Until the layer is packed, its parameters are host tensors that take no memory until written.
    """

    _packed_bias: Tensor | None = None
    _groups: Tensor | None = None  # of each input, if they are scattered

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
            device = staging_device() if name in (WEIGHT, SCALES, OFFSETS) else "cpu"
            data = torch.empty(outputs, columns, dtype=dtype, device=device)
            layer.register_parameter(name, parameter := nn.Parameter(data, requires_grad=False))
            set_weight_attrs(parameter, {"output_dim": 0, **attributes, **more})
            self._shapes[name] = parameter, data.shape

        if self.scheme.is_online:
            add(WEIGHT, input_size_per_partition, params_dtype, input_dim=1)
            return
        groups = self.scheme.groups(input_size)
        self._groups = dummy_groups(self.scheme, input_size)
        add(WEIGHT, input_size_per_partition, torch.int8, input_dim=1, dummy_weight_value=1)
        add(SCALES, groups, torch.float32, dummy_weight_value=1e-4)
        add(INPUT, 2 if is_static else 0, torch.float32, dummy_weight_value=1)
        add(OFFSETS, groups * self.scheme.has_offsets, torch.float32, dummy_weight_value=0)
        add(BIAS, 0, torch.float32)
        add(GROUPS, 0, torch.int32, weight_loader=self._load_groups, dummy_weight_value=0)

    def resize_parameter(self, name: str, parameter: Any, loaded: Tensor, is_first: bool) -> None:
        """Size a parameter for the checkpoint's groups, all of which every rank loads."""
        if name == GROUPS:
            if not (is_first or (self._groups is not None and self._groups.equal(loaded[0]))):
                raise ValueError("its g_idx is not that of the layers that it is fused with")
        elif name in (SCALES, OFFSETS, BIAS):
            if is_first:
                parameter.data = parameter.new_zeros(len(parameter), loaded.shape[1])
            elif parameter.shape[1] != loaded.shape[1]:
                raise ValueError("its groups are not those of the layers that it is fused with")

    def _load_groups(self, parameter: Tensor, loaded: Tensor, *shard: Any, **named: Any) -> None:
        self._groups = loaded[0]

    def pack(self, layer: Any) -> None:
        weight = self._quantize(layer) if self.scheme.is_online else self._as_loaded(layer)
        ops = current_backend()
        pack = ops.pack_quantized_head if isinstance(layer, ParallelLMHead) else ops.pack_quantized
        with self.refusing(layer.prefix, self.scheme):
            self.store(layer.prefix, pack(for_backend(weight, self._dtype), self._dtype))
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
        has_offsets = self.scheme.has_offsets or (offsets.numel() and offsets.any())
        input_scale, input_offset = input_quant[0].tolist() or (1.0, 0)
        matrix = LoadedMatrix(values, scales, offsets if has_offsets else None, self._groups)
        rank = layer.tp_rank if self._input_shards > 1 else 0
        return replace(
            kernel_weights(self.scheme, [matrix], rank, self._input_shards)[0],
            bias=self._on_one_rank(layer, bias[:, 0]) if bias.any() else None,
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
