"""Checkpoints from Huawei's ModelSlim: `--quantization ascend`."""

import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.transformers_utils.repo_utils import (
    get_hf_file_bytes,
    list_filtered_repo_files,
    try_get_local_file,
)

from vllm_cann.errors import LaunchError
from vllm_cann.files import read_json_object, shown
from vllm_cann.model_loader.checkpoint import FETCH_AGAIN, Checkpoint
from vllm_cann.ops import INT8_PER_TOKEN, INT8_STATIC
from vllm_cann.quantization import config as common
from vllm_cann.quantization import unpacking
from vllm_cann.quantization.config import CannQuantConfig, Tensors
from vllm_cann.quantization.scheme import BIAS, INPUT, OFFSETS, SCALES, WEIGHT, Scheme

DESCRIPTION = "quant_model_description.json"
MOST_BYTES = 2**28  # of a description or an index; a tensor takes about 100
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("W8A8", "int8", INT8_STATIC),
        Scheme("W8A8_DYNAMIC", "int8", INT8_PER_TOKEN),
        Scheme("W8A8_MIX", "int8", INT8_PER_TOKEN),  # it has the tensors of both
        Scheme("W8A16", "int8", None),
        Scheme("W4A8_DYNAMIC", "int4", INT8_PER_TOKEN),
        Scheme("W4A16", "int4", None, has_offsets=True),
        replace(unpacking.MXFP8, name="W8A8_MXFP8"),
        *(replace(unpacking.MXFP4, name=n) for n in ("W4A16_MXFP4", "W4A8_MXFP", "W4A4_MXFP4")),
    )
}
_GROUPED = "W8A16", "W4A16", "W4A8_DYNAMIC"
# For 8-bit attention: FAKQuant's scales, the entry with their types, and the rotation of a sparse
# indexer's queries and keys, which cancels in their product.
_ATTENTION_QUANT = re.compile(r"\.(fa_[qkv]\.(scale|offset)|quant_type|indexer\.[qk]_rot)$")
_CACHE_TENSORS = [f"{p}_proj.kv_cache_{kind}" for p in "kv" for kind in ("scale", "offset")]
_LINEAR_TENSORS = {
    *("weight", "weight_scale", "weight_offset", "weight_scale_second", "weight_offset_second"),
    *("bias", "input_scale", "input_offset", "deq_scale", "quant_bias"),
    "scale_bias",  # no bias of the model, but a term of one of CANN's kernels
}


def find_description(model: str, revision: str | None) -> str | None:
    """The description's file name. Exports for MindIE add the scheme to it."""
    names = list_filtered_repo_files(model, ["quant_model_description*.json"], revision)
    names = sorted(name for name in names if "/" not in name)
    if len(names) > 1 and DESCRIPTION not in names:
        raise LaunchError(f"{model} has {' and '.join(names)}. Keep the one for its weights.")
    return names[0] if names else None


