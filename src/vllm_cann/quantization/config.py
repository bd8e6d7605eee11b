"""The base class of checkpoint formats, and the helpers that the formats share."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)

from vllm_cann.config import Settings, dots3_note
from vllm_cann.config.mamba import has_qwen_mtp
from vllm_cann.errors import LaunchError
from vllm_cann.model_loader.checkpoint import Checkpoint
from vllm_cann.model_loader.shards import EXPERT_SHARDS
from vllm_cann.ops import GROUP, INT8_STATIC
from vllm_cann.quantization.groups import LoadedMatrix, kernel_weights
from vllm_cann.quantization.scheme import BIAS, GROUPS, OFFSETS, SCALES, WEIGHT, Scheme

Tensors = Iterator[tuple[str, Tensor]]
DRAFT_MODEL = "draft_model"  # what the names of a draft model's layers begin with
QWEN_MTP = "mtp."  # the same for the tensors of the MTP layer of Qwen3-Next and Qwen3.5

# Whatever the scheme, these run on floats: routers, gates and classifiers of a few outputs, where
# quantization changes decisions and saves nothing, and the projection that MLA absorbs.
_FLOAT_LAYERS = (
    *(".gate", ".router", ".router.layer", ".shared_expert_gate", ".score", ".classifier"),
    *(".in_proj_ba", ".in_proj_a", ".in_proj_b", ".conv1d", ".kv_b_proj"),
    *(".indexer.wk", ".indexer.weights_proj"),  # vLLM builds these as float layers
)
_TOWERS = {"visual", "vision_model", "vision_tower", "audio_tower", "embed_vision", "embed_audio"}
_TOWERS |= {"connector", "multi_modal_projector", "mm_projector", "mlp1"}


class CannQuantConfig(QuantizationConfig):
    """A checkpoint format: it gives each layer's scheme, and converts the checkpoint's tensors."""

    name: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()  # vLLM's other names for it
    weight_files: ClassVar[list[str] | None] = None  # the first pattern that matches any counts
    source = "config.json"  # the file that says which layers are quantized
    has_tied_head = False
    keeps_float_cache = False
    quantizes_attention = False  # it has scales for queries, keys and values, which are not used
    tensor_names: frozenset[str] = frozenset()  # of the checkpoint that the engine started with
    float_modules: frozenset[str] = frozenset()  # served as floats, whatever `source` says
    skipped_experts: frozenset[int] = frozenset()  # those that no layer of this rank holds
    _model_type = ""
    _layers_without_values: tuple[str, ...] = ()

    @abstractmethod
    def schemes(self) -> set[Scheme]: ...

    @abstractmethod
    def scheme_of(self, module: str) -> Scheme | None:
        """The scheme of an unfused linear layer or LM head, by vLLM's name. None means floats."""

    @abstractmethod
    def tensors(self, checkpoint: Checkpoint) -> Tensors:
        """The tensors to load, with quantized layers converted to the names in `scheme.py`."""

    def stands_alone(self, name: str, tensor: Tensor) -> bool:
        """Whether this tensor can be loaded alone, without scales or other companions."""
        return False

    def served_scheme(self, module: str) -> Scheme | None:
        is_float = _runs_on_floats(module) or module in self.float_modules
        scheme = None if is_float else self.scheme_of(module)
        return None if scheme in self.dequantized_schemes else scheme

    @cached_property
    def dequantized_schemes(self) -> set[Scheme]:
        return set(filter(is_dequantized, self.schemes()))

    def as_served(
        self, checkpoint: Checkpoint, module: str, scheme: Scheme, layer: Tensors
    ) -> Tensors:
        """A quantized layer's tensors by full name, dequantized if the layer runs on floats."""
        if not (_runs_on_floats(module) or scheme in self.dequantized_schemes):
            yield from ((f"{module}.{leaf}", tensor) for leaf, tensor in layer)
            return
        parts = dict(layer)
        groups = parts[GROUPS][0] if GROUPS in parts else None
        matrix = LoadedMatrix(parts[WEIGHT], parts[SCALES], parts.get(OFFSETS), groups)
        (weight,) = kernel_weights(scheme, [matrix])
        stored = (f"{module}.{leaf}" for leaf in ("weight", "weight_packed", "qweight"))
        checkpoint.last_read = next((n for n in stored if n in checkpoint), checkpoint.last_read)
        yield f"{module}.weight", weight.dequantize()
        if BIAS in parts and (bias := f"{module}.bias") in checkpoint:
            yield bias, checkpoint.read(bias)

    def experts_name(self, module: str) -> str:
        """The checkpoint's name for a layer of experts. MiniMax-M2's differs from vLLM's."""
        is_renamed = self._model_type == "minimax_m2"
        return module.replace(".mlp.", ".block_sparse_moe.") if is_renamed else module

    def survey(self, checkpoint: Checkpoint) -> None:
        """Inspect the checkpoint's tensors before the model is built."""

    def survey_mtp_layer(self, checkpoint: Checkpoint) -> None:
        """Quantization tools may leave the MTP layer in floats without recording that."""
        weights = (name for name in checkpoint if name.endswith(".weight"))
        floats = (name for name in weights if not checkpoint.is_integer(name))
        self.float_modules = frozenset(name.removesuffix(".weight") for name in floats)

    def check_files(self, folder: Path, files: list[Path]) -> list[Path]:
        """Return the weight files that belong to the checkpoint."""
        return files

    def kv_cache_scales(self) -> dict[str, list[str]]:
        """By attention module: the tensors with its keys' and values' scales and offsets."""
        return {}

    def parts_of(self, module: str) -> list[str]:
        """The checkpoint's layers that vLLM fuses into this one."""
        parent, dot, leaf = module.rpartition(".")
        if self.describes(module):  # the checkpoint stores it fused, as GLM-4's does
            return [module]
        parts = self.packed_modules_mapping.get(leaf, [leaf])
        if module.endswith(self._layers_without_values):
            parts = ["q_proj", "k_proj", "k_proj"]
        return [parent + dot + part for part in parts]

    def describes(self, module: str) -> bool:
        """Whether `source` names exactly this layer."""
        return False

    # What vLLM calls

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        from vllm_cann.quantization.linear import QuantizedLinearMethod

        prefix = prefix.removeprefix(f"{DRAFT_MODEL}.")
        if self._model_type == "whisper":  # its prefixes are not the names of its modules
            prefix = re.sub(r"^(\.\w+\.layers\.\d+)\.layers", r"model\1", prefix)
        if isinstance(layer, ParallelLMHead):
            prefix = re.sub(r"(?<=\d)\.head$", ".shared_head.head", prefix)  # an MTP layer's
            scheme = self.head_scheme(prefix or "lm_head")
            return QuantizedLinearMethod(scheme) if scheme else None
        if isinstance(layer, RoutedExperts):
            return self._moe_method(layer, self.experts_name(prefix))
        if not isinstance(layer, LinearBase):
            return None
        scheme = self.shared_scheme(prefix, self.parts_of(prefix))
        return QuantizedLinearMethod(scheme) if scheme else UnquantizedLinearMethod()

    def _moe_method(self, layer: Any, module: str) -> QuantizeMethodBase | None:
        """The method for routed experts. The down projections may have a scheme of their own."""
        from vllm_cann.moe.quant_method import QuantizedMoEMethod, projection_names

        names = projection_names(layer)
        experts = layer.moe_config.num_logical_experts
        schemes = {}
        for matmul, shards in EXPERT_SHARDS.items():
            parts = [
                f"{module}.{e}.{names[s]}" for e in range(experts) for s in shards if s in names
            ]
            if scheme := self.shared_scheme(module, parts):
                schemes[matmul] = scheme
            if scheme and scheme.input_spec == INT8_STATIC:
                raise LaunchError(
                    f"{self.source} gives {parts[0]}.weight the scheme {scheme.name}, and experts "
                    "take no static input scales. Export them with per-token activations."
                )
        if len(schemes) == 1:
            raise LaunchError(
                f"{self.source} has only one of {module}.0.{names['w1']}.weight and "
                f"{module}.0.{names['w2']}.weight quantized. Export both as integers, or neither."
            )
        return QuantizedMoEMethod(layer.moe_config, schemes) if schemes else None

    def shared_scheme(self, module: str, parts: list[str]) -> Scheme | None:
        schemes = {part: self.served_scheme(part) for part in parts}
        if len(set(schemes.values())) > 1:
            if len(parts) > 4:  # of hundreds of experts, one for each scheme
                schemes = {next(p for p in parts if schemes[p] == s): s for s in schemes.values()}
            listed = (f"{part}.weight {s.name if s else 'FLOAT'}" for part, s in schemes.items())
            raise LaunchError(
                f"{self.source} has {', '.join(listed)}. They run as one layer, {module}, so "
                "export them with one scheme."
            )
        return schemes.popitem()[1]

    def head_scheme(self, module: str) -> Scheme | None:
        return None if self.has_tied_head else self.served_scheme(module)

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self._model_type = getattr(hf_config, "model_type", "")
        self._layers_without_values = _layers_without_values(hf_config)
        # For a tied model vLLM reads these headers next, and would not say which one is broken.
        if getattr(hf_config, "tie_word_embeddings", False):
            for file in Path(model_name).glob("*.safetensors"):
                Checkpoint([file])

    def get_name(self) -> Any:
        return self.name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []


def mtp_prefixes(hf_config: Any) -> tuple[str, ...]:
    """The name prefixes of a checkpoint's MTP layers. Most follow the model's last layer."""
    if has_qwen_mtp(hf_config):
        return (QWEN_MTP,)
    count = getattr(hf_config, "num_nextn_predict_layers", None) or 0
    layers = tuple(f"model.layers.{hf_config.num_hidden_layers + n}." for n in range(count))
    has_embedding_apart = layers and hf_config.model_type == dots3_note.MODEL_TYPE
    return (*layers, dots3_note.MTP_PREFIX) if has_embedding_apart else layers


def _layers_without_values(hf_config: Any) -> tuple[str, ...]:
    """The name endings of Gemma 4's fused layers that load `k_proj` in place of `v_proj` too."""
    text_config: Any = getattr(hf_config, "text_config", hf_config)
    if not getattr(text_config, "attention_k_eq_v", False):
        return ()
    full = (at for at, kind in enumerate(text_config.layer_types) if kind == "full_attention")
    return tuple(f".layers.{at}.self_attn.qkv_proj" for at in full)


def _runs_on_floats(module: str) -> bool:
    return f".{module}".endswith(_FLOAT_LAYERS)


def is_tower(module: str) -> bool:
    """Whether the module is part of a vision or audio encoder, or of its projector."""
    return not _TOWERS.isdisjoint(module.split("."))


