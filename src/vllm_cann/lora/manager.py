"""vLLM's LRU LoRA managers, adapted to this plugin's LoRA layers."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.logger import init_logger
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.model_manager import LRUCacheLoRAModelManager
from vllm.lora.request import LoRARequest
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import is_pp_missing_parameter

from vllm_cann.distributed.messages import failing_together
from vllm_cann.lora.base_weights import holds
from vllm_cann.lora.layers import (
    EmbeddingWithLoRA,
    Factors,
    LayerWithLoRA,
    LinearWithLoRA,
    LMHeadWithLoRA,
    MoEWithLoRA,
    disable_norm_quant_fusion,
)
from vllm_cann.lora.peft import PEFTAdapter, read_adapter

logger = init_logger("vllm.cann")


class LoadedLoRA(LoRAModel):
    digest: str  # a hash of its matrices, scaling included


class CannLoRAModelManager(LRUCacheLoRAModelManager):
    """The manager of a model's LoRA layers and of the adapters in their slots."""

    modules: dict[str, Any]  # each `LayerWithLoRA`, under the first name of its layer

    @property
    def pinned(self) -> set[int]:
        return set(self._active_adapters.pinned_items)

    def peek(self, adapter_id: int) -> LoRAModel | None:
        """Like `get_adapter`, without marking the adapter as recently used."""
        return self._registered_adapters.peek(adapter_id)

    def _create_lora_modules(self) -> None:
        # Every name that an adapter may use for each of `modules`.
        self._names: dict[str, list[str]] = {}
        self._excluded: set[str] = set()  # final name components that the launch flags exclude
        self._tables: dict[str, nn.Module] = {}  # embeddings and LM heads, with or without LoRA
        first_names: dict[object, str] = {}
        for name, layer in list(self.model.named_modules(remove_duplicate=False)):
            leaf = name.rpartition(".")[2]
            wrapper = self._get_punica_wrapper(name)
            if isinstance(layer, VocabParallelEmbedding):
                self._tables |= dict.fromkeys(self._aliases(name), layer)
            if wrapper is None or leaf not in self.supported_lora_modules:
                continue
            parts = self.packed_modules_mapping.get(leaf, [])
            if not self._is_wanted(name, layer):
                self._excluded |= {leaf, *parts}
                continue
            first = first_names.setdefault((id(layer), leaf == "lm_head"), name)
            if first == name and (adapted := self._adapt(leaf, layer, parts)):
                adapted.set_mapping(wrapper)
                self.modules[name] = adapted
            self._names.setdefault(first, []).extend(self._aliases(name))
        disable_norm_quant_fusion(self.model)

    def _is_wanted(self, name: str, layer: nn.Module) -> bool:
        config = self.lora_config
        if config.target_modules is None and isinstance(layer, VocabParallelEmbedding):
            return config.enable_embedding_modules
        return self._match_target_modules(name)

    def _adapt(self, leaf: str, layer: nn.Module, parts: list[str]) -> LayerWithLoRA | None:
        if isinstance(layer, VocabParallelEmbedding):
            layer_class = LMHeadWithLoRA if leaf == "lm_head" else EmbeddingWithLoRA
            return layer_class(self.lora_config, layer)
        if isinstance(layer, LinearBase):
            return LinearWithLoRA(self.lora_config, layer, parts)
        # Under DP, experts also process other ranks' tokens, whose adapters this rank has not
        # loaded.
        is_adaptable = isinstance(layer, MoERunner) and layer.moe_config.dp_size == 1
        return MoEWithLoRA(self.lora_config, layer) if is_adaptable else None

    def _aliases(self, name: str) -> Iterator[str]:
        yield from (name, *self._get_text_lora_names(name))
        if self.is_pooling_model:
            yield name.removeprefix("model.")

    def fit(self, adapter_id: int, contents: PEFTAdapter) -> LoadedLoRA:
        """Check every tensor and group them by layer, so that filling a slot cannot fail."""
        factors = self._factors_of(contents)
        if not factors:
            raise ValueError("it has no LoRA weights.")
        adapter = LoadedLoRA(adapter_id, contents.config.r, {})
        adapter.digest = _digest(factors)
        for first, layer in self.modules.items():
            names = self._names[first] if layer.is_reached else ()
            found = [terms for name in names if (terms := layer.take(name, factors))]
            if len(found) > 1:
                raise ValueError(f"it adapts {first} under two names. Keep one of them.")
            for terms in found:  # vLLM passes `lora_a` to the layer without reading it
                adapter.loras[first] = LoRALayerWeights(first, 1, 1, terms, None)  # type: ignore[arg-type]
        self._refuse_unused([name for name in factors if not self._is_on_another_stage(name)])
        for (module, parameter), saved in contents.base_weights.items():
            self._check_base_weight(module, parameter, saved)
        return adapter

    def _factors_of(self, contents: PEFTAdapter) -> dict[str, Factors]:
        """The adapter's matrices by module name.

        The prefixes skipped are those of a draft model.
        """
        parsed = LoRAModel.from_lora_tensors(
            lora_model_id=1,
            tensors=contents.factors,
            peft_helper=contents.config,
            device="cpu",
            dtype=self._dtype,
            model_vocab_size=self.vocab_size,
            weights_mapper=self._renaming,
            skip_prefixes=getattr(self.model, "lora_skip_prefixes", None),
        )
        return {name: _factors(name, weights) for name, weights in parsed.loras.items()}

    @property
    def _dtype(self) -> torch.dtype:
        assert isinstance(self.lora_config.lora_dtype, torch.dtype)
        return self.lora_config.lora_dtype

    @property
    def _renaming(self) -> Any:
        mapper = getattr(self.model, "hf_to_vllm_mapper", None)
        return mapper and mapper.get_rename_mapper()

    def _refuse_unused(self, names: list[str]) -> None:
        if unknown := [name for name in names if self._module_type(name) not in self._excluded]:
            more = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
            raise ValueError(
                f"it adapts {unknown[0]}{more}, which this model lacks or cannot adapt. Train it "
                "without them, or merge it into the model."
            )
        if names:
            kinds = ", ".join(sorted({self._module_type(name) for name in names}))
            fix = "Add them to --lora-target-modules"
            if self.lora_config.target_modules is None:
                fix = "Start the engine with --enable-lora-embedding-modules"
            raise ValueError(f"it adapts {kinds}, which this launch leaves out. {fix}.")

    def _check_base_weight(self, module: str, parameter: str, saved: Tensor) -> None:
        """Refuse a saved base weight that differs from the model's.

        PEFT saves a copy of every embedding or LM head that it adapts, changed or not.
        """
        name, _ = parse_fine_tuned_lora_name(f"{module}.lora_A.weight", self._renaming)
        if self._is_on_another_stage(name) and name not in self._tables:
            return
        if name not in self._tables:
            part = "head" if name.rpartition(".")[2] in ("score", "classifier") else parameter
            raise ValueError(
                f"it has its own {name} {part}, which is not a plain LoRA matrix. Merge it into "
                "the model."
            )
        if not holds(self._tables[name], parameter, saved):
            raise ValueError(
                f"its saved {parameter} of {name} differs from the model's, and only LoRA factors "
                "can be applied. Merge it into the model, or serve the model that it was trained "
                "on. If that layer was not trained, save it with save_embedding_layers=False."
            )

    def _is_on_another_stage(self, name: str) -> bool:
        return is_pp_missing_parameter(f"{name}.", self.model)

    @staticmethod
    def _module_type(name: str) -> str:
        return "experts" if ".experts" in name else name.rpartition(".")[2]

    def _create_merged_loras_inplace(self, lora_model: LoRAModel) -> None:
        """Do nothing: `fit` has merged the matrices already, before any adapter was evicted."""


