"""compressed-tensors checkpoints with integer or MX weights, as llm-compressor writes them."""

import copy
import re
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_cann.errors import LaunchError
from vllm_cann.model_loader.checkpoint import Checkpoint
from vllm_cann.ops import GROUP, INT8_PER_TOKEN, INT8_STATIC
from vllm_cann.ops.quant import QuantDtype
from vllm_cann.quantization import config as common
from vllm_cann.quantization import unpacking
from vllm_cann.quantization.config import Tensors
from vllm_cann.quantization.scheme import INPUT, OFFSETS, SCALES, WEIGHT, Scheme
from vllm_cann.quantization.surveyed import SurveyedConfig, renamed

_STATIC = Scheme("static W8A8", "int8", INT8_STATIC)
_STATIC_WITH_OFFSET = Scheme("asymmetric static W8A8", "int8", INT8_STATIC)
_MX_FORMATS = {"mxfp4-pack-quantized": unpacking.MXFP4, "mxfp8-quantized": unpacking.MXFP8}
_COMPANIONS = {"weight_scale", "weight_zero_point", "weight_shape", "bias"}
_COMPANIONS |= {"input_scale", "input_zero_point", "weight_g_idx"}


class _Rule(NamedTuple):
    """One target of a config group, or an entry of `ignore`, which has no scheme."""

    target: str
    scheme: Scheme | None = None
    has_one_scale: bool = False
    is_packed: bool = False

    def matches(self, module: str) -> bool:
        from compressed_tensors.utils.match import match_name

        names = {module, module.removeprefix("language_model.")}
        return self.target == "Linear" or any(match_name(name, self.target) for name in names)


