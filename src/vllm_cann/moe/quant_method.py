"""The vLLM quantization method for routed experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.utils import set_weight_attrs

from vllm_cann.device import current_backend
from vllm_cann.model_loader.shards import EXPERT_SHARDS
from vllm_cann.moe.method import MoEMethod, held_experts
from vllm_cann.ops import QuantizedWeight
from vllm_cann.ops.moe import PackedExperts
from vllm_cann.ops.quant import row_spec
from vllm_cann.quantization.groups import LoadedMatrix, dummy_groups, kernel_weights
from vllm_cann.quantization.method import QuantizedMethod, for_backend, staging_device
from vllm_cann.quantization.quantize import online_quant_dtype, quantize
from vllm_cann.quantization.scheme import GROUPS, OFFSETS, SCALES, WEIGHT, Scheme


class QuantizedMoEMethod(QuantizedMethod, MoEMethod):
    """The method of a layer of quantized experts.

    The layer's parameters are empty: their weight loaders collect the tensors here. Floats are
    quantized as they arrive, so the host holds at most one layer's quantized weights.
    """

    def __init__(self, moe: Any, schemes: dict[str, Scheme]) -> None:
        super().__init__(moe)
        self.schemes = schemes
        self.scheme = schemes["w13"]
        self._loaded: dict[tuple[int, str, str], Tensor] = {}  # by expert, projection and kind

    def packed(self, layer: RoutedExperts) -> tuple[PackedExperts, PackedExperts]:
        gate_up, down = self.packed_weights
        return gate_up, down

    def create_weights(self, layer: nn.Module, *sizes: Any, **attributes: Any) -> None:
        for matmul, scheme in self.schemes.items():
            optional = [OFFSETS] * (scheme.input_spec is None) + [GROUPS] * scheme.is_scattered
            for kind in kinds_of(scheme) + optional:
                is_integer = kind in (WEIGHT, GROUPS) and not scheme.is_online
                data = torch.empty(0, dtype=torch.int8 if is_integer else None, device="cpu")
                layer.register_parameter(f"{matmul}_{kind}", nn.Parameter(data, False))
                loader = partial(self._load, layer, scheme, kind)
                set_weight_attrs(getattr(layer, f"{matmul}_{kind}"), {"weight_loader": loader})

    def _load(
        self,
        layer: Any,
        scheme: Scheme,
        kind: str,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        if (expert := expert_id) not in held_experts(layer):
            return False
        ranks, rank = layer.moe_config.tp_size, layer.moe_config.tp_rank
        share = loaded_weight
        side = int(shard_id == "w2")  # the dimension that TP shards
        if kind == GROUPS:
            share = share[0]
            partner = {"w1": "w3", "w3": "w1"}.get(shard_id, "")
            if not self._loaded.get((expert, partner, kind), share).equal(share):
                raise ValueError("its g_idx is not that of the projection that it is fused with")
        elif kind == WEIGHT or not side:  # every rank loads the scales of all groups
            share = share.chunk(ranks, side)[rank]
        if scheme.is_online:
            floats = share.to("cpu", layer.params_dtype)
            dtype = online_quant_dtype(floats.shape[1], scheme)
            share, self._loaded[expert, shard_id, SCALES] = quantize(floats, dtype)
        alike = (t for (_, s, k), t in self._loaded.items() if (s[1] == "2", k) == (side, kind))
        if next(alike, share).shape != share.shape:
            raise ValueError("its groups are not those of the other experts")
        self._loaded[expert, shard_id, kind] = share
        return True

    def pack(self, layer: Any) -> None:
        ops = current_backend().moe
        dtype = layer.params_dtype
        local = held_experts(layer)
        distinct = sorted(set(local)) if self._loaded else local[:1]  # or --load-format dummy
        has_offsets = any(t.any() for (_, _, kind), t in self._loaded.items() if kind == OFFSETS)
        packed = []
        for matmul, scheme in self.schemes.items():
            split = (self.moe.tp_rank, self.moe.tp_size) if matmul == "w2" else (0, 1)
            if self._loaded:
                matrices = [self._take(matmul, expert, has_offsets) for expert in distinct]
            else:
                sizes = layer.intermediate_size_per_partition, layer.hidden_size
                outputs, inputs = (2 * sizes[0], sizes[1]) if matmul == "w13" else sizes[::-1]
                matrices = [_dummy_matrix(scheme, outputs, inputs, split[1])]
            if scheme.is_online:
                weights = [_online_weight(scheme, matrix) for matrix in matrices]
            else:
                weights = kernel_weights(scheme, matrices, *split)
            del matrices
            weights = [for_backend(weight, dtype) for weight in weights]
            by_expert = dict(zip(distinct, weights, strict=True))
            with self.refusing(layer.layer_name, scheme):
                packed.append(
                    ops.pack_quantized([by_expert.get(e, weights[0]) for e in local], dtype)
                )
        self.store(layer.layer_name, *packed)

    def _take(self, matmul: str, expert: int, has_offsets: bool) -> LoadedMatrix:
        """Remove an expert's tensors from those loaded, and join its gate and up projections."""
        scheme = self.schemes[matmul]
        shards = EXPERT_SHARDS[matmul]

        def joined(kind: str) -> Tensor:
            parts = [self._loaded.pop((expert, shard, kind), None) for shard in shards]
            return torch.cat([blank if part is None else part for part in parts])

        blank = torch.zeros_like(self._loaded[expert, shards[0], SCALES])
        offsets = (
            joined(OFFSETS)
            if scheme.has_offsets or (has_offsets and not scheme.input_spec)
            else None
        )
        groups = self._loaded.get((expert, shards[0], GROUPS))
        return LoadedMatrix(joined(WEIGHT), joined(SCALES), offsets, groups)

    def close(self, layer: Any) -> None:
        super().close(layer)
        self._loaded.clear()


def _online_weight(scheme: Scheme, matrix: LoadedMatrix) -> QuantizedWeight:
    values, scales, *_ = matrix
    spec = row_spec(online_quant_dtype(values.shape[1], scheme), values, scales)
    return QuantizedWeight(values, scales, spec, scheme.input_spec)


def _dummy_matrix(scheme: Scheme, outputs: int, inputs: int, ranks: int) -> LoadedMatrix:
    """`inputs` are those of one of the `ranks` that divide them."""
    device = staging_device()
    if scheme.is_online:
        floats = torch.full((outputs, inputs), 1e-4, device=device)
        return LoadedMatrix(*quantize(floats, online_quant_dtype(inputs, scheme)))
    values = torch.ones(outputs, inputs, dtype=torch.int8, device=device)
    shape = outputs, scheme.groups(inputs * ranks)
    scales = torch.full(shape, 1e-4, dtype=torch.float32, device=device)
    offsets = torch.zeros_like(scales) if scheme.has_offsets else None
    return LoadedMatrix(values, scales, offsets, dummy_groups(scheme, inputs * ranks))


def kinds_of(scheme: Scheme | None) -> list[str]:
    """The tensors that each projection must load."""
    return [WEIGHT] if scheme is None or scheme.is_online else [WEIGHT, SCALES]


def projection_names(layer: Any) -> dict[str, str]:
    """The checkpoint's name for each of an expert's projections, by vLLM's shard id."""
    names = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
    return {shard: name for shard, name in zip(("w1", "w3", "w2"), names, strict=True) if name}
