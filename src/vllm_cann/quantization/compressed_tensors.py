"""compressed-tensors checkpoints with 8-bit integer weights, as llm-compressor writes them."""

import re
from typing import Any, NamedTuple

from vllm_cann.errors import LaunchError
from vllm_cann.model_loader.checkpoint import Checkpoint
from vllm_cann.ops import INT8_PER_TOKEN, INT8_STATIC
from vllm_cann.quantization import config as common
from vllm_cann.quantization.config import CannQuantConfig, Tensors
from vllm_cann.quantization.scheme import BIAS, INPUT, SCALES, WEIGHT, Scheme

_STATIC = Scheme("static W8A8", "int8", INT8_STATIC)
_STATIC_WITH_OFFSET = Scheme("asymmetric static W8A8", "int8", INT8_STATIC)
_DYNAMIC = Scheme("dynamic W8A8", "int8", INT8_PER_TOKEN)
_WEIGHTS_ONLY = Scheme("W8A16", "int8", None)
_LINEAR_TENSORS = {"weight", "weight_scale", "weight_zero_point", "bias"}
_LINEAR_TENSORS |= {"input_scale", "input_zero_point"}
_AN_EXPERT = r"\.experts\.\d+\."


class _Rule(NamedTuple):
    """One target of a config group, or an entry of `ignore`, which has no scheme."""

    target: str
    scheme: Scheme | None = None
    has_one_scale: bool = False

    def matches(self, module: str) -> bool:
        from compressed_tensors.utils.match import match_name

        return self.target == "Linear" or bool(match_name(module, self.target))


class CompressedTensorsConfig(CannQuantConfig):
    """The compressed-tensors format, described by `quantization_config` in config.json."""

    name = "compressed-tensors"
    _has_stacked_experts = False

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
            parsed = QuantizationConfig.model_validate(
                {key: config[key] for key in ("config_groups", "format", "ignore") if key in config}
            )
            rules = [_Rule(target) for target in parsed.ignore or ()]
            for name, group in parsed.config_groups.items():
                scheme = _scheme(name, group, parsed.format)
                has_one_scale = group.weights.strategy == "tensor"
                rules += (_Rule(target, scheme, has_one_scale) for target in group.targets)
            for rule in rules:
                rule.matches("")  # which compiles its pattern
        except (ValueError, KeyError, re.error) as error:
            raise _refusal(f"is not valid: {error}") from None
        # By the checkpoint's names, and by vLLM's. A name outranks the class.
        self._rules = self._renamed = sorted(rules, key=lambda rule: rule.target == "Linear")

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "CompressedTensorsConfig":
        return cls(config)

    def schemes(self) -> set[Scheme]:
        return {rule.scheme for rule in self._rules if rule.scheme}

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        def renamed(rule: _Rule) -> _Rule:
            if rule.target == "Linear" or rule.target.startswith("re:"):
                return rule
            weight = hf_to_vllm_mapper.map_name(f"{rule.target}.weight") or rule.target
            return rule._replace(target=weight.removesuffix(".weight"))

        self._renamed = [*map(renamed, self._renamed)]

    def survey(self, checkpoint: Checkpoint) -> None:
        self._has_stacked_experts = not any(re.search(_AN_EXPERT, name) for name in checkpoint)

    def scheme_of(self, module: str) -> Scheme | None:
        if self._has_stacked_experts and re.search(_AN_EXPERT, module):
            return None  # stacked experts are not Linear modules, so they were not quantized
        return _first_match(self._renamed, module).scheme

    def describes(self, module: str) -> bool:
        leaf = module.rpartition(".")[2]
        return any(leaf in rule.target and rule.matches(module) for rule in self._renamed)

    def tensors(self, checkpoint: Checkpoint) -> Tensors:
        for module, names in common.by_module(checkpoint).items():
            if module == "lm_head" and self.has_tied_head:
                continue
            weight = f"{module}.weight"
            rule = _first_match(self._rules, module)
            # The class "Linear" matches every name, including those of norms and embeddings.
            is_quantized = f"{weight}_scale" in checkpoint or (
                weight in checkpoint and checkpoint.is_integer(weight)
            )
            if rule.scheme and is_quantized:
                common.refuse_other_tensors(checkpoint, names, _LINEAR_TENSORS)
                layer = self._layer(checkpoint, module, rule.scheme, rule.has_one_scale)
                yield from common.as_served(checkpoint, module, layer)
            else:
                yield from ((name, checkpoint.read(name)) for name in names)

    def _layer(
        self, checkpoint: Checkpoint, module: str, scheme: Scheme, has_one_scale: bool
    ) -> Tensors:
        weight = checkpoint.read_integers(f"{module}.weight")
        yield WEIGHT, weight
        if (name := f"{module}.weight_zero_point") in checkpoint and checkpoint.read(name).any():
            raise checkpoint.error(name, "is not zero", "Export symmetric weights.")
        if (name := f"{module}.bias") in checkpoint:
            yield BIAS, checkpoint.read_numbers(name, len(weight))
        if scheme.input_spec == INT8_STATIC:
            name = f"{module}.input_zero_point"
            offset = name if name in checkpoint or scheme == _STATIC_WITH_OFFSET else None
            input_quant = common.read_input_quant(checkpoint, f"{module}.input_scale", offset)
            yield INPUT, input_quant.expand(len(weight), 2)
        rows = 1 if has_one_scale else len(weight)
        yield SCALES, checkpoint.read_numbers(f"{module}.weight_scale", rows).expand(len(weight), 1)


def _first_match(rules: list[_Rule], module: str) -> _Rule:
    return next((rule for rule in rules if rule.matches(module)), _Rule(module))


def _scheme(name: str, group: Any, default_format: str) -> Scheme:
    weights = getattr(group, "weights", None)
    inputs = getattr(group, "input_activations", None)
    for part in filter(None, (weights, inputs)):
        if (part.type, part.num_bits) != ("int", 8):
            raise _refusal(f"has {part.num_bits}-bit {_word(part.type)} values in {name}")
    if weights is None or group.output_activations:
        raise _refusal(f"has no weights, or has output_activations, in {name}")
    if not weights.symmetric or weights.strategy not in ("channel", "tensor"):
        kind = "symmetric" if weights.symmetric else "asymmetric"
        raise _refusal(f"has {kind} weights by {_word(weights.strategy)} in {name}")
    if (stored := group.format or default_format) not in ("int-quantized", "naive-quantized"):
        raise _refusal(f"has the format {_word(stored)} in {name}")
    if inputs is None:
        return _WEIGHTS_ONLY
    if inputs.strategy != ("token" if inputs.dynamic else "tensor"):
        raise _refusal(f"has activations by {_word(inputs.strategy)} in {name}")
    if inputs.dynamic and not inputs.symmetric:
        raise _refusal(f"has asymmetric dynamic activations in {name}")
    return _DYNAMIC if inputs.dynamic else _STATIC if inputs.symmetric else _STATIC_WITH_OFFSET


def _word(value: Any) -> str:
    return str(getattr(value, "value", value))


def _refusal(problem: str) -> LaunchError:
    return LaunchError(
        f"The quantization_config for compressed-tensors {problem}. Serve a checkpoint with "
        "symmetric int8 weights, per channel or tensor, such as llm-compressor's W8A8."
    )
