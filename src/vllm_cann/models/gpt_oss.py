"""gpt-oss, whose experts load as those of other models do.

vLLM's class copies whole stacks of experts past their weight loaders, which rules out expert maps,
quantizing on load and checked updates.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.models import gpt_oss

from vllm_cann.distributed.parallel_state import get_parallel_state
from vllm_cann.moe.placement import PlacedExperts

_STACK = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.(gate_up|down)_proj(_bias)?")
# MXFP4 checkpoints are unpacked one expert at a time.
_EXPERT = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.(\d+)\.(gate_up|down)_proj\.(\w+)")


class GptOssForCausalLM(gpt_oss.GptOssForCausalLM):
    def __init__(self, vllm_config: VllmConfig, prefix: str = "") -> None:
        if (parallel_state := get_parallel_state()) and parallel_state.owns_moe_comm:
            _register_placed_experts()
        super().__init__(vllm_config, prefix)
        layers: Any = self.model.layers
        self._experts: dict[int, Any] = {
            number: layers[number].mlp.experts.routed_experts
            for number in range(self.model.start_layer, self.model.end_layer)
        }
        constants = {"limit": self.config.swiglu_limit, "alpha": self.config.swiglu_alpha}
        for layer in self._experts.values():
            method = layer.quant_method
            method.activation = replace(method.activation, is_interleaved=False, **constants)
            layer.is_interleaved_in_checkpoint = True

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        loaded: set[str] = set()

        def other_tensors() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                if not (match := _STACK.fullmatch(name) or _EXPERT.fullmatch(name)):
                    yield name, tensor
                elif (number := int(match[1])) not in self._experts:
                    continue
                elif match.re is _EXPERT:
                    loaded.add(self._load_expert(number, int(match[2]), match[3], match[4], tensor))
                else:
                    kind, stack = ("bias", tensor) if match[3] else ("weight", tensor.mT)
                    loaded.update(self._load_stack(number, match[2], kind, stack))

        return super().load_weights(other_tensors()) | loaded

    def _load_stack(self, number: int, projection: str, kind: str, stack: Tensor) -> set[str]:
        if len(stack) != self.config.num_local_experts:
            raise ValueError(f"its layer has {self.config.num_local_experts} experts")
        experts = enumerate(stack)
        return {self._load_expert(number, e, projection, kind, tensor) for e, tensor in experts}

    def _load_expert(
        self, number: int, expert: int, projection: str, kind: str, tensor: Tensor
    ) -> str:
        """Load [outputs, ...], and return the parameter's name."""
        if expert >= self.config.num_local_experts:
            raise ValueError(f"its layer has {self.config.num_local_experts} experts")
        if projection == "down":
            leaf, shards = f"w2_{kind}", {"w2": tensor}
        else:
            leaf, shards = f"w13_{kind}", {"w1": tensor[::2], "w3": tensor[1::2]}
        name = f"model.layers.{number}.mlp.experts.routed_experts.{leaf}"
        parameter = getattr(self._experts[number], leaf)
        for shard, rows in shards.items():
            parameter.weight_loader(parameter, rows, name, shard_id=shard, expert_id=expert)
        return name


@cache
def _register_placed_experts() -> None:
    theirs = gpt_oss.GptOssRoutedExperts
    theirs.register_oot(type("PlacedGptOssExperts", (PlacedExperts, theirs), {}))
