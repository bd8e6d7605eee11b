"""Loading checkpoints into a quantized model, with errors that name the tensor."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_cann.errors import LaunchError
from vllm_cann.model_loader.checkpoint import Checkpoint
from vllm_cann.model_loader.quant_layer_trackers import (
    LinearTracker,
    MoETracker,
    QuantizedLayerTracker,
)
from vllm_cann.model_loader.shards import failure_reason
from vllm_cann.moe.method import held_experts
from vllm_cann.quantization.config import CannQuantConfig, Tensors

_EXPERT = re.compile(r"\.experts\.(\d+)\.")


class WeightLoadTracker:
    """A load in progress. It wraps the model's weight loaders until `stop` is called."""

    def __init__(self, model: Any, format: CannQuantConfig, is_first: bool) -> None:
        self.loaded: set[str] = set()
        self._model = model
        self._format = format
        format.skipped_experts = _experts_of_other_ranks(model)
        self._reports_loaded = True
        self._checkpoint = Checkpoint([])  # the one being read
        self._layers: dict[str, QuantizedLayerTracker] = {}
        self._others: list[list[str]] = []  # parameters that no tracker watches, by all their names
        names: dict[int, list[str]] = {}
        owned: dict[str, dict[str, nn.Parameter]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if names.setdefault(id(parameter), []) == []:
                module, _, leaf = name.rpartition(".")
                owned.setdefault(module, {})[leaf] = parameter
            names[id(parameter)].append(name)
        for module, parameters in owned.items():
            layer = model.get_submodule(module)
            if isinstance(layer, LinearBase | VocabParallelEmbedding):
                # A model may attach other parameters to the layer, such as a router's bias.
                own = [leaf for leaf, one in parameters.items() if hasattr(one, "weight_loader")]
                taken = {leaf: parameters.pop(leaf) for leaf in own}
                self._layers[module] = LinearTracker(layer, taken, may_keep=is_first)
            elif isinstance(layer, RoutedExperts):
                own = [leaf for leaf in parameters if leaf.startswith(("w13_", "w2_"))]
                own = [leaf for leaf in own if leaf not in ("w13_bias", "w2_bias")]  # never packed
                self._layers[module] = MoETracker(layer, {n: parameters.pop(n) for n in own})
            self._others += (names[id(parameter)] for parameter in parameters.values())

    def load(self, checkpoints: Iterable[Checkpoint]) -> None:
        try:
            loaded = self._model.load_weights(self._tensors(checkpoints))
        except (LaunchError, torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # each of vLLM's models has its own ways to fail here
            if not (name := self._checkpoint.last_read):
                raise
            reason = failure_reason(error)
            raise self._checkpoint.error(
                name,
                f"of shape {self._checkpoint.shape(name)} does not fit the model: {reason}",
                f"Check that it belongs with {self._format.source}, or export it again.",
            ) from None
        self._reports_loaded = loaded is not None
        self.loaded.update(loaded or ())

    def _tensors(self, checkpoints: Iterable[Checkpoint]) -> Tensors:
        for checkpoint in checkpoints:
            self._checkpoint = checkpoint.only(self._is_needed)
            for name, tensor in self._format.tensors(self._checkpoint):
                is_vector = name.endswith(".weight") and tensor.dim() == 1
                if is_vector and not tensor.is_floating_point():
                    raise checkpoint.error(name, "holds integers, where floats belong")
                yield name, tensor
                del tensor  # or it would outlive the reading of the next

    def _is_needed(self, name: str) -> bool:
        """Reading and unpacking other ranks' experts would take most of the time under EP."""
        expert = _EXPERT.search(name)
        return not expert or int(expert[1]) not in self._format.skipped_experts

    def missing(self, is_whole: bool, given: Collection[str] | None = None) -> list[str]:
        """The tensors that have not been loaded.

        Unless `is_whole`, only those of partly loaded quantized layers count. `given` names the
        parameters that were supplied, for a model whose `load_weights` does not report them.
        """
        missing = [
            name
            for module, tracker in self._layers.items()
            if is_whole or (tracker.begun and tracker.is_quantized)
            for name in tracker.missing(self._format, module)
        ]
        if is_whole and (self._reports_loaded or given is not None):
            loaded = self.loaded.union(given or ())
            missing += (names[0] for names in self._others if loaded.isdisjoint(names))
        return missing

    def stop(self) -> None:
        for tracker in self._layers.values():
            tracker.stop()


def _experts_of_other_ranks(model: nn.Module) -> frozenset[int]:
    layers = [layer for layer in model.modules() if isinstance(layer, RoutedExperts)]
    count = max((layer.moe_config.num_logical_experts for layer in layers), default=0)
    return frozenset(range(count)).difference(*map(held_experts, layers))