def is_dequantized(scheme: Scheme) -> bool:
    """Whether such weights become floats as they load, because the device has no kernel."""
    chip = Settings.from_environment().chip
    if chip is None or scheme.input_spec is not None:
        return scheme.dtype == "fp8_e4m3"
    lacks_groups = scheme.group_size > 0 and not chip.operators.quant_matmul_group_scales
    return scheme.dtype == "fp8_e4m3" or scheme.bits not in chip.weight_bits or lacks_groups


def read_scales(checkpoint: Checkpoint, name: str, weight: Tensor) -> Tensor:
    """A weight's scales, as [outputs, groups]."""
    scales = checkpoint.read_numbers(name, len(weight), None)
    inputs = weight.shape[1]
    if scales.shape[1] > 1 and inputs % (scales.shape[1] * GROUP):
        raise checkpoint.error(
            name,
            f"divides {inputs} inputs into {scales.shape[1]} groups",
            f"Export with a group size that is a multiple of {GROUP}.",
        )
    return scales


def read_input_quant(checkpoint: Checkpoint, scale: str, offset: str | None) -> Tensor:
    """A static input's scale and offset, as [1, 2]."""
    step = checkpoint.read_numbers(scale, 1)
    if step <= 0:
        raise checkpoint.error(scale, f"is {float(step)}, and a scale must be positive")
    zero = torch.zeros_like(step) if offset is None else read_offsets(checkpoint, offset, step)
    return torch.cat([step, zero], 1)


def read_offsets(checkpoint: Checkpoint, name: str, scales: Tensor) -> Tensor:
    offsets = checkpoint.read_numbers(name, *scales.shape)
    if not offsets.equal(offsets.round()):
        raise checkpoint.error(name, "holds offsets that are not whole numbers")
    return offsets


def refuse_other_tensors(checkpoint: Checkpoint, names: list[str], known: set[str]) -> None:
    """Refuse a quantized layer's unknown tensors, because ignoring one would change its result."""
    for name in names:
        if name.rpartition(".")[2] not in known:
            raise checkpoint.error(name, "is no part of its layer's scheme", "Export without it.")


def by_module(checkpoint: Checkpoint) -> dict[str, list[str]]:
    modules: dict[str, list[str]] = {}
    for name in checkpoint:
        modules.setdefault(name.rpartition(".")[0], []).append(name)
    return modules
