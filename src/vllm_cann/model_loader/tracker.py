"""Handing checkpoints to a model, with errors that name the tensor."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_cann.errors import LaunchError
from vllm_cann.model_loader.checkpoint import Checkpoint
from vllm_cann.model_loader.quant_tracker import LinearTracker, MoETracker, QuantizedLayerTracker
from vllm_cann.quantization.config import CannQuantConfig, Tensors


class WeightLoadTracker:
    """It watches the model's layers until `stop`."""

    def __init__(self, model: Any, format: CannQuantConfig, is_first: bool) -> None:
        self.loaded: set[str] = set()
        self._model, self._format = model, format
        self._says_what_it_loads = True
        self._checkpoint = Checkpoint([])  # the one being read
        self._intakes: dict[str, QuantizedLayerTracker] = {}
        self._others: list[list[str]] = []  # parameters that no intake watches, by all their names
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
                # A model may hang others on it, as on a router its bias.
                own = [leaf for leaf, one in parameters.items() if hasattr(one, "weight_loader")]
                taken = {leaf: parameters.pop(leaf) for leaf in own}
                self._intakes[module] = LinearTracker(layer, taken, may_keep=is_first)
            elif isinstance(layer, RoutedExperts):
                own = [leaf for leaf in parameters if leaf.startswith(("w13_", "w2_"))]
                self._intakes[module] = MoETracker(layer, {n: parameters.pop(n) for n in own})
            self._others += (names[id(parameter)] for parameter in parameters.values())

    def load(self, checkpoints: Iterable[Checkpoint]) -> None:
        try:
            loaded = self._model.load_weights(self._tensors(checkpoints))
        except (LaunchError, torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # each of vLLM's models has its own ways to fail here
            if not (name := self._checkpoint.last_read):
                raise
            reason = str(error).partition(". The available")[0] or "its shape is wrong"
            raise self._checkpoint.error(
                name,
                f"of shape {self._checkpoint.shape(name)} does not fit the model: {reason}",
                f"Check that it belongs with {self._format.source}, or export it again.",
            ) from None
        self._says_what_it_loads = loaded is not None
        self.loaded.update(loaded or ())

    def _tensors(self, checkpoints: Iterable[Checkpoint]) -> Tensors:
        for checkpoint in checkpoints:
            self._checkpoint = checkpoint
            for name, tensor in self._format.tensors(checkpoint):
                is_vector = name.endswith(".weight") and tensor.dim() == 1
                if is_vector and not tensor.is_floating_point():
                    raise checkpoint.error(name, "holds integers, where floats belong")
                yield name, tensor
                del tensor  # or it would outlive the reading of the next

    def missing(self, is_whole: bool, given: Collection[str] | None = None) -> list[str]:
        """Unless the model is to be loaded whole, only what integer layers that were begun lack.

        `given` names parameters that were handed over, for a model that may not say what it loads.
        """
        missing = [
            name
            for module, intake in self._intakes.items()
            if is_whole or (intake.begun and intake.holds_integers)
            for name in intake.missing(self._format, module)
        ]
        if is_whole and (self._says_what_it_loads or given is not None):
            loaded = self.loaded.union(given or ())
            missing += (names[0] for names in self._others if loaded.isdisjoint(names))
        return missing

    def stop(self) -> None:
        for intake in self._intakes.values():
            intake.stop()