def _factors(name: str, weights: LoRALayerWeights) -> Factors:
    pair = weights.lora_a, weights.lora_b
    if any(factor is None or factor.dim() != 2 for factor in pair):
        raise ValueError(f"{name} needs two matrices, lora_A and lora_B.")
    # Copy them, because they may be memory-mapped from a file that is later overwritten.
    a = weights.lora_a.clone()
    b = weights.lora_b * weights.scaling
    if not (a.isfinite().all() and b.isfinite().all()):
        raise ValueError(f"{name} has values that are not finite in {a.dtype}.")
    return a, b


def _digest(factors: dict[str, Factors]) -> str:
    """A hash of the whole adapter before sharding. The scaling is included, in lora_B."""
    digest = hashlib.sha256()
    for name in sorted(factors):
        for factor in factors[name]:
            digest.update(f"{name} {factor.dtype} {list(factor.shape)}\n".encode())
            digest.update(factor.contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class CannWorkerLoRAManager(LRUCacheWorkerLoRAManager):
    """The worker's LoRA manager, which reads adapters from disk and checks them."""

    _manager_cls = CannLoRAModelManager
    _adapter_manager: CannLoRAModelManager

    @property
    def slots(self) -> CannLoRAModelManager:
        return self._adapter_manager

    def digest(self, adapter_id: int) -> str | None:
        """The content hash of a loaded adapter, or None if it is not loaded."""
        adapter = self.slots.peek(adapter_id)
        return adapter.digest if isinstance(adapter, LoadedLoRA) else None

    def _load_adapter(self, lora_request: LoRARequest) -> LoRAModel:
        # It can fail on one rank alone: a pipeline stage checks only its own layers, and a node may
        # lack the file.
        with failing_together():
            return self._read(lora_request)

    def _read(self, lora_request: LoRARequest) -> LoRAModel:
        try:
            contents = read_adapter(lora_request, self.lora_config)
            return self.slots.fit(lora_request.lora_int_id, contents)
        except LoRAAdapterNotFoundError:
            raise
        except Exception as error:  # each reader raises its own exception types
            name = lora_request.name
            path = lora_request.path
            raise ValueError(f"The LoRA adapter {name} in {path} cannot be used: {error}") from None

    @torch.inference_mode()
    def add_adapter(self, lora_request: LoRARequest) -> bool:
        self.require_room(self.slots.pinned | {lora_request.lora_int_id}, lora_request.name)
        return super().add_adapter(lora_request)

    @torch.inference_mode()
    def pin_adapter(self, adapter_id: int) -> bool:
        if adapter := self.slots.get_adapter(adapter_id):
            self.require_room(self.slots.pinned | {adapter.id}, adapter.id)
        return super().pin_adapter(adapter_id)

    def require_room(self, adapters: set[int], name: object) -> None:
        if len(adapters) > self.slots.lora_slots:
            raise ValueError(
                f"Pinned adapters leave no slot for the LoRA adapter {name}. Remove one, "
                "or raise --max-loras."
            )