class CompressedTensorsConfig(SurveyedConfig):
    """The compressed-tensors format, described by `quantization_config` in config.json."""

    name = "compressed-tensors"

    def __init__(self, config: dict[str, Any] | None = None) -> None:
        from compressed_tensors.quantization import QuantizationConfig

        super().__init__()
        if config is None:
            raise _refusal("is missing from config.json")
        for key in ("kv_cache_scheme", "transform_config", "sparsity_config"):
            # Pruned weights in the dense format are ordinary ones, with zeros.
            if (part := config.get(key)) and not (
                isinstance(part, dict) and part.get("format") == "dense"
            ):
                raise _refusal(f"has a {key}")
        try:
            keys = config.keys() & {"config_groups", "format", "ignore"}
            known = {key: copy.deepcopy(config[key]) for key in keys}
            scattered = _pop_scattering(known)
            parsed = QuantizationConfig.model_validate(known)
            rules = [_Rule(target) for target in parsed.ignore or ()]
            for name, group in parsed.config_groups.items():
                stored = _word(getattr(group, "format", None) or parsed.format)
                scheme = _scheme(name, group, stored)
                if name in scattered and scheme.group_size:
                    scheme = replace(scheme, is_scattered=True)
                has_one_scale = group.weights.strategy == "tensor"
                is_packed = stored.endswith("pack-quantized")
                rules += (_Rule(one, scheme, has_one_scale, is_packed) for one in group.targets)
            for rule in rules:
                rule.matches("")  # which compiles its pattern
        except (ValueError, KeyError, AttributeError, re.error) as error:
            raise _refusal(f"is not valid: {error}") from None
        # By the checkpoint's names, and by vLLM's. A name outranks the class.
        self._rules = self._renamed = sorted(rules, key=lambda rule: rule.target == "Linear")

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "CompressedTensorsConfig":
        return cls(config)

    def schemes(self) -> set[Scheme]:
        return {rule.scheme for rule in self._rules if rule.scheme}

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        super().maybe_update_config(model_name, hf_config, revision)
        # Rules inside `text_config`, as Kimi K2.5 has them, speak only of the language model.
        text_config = getattr(hf_config, "text_config", None)
        self.has_float_towers = bool(getattr(text_config, "quantization_config", None))

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        def with_new_name(rule: _Rule) -> _Rule:
            if rule.target == "Linear" or rule.target.startswith("re:"):
                return rule
            return rule._replace(target=renamed(hf_to_vllm_mapper, rule.target))

        super().apply_vllm_mapper(hf_to_vllm_mapper)
        self._renamed = [*map(with_new_name, self._renamed)]

    def described_scheme(self, module: str) -> Scheme | None:
        return _first_match(self._renamed, module).scheme

    def describes(self, module: str) -> bool:
        leaf = module.rpartition(".")[2]
        named = (leaf in rule.target and rule.matches(module) for rule in self._renamed)
        return super().describes(module) or (not self.tensor_names and any(named))

    def stored_scheme(self, checkpoint: Checkpoint, module: str) -> Scheme | None:
        # The class "Linear" matches every name, including those of norms and embeddings.
        weight = f"{module}.weight"
        is_quantized = (
            f"{weight}_scale" in checkpoint
            or f"{weight}_packed" in checkpoint
            or (weight in checkpoint and checkpoint.is_integer(weight))
        )
        return _first_match(self._rules, module).scheme if is_quantized else None

    def layer(
        self, checkpoint: Checkpoint, module: str, names: list[str], scheme: Scheme
    ) -> Tensors:
        rule = _first_match(self._rules, module)
        leaf = "weight_packed" if rule.is_packed else "weight"
        checkpoint.require([f"{module}.{leaf}"])
        if scheme.dtype.startswith("fp"):
            common.refuse_other_tensors(checkpoint, names, {leaf, "weight_scale", "bias"})
            yield from unpacking.mx_layer(checkpoint, module, scheme, leaf)
            return
        common.refuse_other_tensors(checkpoint, names, {leaf, *_COMPANIONS})
        weight = (_packed_weight if rule.is_packed else _plain_weight)(checkpoint, module, scheme)
        yield WEIGHT, weight
        outputs, inputs = weight.shape
        shape = 1 if rule.has_one_scale else outputs, scheme.groups(inputs)
        yield from unpacking.read_groups(checkpoint, f"{module}.weight_g_idx", scheme, weight)
        name = f"{module}.weight_zero_point"
        if scheme.has_offsets:
            yield OFFSETS, _zero_points(checkpoint, name, rule, shape).expand(outputs, -1)
        elif name in checkpoint and checkpoint.read(name).any():
            raise checkpoint.error(name, "is not zero", "Export symmetric weights.")
        yield from unpacking.read_bias(checkpoint, module, outputs)
        if scheme.input_spec == INT8_STATIC:
            name = f"{module}.input_zero_point"
            offset = name if name in checkpoint or scheme == _STATIC_WITH_OFFSET else None
            input_quant = common.read_input_quant(checkpoint, f"{module}.input_scale", offset)
            yield INPUT, input_quant.expand(outputs, 2)
        yield SCALES, checkpoint.read_numbers(f"{module}.weight_scale", *shape).expand(outputs, -1)


def _pop_scattering(config: dict[str, Any]) -> set[str]:
    """Remove each `actorder` that scatters groups, which the library no longer reads.

    Returns the names of the config groups that had one.
    """
    names = set()
    for name, group in config.get("config_groups", {}).items():
        weights = group.get("weights") if isinstance(group, dict) else None
        if weights and str(weights.get("actorder")).lower() in ("group", "dynamic", "true"):
            del weights["actorder"]
            names.add(name)
    return names


def _plain_weight(checkpoint: Checkpoint, module: str, scheme: Scheme) -> Tensor:
    weight = checkpoint.read_integers(name := f"{module}.weight")
    if scheme.bits == 4 and weight.numel() and (weight.min() < -8 or weight.max() > 7):
        raise checkpoint.error(name, "holds values that do not fit 4 bits")
    return weight