class ModelSlimConfig(CannQuantConfig):
    """The ModelSlim format. Its description is a JSON file that gives each tensor's scheme."""

    name = "ascend"
    # A float model's files and index may lie beside them.
    weight_files: ClassVar = ["quant_model_weight*.safetensors", "*.safetensors"]

    def __init__(self, description: dict[str, Any] | None = None) -> None:
        super().__init__()
        self._in_config = description or {}
        self.metadata: dict[str, Any] = {}  # the description's keys that name no tensor
        self._entries: dict[str, str] = {}  # by the checkpoint's names
        self._schemes: dict[str, Scheme] = {}  # of quantized modules, by the same
        self._renamed: dict[str, Scheme] = {}  # by vLLM's names
        self._mappers: list[Any] = []
        self._says_int4_is_packed = False
        self._group_size = 0  # if none is given, or for scales per channel

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ModelSlimConfig":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> Any:
        """Early exports, and those for MindIE, have a `quantization_config` without a method."""
        is_ours = not hf_quant_cfg.get("quant_method") and hf_quant_cfg.keys() - {"quant_method"}
        return cls.name if is_ours else None

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        super().maybe_update_config(model_name, hf_config, revision)
        description = self._read_description(model_name, revision)
        self.metadata = {key: value for key, value in description.items() if "." not in key}
        self._says_int4_is_packed = "version" in description
        self._group_size = _group_size(self.source, description.get("group_size"))
        # Old exports repeat each norm under `.module`.
        self._entries = {k: v for k, v in description.items() if "." in k and ".module." not in k}
        self._entries = {k: v for k, v in self._entries.items() if not _ATTENTION_QUANT.search(k)}
        self.quantizes_attention = bool(description.get("fa_quant_type"))
        if not self._entries:
            raise LaunchError(f"{self.source} names no tensor. {FETCH_AGAIN}")
        grouped = {name: replace(SCHEMES[name], group_size=self._group_size) for name in _GROUPED}
        for name, scheme in self._entries.items():
            # Old exports mark a cache's scales with the scheme of their layer.
            known = ["C8", *SCHEMES] if ".kv_cache_" in name else ["FLOAT", *SCHEMES]
            if scheme not in known:
                word = scheme[:70] if isinstance(scheme, str) and scheme.isidentifier() else None
                raise LaunchError(
                    f"{self.source} gives {name:.200} the scheme {word or shown(scheme)}, which "
                    f"is not supported. Export it as one of: {', '.join(known)}."
                )
            if name.endswith(".weight") and scheme != "FLOAT":
                self._schemes[name.removesuffix(".weight")] = grouped.get(scheme, SCHEMES[scheme])
        self._renamed = self._schemes

    def _read_description(self, model: str, revision: str | None) -> dict[str, Any]:
        if (file := find_description(model, revision)) is None:
            if any(key.endswith(".weight") for key in self._in_config):
                self.source = f"{model}/config.json"
                return self._in_config
            raise LaunchError(
                f"{model} has no {DESCRIPTION}, which a ModelSlim checkpoint needs. Restore it; "
                "or for a float checkpoint, use --quantization w8a8 or w4a8, or neither."
            )
        self.source = f"{model}/{file}"
        if isinstance(path := try_get_local_file(model, file, revision), Path):
            return _json_object(self.source, path)
        return _json_object(self.source, get_hf_file_bytes(file, model, revision) or b"")

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._mappers.append(hf_to_vllm_mapper)
        self._renamed = {self._vllm_name(module): s for module, s in self._schemes.items()}

    def _vllm_name(self, module: str) -> str:
        name = f"{module}.weight"
        for mapper in self._mappers:
            name = mapper.map_name(name) or name
        return name.removesuffix(".weight")

    def adopt_names(self, checkpoint: Checkpoint) -> None:
        """Rename the description's entries if another transformers version prefixed the tensors."""
        described = {name.rpartition(".")[0] for name in self._entries}
        stored = common.by_module(checkpoint).keys()
        others = {self._vllm_name(module): module for module in stored - described}
        own = {module: others.get(self._vllm_name(module), module) for module in described - stored}
        parts = ((*name.rpartition(".")[::2], scheme) for name, scheme in self._entries.items())
        self._entries = {f"{own.get(at, at)}.{leaf}": scheme for at, leaf, scheme in parts}
        self._schemes = {own.get(at, at): scheme for at, scheme in self._schemes.items()}

    def schemes(self) -> set[Scheme]:
        return set(self._schemes.values())

    def scheme_of(self, module: str) -> Scheme | None:
        """A layer that the description omits is a float layer. The loader checks its type."""
        return self._renamed.get(module)

    def describes(self, module: str) -> bool:
        return module in self._renamed

    def biases(self) -> list[str]:
        """The biases of float layers. vLLM would not notice if one from smoothing were missing."""
        names = (name for name in self._entries if name.endswith(".bias"))
        return [name for name in names if name.removesuffix(".bias") not in self._schemes]

    def kv_cache_scales(self) -> dict[str, list[str]]:
        if self.keeps_float_cache:
            return {}
        modules = {name.rsplit(".", 2)[0] for name in self._entries if ".kv_cache_" in name}
        return {module: [f"{module}.{leaf}" for leaf in _CACHE_TENSORS] for module in modules}

    def check_files(self, folder: Path, files: list[Path]) -> list[Path]:
        listed: dict[Path, str] = {}
        for index in folder.glob("quant_model_weight*.safetensors.index.json"):
            places = _json_object(str(index), index).get("weight_map")
            for name, file in places.items() if isinstance(places, dict) else ():
                listed.setdefault(folder / (file if isinstance(file, str) else shown(file)), name)
        for file, name in listed.items():
            if not os.path.isfile(file):  # noqa: PTH113 (pathlib's raises for a long name)
                raise LaunchError(
                    f"{file!s:.500} is missing, and with it {name:.200}. {FETCH_AGAIN}"
                )
        return list(listed) or files

    def tensors(self, checkpoint: Checkpoint) -> Tensors:
        for module, names in common.by_module(checkpoint).items():
            names = [name for name in names if ".kv_cache_" not in name and ".module." not in name]
            names = [name for name in names if not _ATTENTION_QUANT.search(name)]
            if module == "lm_head" and self.has_tied_head:
                continue
            if module == "rot":  # QuaRot's matrix for the drafter
                continue
            if scheme := self._schemes.get(module):
                layer = self._layer(checkpoint, module, names, scheme)
                yield from self.as_served(checkpoint, module, scheme, layer)
            else:  # the weight first, whose type shows best that the description is wrong
                names.sort(key=lambda name: not name.endswith(".weight"))
                yield from ((name, checkpoint.read(name)) for name in names)

    def _layer(
        self, checkpoint: Checkpoint, module: str, names: list[str], scheme: Scheme
    ) -> Tensors:
        if scheme.dtype.startswith("fp"):
            common.refuse_other_tensors(checkpoint, names, {"weight", "weight_scale", "bias"})
            yield from unpacking.mx_layer(checkpoint, module, scheme, "weight")
            return
        common.refuse_other_tensors(checkpoint, names, _LINEAR_TENSORS)
        weight = checkpoint.read_integers(f"{module}.weight")
        if scheme.bits == 4:
            weight = self._int4_values(checkpoint, module, weight, scheme)
        yield WEIGHT, weight
        if scheme.input_spec == INT8_STATIC:
            yield from _static_layer(checkpoint, module, weight)
            return
        if self._has(checkpoint, bias := f"{module}.bias"):
            yield BIAS, checkpoint.read_numbers(bias, len(weight))
        scales = common.read_scales(checkpoint, f"{module}.weight_scale", weight)
        name = f"{module}.weight_offset"
        if scheme.has_offsets or (scheme.input_spec is None and self._has(checkpoint, name)):
            yield OFFSETS, common.read_offsets(checkpoint, name, scales)
        elif scheme.input_spec is not None:
            for offsets in (name, f"{name}_second"):
                if offsets in checkpoint and checkpoint.read(offsets).any():
                    raise checkpoint.error(offsets, "is not zero", "Export symmetric weights.")
        self._check_groups(checkpoint, f"{module}.weight_scale", scheme, weight)
        if self._has(checkpoint, second := f"{module}.weight_scale_second"):
            scales = scales * common.read_scales(checkpoint, second, weight)
            self._check_groups(checkpoint, second, scheme, weight)
        yield SCALES, scales

    def _has(self, checkpoint: Checkpoint, name: str) -> bool:
        """Whether the tensor exists or is described. Reading an absent one reports it missing."""
        return name in checkpoint or name in self._entries

    def _check_groups(
        self, checkpoint: Checkpoint, name: str, scheme: Scheme, weight: Tensor
    ) -> None:
        """Check the number of groups against the offsets or the description's `group_size`."""
        groups = math.prod(checkpoint.shape(name)[1:])
        if groups > 1 and scheme.bits == 8 and scheme.input_spec == INT8_PER_TOKEN:
            raise checkpoint.error(name, "has groups", "Export per channel.")
        offsets = name.replace(".weight_scale", ".weight_offset")
        if offsets in checkpoint:
            source, wanted = offsets, math.prod(checkpoint.shape(offsets)[1:])
        elif (size := self._group_size) and groups > 1:
            source, wanted = f"the group_size in {self.source}", weight.shape[1] // size
        else:
            return
        if groups != wanted:
            raise checkpoint.error(name, f"has {groups} groups, and {source} has {wanted}")

    def _int4_values(
        self, checkpoint: Checkpoint, module: str, stored: Tensor, scheme: Scheme
    ) -> Tensor:
        """Unpack int4 values to one a byte.

        The scales' shape shows whether they are packed. The description's `version` is only a
        fallback, because people edit it by hand.
        """
        shape = checkpoint.shape(f"{module}.weight_scale")
        outputs = shape[:1]
        # W4A16 with scales per channel is packed along the inputs, which only `version` shows.
        if scheme.input_spec is None and shape == [len(stored), 1] and self._says_int4_is_packed:
            return torch.stack([stored << 4, stored], 2).flatten(1) >> 4
        if outputs == [2 * len(stored)] or (outputs != [len(stored)] and self._says_int4_is_packed):
            return torch.stack([stored << 4, stored], 1).flatten(0, 1) >> 4
        if stored.numel() and (stored.min() < -8 or stored.max() > 7):
            raise checkpoint.error(f"{module}.weight", "holds values that do not fit 4 bits")
        return stored


