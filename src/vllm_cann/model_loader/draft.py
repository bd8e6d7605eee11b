"""Reading a drafter that takes the target's hidden states, float or quantized.

vLLM's classes for them do not notice a missing tensor, and build an embedding and an output head
even where the target's will serve.
"""

import copy
import re
from functools import cached_property
from typing import Any

from torch import nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.v1.worker.gpu.spec_decode.dflash.utils import with_draft_dtype

from vllm_cann.errors import LaunchError
from vllm_cann.model_loader.checkpoint import Checkpoint
from vllm_cann.model_loader.loader import add_biases, load_kv_scales, open_checkpoint
from vllm_cann.model_loader.quant_load_tracker import WeightLoadTracker
from vllm_cann.quantization.config import QWEN_MTP, CannQuantConfig, by_module, mtp_prefixes
from vllm_cann.quantization.fp8 import Fp8Config
from vllm_cann.quantization.online import OnlineQuantConfig
from vllm_cann.quantization.registry import LOAD_FORMATS

_EMBEDDING, _HEAD = "embed_tokens", "lm_head"
_BESIDE_THE_BLOCK = "enorm", "hnorm", "eh_proj", "shared_head"


class DraftModelLoader(DefaultModelLoader):
    """The model loader for a draft model. Its constructor checks that an MTP layer exists."""

    def __init__(self, config: VllmConfig) -> None:
        spec: Any = config.speculative_config
        load = get_draft_load_config(config)
        if load.load_format not in LOAD_FORMATS:
            raise LaunchError(
                f"--load-format {load.load_format} cannot read the weights for {spec.method}. "
                'Remove it, or add "draft_load_config": {"load_format": "auto"} to '
                "--speculative-config."
            )
        super().__init__(LoadConfig())
        self._config = config
        self._load = load
        self._is_mtp = spec.method == "mtp"
        self._draft: ModelConfig = spec.draft_model_config
        self._is_dummy = load.load_format == "dummy"
        given = config.quant_config
        if not self._is_mtp:
            given = VllmConfig.get_quantization_config(self._draft, load)
        # Copied, because vLLM changes it for each model. `Fp8Config` reads plain floats too.
        self.format = copy.copy(given) if isinstance(given, CannQuantConfig) else Fp8Config()
        self.format.has_tied_head = False
        self._is_quantized = given is not None
        self._layers = mtp_prefixes(config.model_config.hf_text_config)
        if self._is_mtp:
            self._find_mtp_layer()

    def build(self, target_layers: dict[bool, Any]) -> tuple[nn.Module, dict[str, Any]]:
        """Return the draft model and, by module name, the target's layers that it shares.

        `target_layers` has the target's LM head under True and its embedding under False, if this
        pipeline stage has them.
        """
        self._target_layers = target_layers
        self._shared: dict[str, Any] = {}
        # Copied, because `replace` would validate the whole configuration again.
        config = copy.copy(self._config)
        config.quant_config = self.format if self._is_mtp and self._is_quantized else None
        config.load_config = self._load
        config.lora_config = None
        dtype: Any = self._draft.dtype  # not the target's if DFlash would overflow in float16
        config = with_draft_dtype(config, dtype)
        model = self.load_model(config, self._draft)
        shared = self._shared
        vars(self).clear()  # closes the files, because vLLM keeps its loader alive
        return model, shared

    def create_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> nn.Module:
        model = super().create_model(vllm_config, model_config, prefix)
        if vllm_config.quant_config is None:  # so that a missing tensor has its unfused name
            self.format.packed_modules_mapping = getattr(model, "packed_modules_mapping", {})
        for name, layer in list(model.named_modules()):
            if type(layer) is nn.Linear:  # which could be neither packed nor quantized
                sizes = layer.in_features, layer.out_features, layer.bias is not None
                options: Any = {"quant_config": vllm_config.quant_config, "return_bias": False}
                model.set_submodule(name, ReplicatedLinear(*sizes, prefix=name, **options))
            elif isinstance(layer, VocabParallelEmbedding) and (
                shareable := self._shareable_layer(name, layer)
            ):
                self._shared[name] = shareable
                model.set_submodule(name, nn.Module())
        if not (self._is_mtp or hasattr(model, _HEAD)):
            self._shared[_HEAD] = self._target_layers[True]
        return model

    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        if self._is_dummy:
            DummyModelLoader(self._load).load_weights(model, model_config)
            load_kv_scales(model, self.format, None, self._module_of)
            return
        own = self._own.only(lambda name: self._module_of(name) not in self._shared)
        add_biases(model, own, self._module_of)
        tracker = WeightLoadTracker(model, self.format, is_first=True)
        # EAGLE-3 reads all it is given before it loads any, so an error would blame the last.
        parts = [[*own]] if self._is_mtp else by_module(own).values()
        for names in parts:
            tracker.load([own.only({*names}.__contains__)])
        given = {self._parameter_of(name) for name in own}
        if (name := f"model.{_EMBEDDING}") not in self._shared and f"{name}.weight" not in given:
            self._copy_embedding(model.get_submodule(name))
        tracker.stop()
        missing = tracker.missing(is_whole=True, given=given)
        if missing := [self._stored_name(name) for name in missing]:
            raise own.missing(missing)
        _check_vocabulary(model, own)
        load_kv_scales(model, self.format, own, self._module_of)

    def _find_mtp_layer(self) -> None:
        if not self._layers or not (self._is_dummy or [*self._own]):
            absent = (
                f"no tensor {self._layers[0]}*" if self._layers else "no num_nextn_predict_layers"
            )
            raise LaunchError(
                f"{self._draft.model} lacks its MTP layer: it has {absent}. Serve a checkpoint "
                'that has kept the layer, or use "method": "ngram" in --speculative-config.'
            )
        if not (self._is_dummy or isinstance(self.format, OnlineQuantConfig)):
            # Quantization tools may leave the MTP layer in floats without recording that.
            weights = (name for name in self._own if name.endswith(".weight"))
            floats = (name for name in weights if not self._own.is_integer(name))
            self.format.float_modules = frozenset(name.removesuffix(".weight") for name in floats)

    @cached_property
    def _whole(self) -> Checkpoint:
        return open_checkpoint(self._load, self._draft, self.format, may_be_pickled=True)

    @cached_property
    def _own(self) -> Checkpoint:
        return self._whole.only(lambda name: not self._is_mtp or name.startswith(self._layers))

    @cached_property
    def _targets(self) -> Checkpoint:
        """The target's checkpoint. It is empty if it cannot be read one tensor at a time."""
        config = self._config
        if self._is_mtp and self._draft.model == config.model_config.model:
            return self._whole
        if config.load_config.load_format not in {*LOAD_FORMATS} - {"dummy"}:
            return Checkpoint([])
        format = (
            config.quant_config if isinstance(config.quant_config, CannQuantConfig) else Fp8Config()
        )
        return open_checkpoint(config.load_config, config.model_config, format, may_be_pickled=True)

    def _shareable_layer(self, module: str, layer: Any) -> Any:
        """The target's layer, or None if the draft's weights differ, as they do after QuaRot."""
        target_layer = self._target_layers.get(is_head := isinstance(layer, ParallelLMHead))
        sizes = "org_vocab_size", "embedding_dim"
        if target_layer is None or any(
            getattr(target_layer, size) != getattr(layer, size) for size in sizes
        ):
            return None
        stored = () if self._is_dummy else self._own
        own = {name.rpartition(".")[2]: name for name in stored if self._module_of(name) == module}
        if not own:
            return target_layer
        theirs = self._in_target(_HEAD if is_head else _EMBEDDING)
        dtype = self._draft.dtype
        if own.keys() != theirs.keys():
            return None
        for leaf, name in own.items():
            pair = self._own.read(name), self._targets.read(theirs[leaf])
            ours, other = (x.to(dtype) if x.is_floating_point() else x for x in pair)
            if ours.dtype != other.dtype or not ours.equal(other):
                return None
        return target_layer

    def _in_target(self, module: str) -> dict[str, str]:
        """The names of a module's tensors in the target's checkpoint, by their last part."""
        pattern = re.compile(rf"(?:(?:language_)?model\.)*{module}\.(\w+)")
        return {match[1]: match[0] for match in map(pattern.fullmatch, self._targets) if match}

    def _copy_embedding(self, layer: Any) -> None:
        """Read the target's embedding, for a last pipeline stage that has none to share."""
        name = self._in_target(_EMBEDDING).get("weight")
        if name and self._targets.shape(name) == [layer.org_vocab_size, layer.embedding_dim]:
            layer.weight.weight_loader(layer.weight, self._targets.read(name))

    def _parameter_of(self, tensor: str) -> str:
        """The draft model's unfused name for a tensor, or an empty string if it has none."""
        if not self._is_mtp:
            if tensor == "d2t":
                return "draft_id_to_target_id"
            inner = "model." + tensor.replace("midlayer.", "layers.0.")
            return tensor if tensor.startswith(_HEAD) else inner
        if (layer := next(filter(tensor.startswith, self._layers), None)) is None:
            return ""
        if (rest := tensor.removeprefix(layer)).startswith(_EMBEDDING) or layer == QWEN_MTP:
            return f"model.{rest}"
        return tensor if rest.startswith(_BESIDE_THE_BLOCK) else f"{layer}mtp_block.{rest}"

    def _module_of(self, tensor: str) -> str:
        return self._parameter_of(tensor).rpartition(".")[0]

    def _stored_name(self, parameter: str) -> str:
        if self._is_mtp and QWEN_MTP in self._layers:
            return re.sub(r"^model\.", QWEN_MTP, parameter)
        if self._is_mtp:
            return parameter.replace(".mtp_block.", ".")
        name = parameter.removeprefix("model.").replace("draft_id_to_target_id", "d2t")
        is_midlayer = any(tensor.startswith("midlayer.") for tensor in self._own)
        return name.replace("layers.0.", "midlayer.") if is_midlayer else name


def _check_vocabulary(model: Any, checkpoint: Checkpoint) -> None:
    """Check `d2t`, the offsets from EAGLE-3's reduced vocabulary to the target's token ids."""
    if getattr(model, "draft_id_to_target_id", None) is not None:
        ids = [at + step for at, step in enumerate(checkpoint.read("d2t").tolist())]
        if min(ids) < 0 or max(ids) >= (size := model.config.vocab_size):
            raise checkpoint.error("d2t", f"leads outside the vocabulary of {size} tokens")
