"""Reloading a float model's weights.

vLLM's weight loaders silently cut an oversized tensor to fit, pad a small expert, and do not notice
a missing tensor. So each tensor is checked as it arrives.
"""

from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from vllm_cann.model_loader.shards import (
    EXPERT_SHARDS,
    expert_shape,
    failure_reason,
    named_shards,
    outputs_by_shard,
)
from vllm_cann.moe.method import held_experts

Tensors = Iterable[tuple[str, Tensor]]
_SHARDS_BY_PARAMETER = {f"{matmul}_weight": shards for matmul, shards in EXPERT_SHARDS.items()}


class FloatReload:
    """One update of a float model. It wraps the parameters' weight loaders until `finish`.

    The parameters must stay unpacked until then.
    """

    def __init__(self, model: Any, optional: Collection[str]) -> None:
        self._model = model
        self._optional = optional
        self._is_validating = False
        self._trackers = {
            name: _ParameterTracker(model, name, parameter)
            for name, parameter in model.named_parameters()
        }
        for tracker in self._trackers.values():
            tracker.parameter.weight_loader = partial(self._load, tracker)

    def validate(self, tensors: Tensors, every_expert: bool = False) -> list[str]:
        """Check the tensors without writing any, and return the names of those that are missing.

        With `every_expert`, the experts of other ranks count too.
        """
        before = {tracker: set(tracker.awaited) for tracker in self._trackers.values()}
        for tracker in before if every_expert else ():
            tracker.awaited = set(tracker.parts)
        self._is_validating = True
        try:
            self.load(tensors)
            return self.missing()
        finally:
            self._is_validating = False
            for tracker, awaited in before.items():
                tracker.awaited = awaited

    def load(self, tensors: Tensors) -> set[str]:
        current = ""

        def noted() -> Iterator[tuple[str, Tensor]]:
            nonlocal current
            for name, tensor in tensors:
                current = f"{name}, of shape {[*tensor.shape]},"
                yield name, tensor.detach()  # another object, as vLLM sets attributes on it
                current = ""  # an error from here on comes from the iterator

        try:
            loaded = self._model.load_weights(noted())
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # each of vLLM's models has its own ways to fail here
            if not current:
                raise
            reason = failure_reason(error)
            if isinstance(error, KeyError):
                reason = f"it has no parameter {reason}"
            raise ValueError(f"The tensor {current} does not fit the model: {reason}.") from None
        names = set(self._trackers if loaded is None else loaded)
        for name in names & self._trackers.keys():
            if not self._trackers[name].was_called:  # the model has copied it by its own means
                self._trackers[name].awaited.clear()
        return names

    def assign(self, tensors: Tensors) -> None:
        """Overwrite whole parameters. The tensors have the model's own names and fusion."""
        for name, tensor in tensors:
            if (tracker := self._trackers.get(name)) is None:
                raise ValueError(f"The model has no parameter {name}.")
            if tensor.shape != (shape := tracker.parameter.shape):
                raise ValueError(f"{name} has shape {[*tensor.shape]}, and needs {[*shape]}.")
            tracker.parameter.data.copy_(tensor)
            tracker.awaited.clear()

    def missing(self) -> list[str]:
        return [
            tracker.parts[part]
            for name, tracker in self._trackers.items()
            if name not in self._optional and tracker.parameter.numel()
            for part in tracker.parts
            if part in tracker.awaited
        ]

    def finish(self) -> None:
        for tracker in self._trackers.values():
            if tracker.loader is None:
                del tracker.parameter.weight_loader
            else:
                tracker.parameter.weight_loader = tracker.loader

    def _load(
        self,
        tracker: "_ParameterTracker",
        param: Tensor,
        loaded_weight: Tensor,
        *more: Any,
        **options: Any,
    ) -> Any:
        tracker.was_called = True
        parts = tracker.check(loaded_weight, *more, **options)
        result: Any = True  # what an expert's loader returns for a local expert
        if not self._is_validating:
            result = (tracker.loader or default_weight_loader)(
                param, loaded_weight, *more, **options
            )
        tracker.awaited.difference_update(parts)
        return result


class _ParameterTracker:
    """The load state of one parameter: its parts in a checkpoint, and those still awaited."""

    def __init__(self, model: Any, name: str, parameter: Any) -> None:
        self.parameter = parameter
        self.loader = getattr(parameter, "weight_loader", None)
        self.was_called = False
        path, _, leaf = name.rpartition(".")
        self._layer = layer = model.get_submodule(path)
        self._rows: dict[Any, int] = {}
        self._holds_experts = isinstance(layer, RoutedExperts) and leaf in _SHARDS_BY_PARAMETER
        self.parts: dict[Any, str] = {None: name}  # with their names for an error
        if self._holds_experts:
            self.parts = {
                (expert, shard): f"{name} ({shard} of expert {expert})"
                for expert in range(layer.moe_config.num_logical_experts)
                for shard in _SHARDS_BY_PARAMETER[leaf]
            }
        elif isinstance(layer, LinearBase | VocabParallelEmbedding) and leaf in ("weight", "bias"):
            self._rows = outputs_by_shard(layer)
            parent, _, fused = path.rpartition(".")
            names = getattr(model, "packed_modules_mapping", {}).get(fused, ())
            if len(self._rows) > 1 and len(self._rows) == len(names):
                pairs = zip(self._rows, names, strict=True)
                self.parts = {shard: f"{parent}.{part}.{leaf}" for shard, part in pairs}
            elif None not in self._rows:
                self.parts = {shard: f"{name} (part {shard})" for shard in self._rows}
        held = set(held_experts(layer)) if self._holds_experts else None
        self.awaited = {part for part in self.parts if held is None or part[0] in held}

    def check(self, loaded: Tensor, *more: Any, **options: Any) -> Iterable[Any]:
        """Check a call of the weight loader, and return the parts that its tensor fills."""
        if self.parameter.is_floating_point() and not (
            loaded.is_floating_point() and loaded.itemsize > 1
        ):
            raise ValueError(f"it is {loaded.dtype}, and the model is not quantized")
        shape = self.parameter.shape
        parts = [*self.parts]
        if self._holds_experts:
            given = (
                dict(zip(("weight_name", "shard_id", "expert_id"), more, strict=False)) | options
            )
            parts = [(given["expert_id"], given["shard_id"])]
            moe = self._layer.moe_config
            if parts[0] not in self.parts:
                raise ValueError(f"its layer has {moe.num_logical_experts} experts")
            shape = expert_shape(self._layer, given["shard_id"])
        elif self._rows:
            parts = named_shards(more, options) or parts
            is_row_parallel = isinstance(self._layer, RowParallelLinear) and len(shape) == 2
            inputs = (self._layer.input_size,) if is_row_parallel else shape[1:]
            shape = sum(self._rows[part] for part in parts), *inputs
        elif more or options or (self.loader and get_tp_group().world_size > 1):
            return parts  # the model has a custom loader, so the right shape is unknown
        if [n for n in loaded.shape if n != 1] != [n for n in shape if n != 1]:
            raise ValueError(f"{'an expert' if self._holds_experts else 'it'} needs {[*shape]}")
        return parts