def _static_layer(checkpoint: Checkpoint, module: str, weight: Tensor) -> Tensors:
    """The tensors of a static W8A8 layer, other than its weight.

    `quant_bias` is the bias plus a term for the input's offset, summed over all inputs. Only the
    bias is kept, because a TP rank with some of the inputs needs a different term.
    """
    input_quant = common.read_input_quant(
        checkpoint, f"{module}.input_scale", f"{module}.input_offset"
    )
    scale, offset = input_quant[0]
    dequantizing = checkpoint.read_numbers(f"{module}.deq_scale", len(weight))
    if checkpoint.read_numbers(name := f"{module}.quant_bias", len(weight)).abs().max() >= 2**31:
        raise checkpoint.error(name, "has overflowed", "Export from bfloat16 or float32 weights.")
    steps = checkpoint.read(name).view(-1).long() + int(offset) * weight.sum(1)
    yield BIAS, steps[:, None] * dequantizing
    checkpoint.last_read = f"{module}.input_scale"
    yield INPUT, input_quant.expand(len(weight), 2)
    yield SCALES, dequantizing / scale


def _group_size(source: str, given: object) -> int:
    text = given.strip() if isinstance(given, str) else shown(0 if given is None else given)
    if not (whole := re.fullmatch(r"(-?\d{1,9})(\.0)?", text)):
        raise LaunchError(
            f"The group_size in {source} is {shown(given)}. Give a whole number, or remove it."
        )
    return max(0, int(whole[1]))


def _json_object(source: str, content: Path | bytes) -> dict[str, Any]:
    try:
        return read_json_object(content, MOST_BYTES)
    except ValueError as error:
        raise LaunchError(f"{source} cannot be used: {error}. {FETCH_AGAIN}") from None
