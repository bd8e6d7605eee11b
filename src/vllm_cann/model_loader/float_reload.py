"""New weights for a float model, checked as they arrive. vLLM's loaders cut an oversized tensor to
fit, pad a small expert, and do not notice a missing one."""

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

from vllm_cann.model_loader.quant_tracker import outputs_by_shard
from vllm_cann.moe.method import held_experts

Tensors = Iterable[tuple[str, Tensor]]
_EXPERT_SHARDS = {"w13_weight": ("w1", "w3"), "w2_weight": ("w2",)}


class FloatReload:
    """It watches the parameters until `finish`. They must be in checkpoint layout until then."""

    def __init__(self, model: Any, optional: Collection[str]) -> None:
        self._model, self._optional = model, optional
        self._is_rehearsing = False
        self._watches = {
            name: _ParameterTracker(model, name, parameter)
            for name, parameter in model.named_parameters()
        }
        for watch in self._watches.values():
            watch.parameter.weight_loader = partial(self._load, watch)

    def rehearse(self, tensors: Tensors, every_expert: bool = False) -> list[str]:
        """Check them and write none. Returns what they lack, maybe of other ranks' experts too."""
        before = {watch: set(watch.awaited) for watch in self._watches.values()}
        for watch in before if every_expert else ():
            watch.awaited = set(watch.parts)
        self._is_rehearsing = True
        try:
            self.load(tensors)
            return self.missing()
        finally:
            self._is_rehearsing = False
            for watch, awaited in before.items():
                watch.awaited = awaited

    def load(self, tensors: Tensors) -> set[str]:
        current = ""

        def noted() -> Iterator[tuple[str, Tensor]]:
            nonlocal current
            for name, tensor in tensors:
                current = f"{name}, of shape {[*tensor.shape]},"
                yield name, tensor.detach()  # another object, as vLLM sets attributes on it
                current = ""  # a failure now is the source's own

        try:
            loaded = self._model.load_weights(noted())
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # each of vLLM's models has its own ways to fail here
            if not current:
                raise
            reason = str(error).partition(". The available")[0] or "its shape is wrong"
            if isinstance(error, KeyError):
                reason = f"it has no parameter {reason}"
            raise ValueError(f"The tensor {current} does not fit the model: {reason}.") from None
        names = set(self._watches if loaded is None else loaded)
        for name in names & self._watches.keys():
            if not self._watches[name].was_called:  # the model has copied it by its own means
                self._watches[name].awaited.clear()
        return names

    def assign(self, tensors: Tensors) -> None:
        """Whole parameters, fused as the model has them and under its names."""
        for name, tensor in tensors:
            if (watch := self._watches.get(name)) is None:
                raise ValueError(f"The model has no parameter {name}.")
            if tensor.shape != (shape := watch.parameter.shape):
                raise ValueError(f"{name} has shape {[*tensor.shape]}, and needs {[*shape]}.")
            watch.parameter.data.copy_(tensor)
            watch.awaited.clear()

    def missing(self) -> list[str]:
        return [
            watch.parts[part]
            for name, watch in self._watches.items()
            if name not in self._optional and watch.parameter.numel()
            for part in watch.parts
            if part in watch.awaited
        ]

    def finish(self) -> None:
        for watch in self._watches.values():
            if watch.loader is None:
                del watch.parameter.weight_loader
            else:
                watch.parameter.weight_loader = watch.loader

    def _load(
        self,
        watch: "_ParameterTracker",
        param: Tensor,
        loaded_weight: Tensor,
        *more: Any,
        **options: Any,
    ) -> Any:
        watch.was_called = True
        parts = watch.check(loaded_weight, *more, **options)
        result: Any = True  # as an expert's loader says that the expert is its own
        if not self._is_rehearsing:
            result = (watch.loader or default_weight_loader)(param, loaded_weight, *more, **options)
        watch.awaited.difference_update(parts)
        return result


class _ParameterTracker:
    """A parameter, and the parts in which a checkpoint holds it."""

    def __init__(self, model: Any, name: str, parameter: Any) -> None:
        self.parameter, self.loader = parameter, getattr(parameter, "weight_loader", None)
        self.was_called = False
        path, _, leaf = name.rpartition(".")
        self._layer = layer = model.get_submodule(path)
        self._rows: dict[Any, int] = {}
        self._holds_experts = isinstance(layer, RoutedExperts) and leaf in _EXPERT_SHARDS
        self.parts: dict[Any, str] = {None: name}  # with their names for an error
        if self._holds_experts:
            self.parts = {
                (expert, shard): f"{name} ({shard} of expert {expert})"
                for expert in range(layer.moe_config.num_logical_experts)
                for shard in _EXPERT_SHARDS[leaf]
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
        """Given the arguments of vLLM's loader, the parts that the tensor fills."""
        if self.parameter.is_floating_point() and not (
            loaded.is_floating_point() and loaded.itemsize > 1
        ):
            raise ValueError(f"it is {loaded.dtype}, and the model is not quantized")
        shape, parts = self.parameter.shape, [*self.parts]
        if self._holds_experts:
            given = (
                dict(zip(("weight_name", "shard_id", "expert_id"), more, strict=False)) | options
            )
            parts = [(given["expert_id"], given["shard_id"])]
            moe = self._layer.moe_config
            if parts[0] not in self.parts:
                raise ValueError(f"its layer has {moe.num_logical_experts} experts")
            shape = moe.intermediate_size, self._layer.hidden_size
            shape = shape[::-1] if given["shard_id"] == "w2" else shape
        elif self._rows:
            if (shard := next(iter([*more, *options.values()]), None)) is not None:
                parts = [*shard] if isinstance(shard, tuple) else [shard]
            is_cut = isinstance(self._layer, RowParallelLinear) and len(shape) == 2
            inputs = (self._layer.input_size,) if is_cut else shape[1:]
            shape = sum(self._rows[part] for part in parts), *inputs
        elif more or options or (self.loader and get_tp_group().world_size > 1):
            return parts  # a loader of the model's own, with parts that only it knows
        if [n for n in loaded.shape if n != 1] != [n for n in shape if n != 1]:
            raise ValueError(f"{'an expert' if self._holds_experts else 'it'} needs {[*shape]}")
        return parts