def _packed_weight(checkpoint: Checkpoint, module: str, scheme: Scheme) -> Tensor:
    """A word holds consecutive inputs. The last word of a row may be padded."""
    outputs, inputs = checkpoint.read_numbers(f"{module}.weight_shape", 2)[:, 0].long().tolist()
    shape = outputs, -(-inputs * scheme.bits // 32)
    words = unpacking.read_shaped(checkpoint, f"{module}.weight_packed", torch.int32, shape)
    return unpacking.signed_fields(words, scheme.bits)[:, :inputs]


def _zero_points(checkpoint: Checkpoint, name: str, rule: _Rule, shape: tuple[int, int]) -> Tensor:
    """Beside a packed weight, a word holds the zero points of consecutive outputs."""
    assert rule.scheme
    outputs, groups = shape
    if rule.has_one_scale or not rule.is_packed:
        return common.read_offsets(checkpoint, name, torch.empty(shape, device="meta"))
    bits = rule.scheme.bits
    words = unpacking.read_shaped(checkpoint, name, torch.int32, [-(-outputs * bits // 32), groups])
    return unpacking.signed_fields(words.T, bits)[:, :outputs].T.float()


def _first_match(rules: list[_Rule], module: str) -> _Rule:
    return next((rule for rule in rules if rule.matches(module)), _Rule(module))


def _scheme(name: str, group: Any, stored: str) -> Scheme:
    weights = getattr(group, "weights", None)
    inputs = getattr(group, "input_activations", None)
    if weights is None or group.output_activations:
        raise _refusal(f"has no weights, or has output_activations, in {name}")
    if mx := _MX_FORMATS.get(stored):
        given = weights.type, weights.num_bits, weights.group_size, weights.symmetric
        if given != ("float", mx.bits, GROUP, True):
            raise _refusal(f"has the format {stored} for other weights than {mx.name}'s in {name}")
        return mx
    for part, widths in (weights, (4, 8)), (inputs, (8,)):
        if part and (part.type != "int" or part.num_bits not in widths):
            raise _refusal(f"has {part.num_bits}-bit {_word(part.type)} values in {name}")
    if stored not in ("int-quantized", "naive-quantized", "pack-quantized"):
        raise _refusal(f"has the format {stored} in {name}")
    return _integer_scheme(name, weights, inputs)


def _integer_scheme(name: str, weights: Any, inputs: Any) -> Scheme:
    bits = weights.num_bits
    dtype: QuantDtype = "int4" if bits == 4 else "int8"
    size = weights.group_size if weights.strategy == "group" else 0
    strategies = ["channel", "tensor", *(["group"] if bits == 4 or inputs is None else [])]
    if weights.strategy not in strategies or (inputs and not weights.symmetric):
        kind = "symmetric" if weights.symmetric else "asymmetric"
        beside = " beside quantized activations" if inputs else ""
        raise _refusal(f"has {kind} weights by {_word(weights.strategy)}{beside} in {name}")
    if size % GROUP:
        raise _refusal(f"has the group_size {size} in {name}, which is no multiple of {GROUP}")
    if inputs is None:
        return Scheme(
            f"W{bits}A16", dtype, None, group_size=size, has_offsets=not weights.symmetric
        )
    if inputs.strategy != ("token" if inputs.dynamic else "tensor"):
        raise _refusal(f"has activations by {_word(inputs.strategy)} in {name}")
    if inputs.dynamic and not inputs.symmetric:
        raise _refusal(f"has asymmetric dynamic activations in {name}")
    if inputs.dynamic:
        return Scheme(f"dynamic W{bits}A8", dtype, INT8_PER_TOKEN, group_size=size)
    if bits == 4:
        raise _refusal(f"has 4-bit weights beside static activations in {name}")
    return _STATIC if inputs.symmetric else _STATIC_WITH_OFFSET


def _word(value: Any) -> str:
    return str(getattr(value, "value", value))


def _refusal(problem: str) -> LaunchError:
    return LaunchError(
        f"The quantization_config for compressed-tensors {problem}. Serve a checkpoint with "
        "int4, int8, MXFP4 or MXFP8 weights, such as llm-compressor's W4A16 or W8A8."
    )
