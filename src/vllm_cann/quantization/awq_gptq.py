"""AWQ and GPTQ checkpoints. Both store `qweight`, `qzeros` and `scales`, with a row for inputs."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from vllm_cann.errors import LaunchError
from vllm_cann.files import shown
from vllm_cann.model_loader.checkpoint import Checkpoint
from vllm_cann.ops import GROUP
from vllm_cann.quantization import unpacking
from vllm_cann.quantization.config import Tensors, refuse_other_tensors
from vllm_cann.quantization.scheme import OFFSETS, SCALES, WEIGHT, Scheme
from vllm_cann.quantization.surveyed import SurveyedConfig
from vllm_cann.quantization.unpacking import read_shaped, signed_fields

_QUANTIZED_TENSORS = "qweight", "qzeros", "scales"


class _QweightConfig(SurveyedConfig):
    """What AWQ and GPTQ share."""

    advice: ClassVar[str]

    def __init__(self, config: dict[str, Any] | None = None) -> None:
        super().__init__()
        if config is None:
            raise self._refusal("is missing from config.json")
        self._has_quantized_head = config.get("lm_head") is True
        self._unconverted = self._names(config, "modules_to_not_convert")
        self._read_settings(config)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "_QweightConfig":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> Any:
        """vLLM's other names for the format only choose a GPU kernel."""
        is_asked = user_quant in (None, cls.name, *cls.aliases, "moe_wna16")
        return cls.name if is_asked and hf_quant_cfg.get("quant_method") == cls.name else None

    @abstractmethod
    def _read_settings(self, config: dict[str, Any]) -> None: ...

    @abstractmethod
    def _settings_of(self, module: str) -> Scheme | None: ...

    @abstractmethod
    def _weight(self, checkpoint: Checkpoint, module: str, scheme: Scheme) -> Tensor:
        """[outputs, inputs]"""

    @abstractmethod
    def _zero_points(self, words: Tensor, scheme: Scheme) -> Tensor:
        """[groups, outputs]"""

    def described_scheme(self, module: str) -> Scheme | None:
        if module.endswith(("lm_head", ".head")) and not self._has_quantized_head:
            return None
        if any(name in module for name in self._unconverted):
            return None
        return self._settings_of(module)

    def stored_scheme(self, checkpoint: Checkpoint, module: str) -> Scheme | None:
        names = [name for leaf in _QUANTIZED_TENSORS if (name := f"{module}.{leaf}") in checkpoint]
        if not names:
            return None
        if scheme := self._settings_of(module):
            return scheme
        raise checkpoint.error(names[0], f"is quantized, and {self.source} excludes its layer")

    def layer(
        self, checkpoint: Checkpoint, module: str, names: list[str], scheme: Scheme
    ) -> Tensors:
        refuse_other_tensors(checkpoint, names, {*_QUANTIZED_TENSORS, "g_idx", "bias"})
        weight = self._weight(checkpoint, module, scheme)
        yield WEIGHT, weight
        outputs, inputs = weight.shape
        groups = scheme.groups(inputs)
        yield from unpacking.read_groups(checkpoint, f"{module}.g_idx", scheme, weight)
        yield from unpacking.read_bias(checkpoint, module, outputs)
        name = f"{module}.qzeros"
        words = read_shaped(
            checkpoint, name, torch.int32, [groups, -(-outputs * scheme.bits // 32)]
        )
        offsets = self._zero_points(words, scheme)[:, :outputs].T.float()
        if scheme.has_offsets:
            yield OFFSETS, offsets
        elif offsets.any():
            raise checkpoint.error(
                name,
                "holds zero points that are not those of symmetric weights",
                f"Check sym and checkpoint_format in {self.source}.",
            )
        yield SCALES, checkpoint.read_numbers(f"{module}.scales", groups, outputs).T

    def _scheme(self, config: dict[str, Any], bits: tuple[int, ...], has_offsets: bool) -> Scheme:
        width, size = config.get("bits"), config.get("group_size")
        if width not in bits:
            raise self._refusal(f"has {shown(width)} bits")
        if type(size) is not int or (size != -1 and (size <= 0 or size % GROUP)):
            raise self._refusal(f"has the group_size {shown(size)}")
        return Scheme(
            f"{self.name.upper()} W{width}A16",
            "int4" if width == 4 else "int8",
            None,
            group_size=max(size, 0),
            has_offsets=has_offsets,
        )

    def _names(self, config: dict[str, Any], key: str) -> list[str]:
        names = [*_flattened(config.get(key) or [])]
        if not all(isinstance(name, str) for name in names):
            raise self._refusal(f"has the {key} {shown(config[key])}, where names belong")
        return names

    def _refusal(self, problem: str, advice: str = "") -> LaunchError:
        return LaunchError(
            f"The quantization_config for {self.name} {problem}. {advice or self.advice}"
        )


class AwqConfig(_QweightConfig):
    """AutoAWQ's GEMM format. A word holds eight outputs: the even ones, and then the odd ones."""

    name = "awq"
    aliases = "auto_awq", "awq_marlin"
    advice = (
        "Serve a 4-bit checkpoint of the version gemm, with zero points, in groups of a multiple "
        f"of {GROUP}."
    )

    def _read_settings(self, config: dict[str, Any]) -> None:
        version = config.get("version") or config.get("format") or "gemm"
        if str(version).lower() != "gemm":
            raise self._refusal(f"has the version {shown(version)}")
        if (backend := config.get("backend")) == "llm-awq":
            raise self._refusal(f"has the backend {backend}")
        if config.get("zero_point", True) is not True:
            raise self._refusal(f"has the zero_point {shown(config['zero_point'])}")
        self._only_scheme = self._scheme(config, (4,), has_offsets=True)

    def schemes(self) -> set[Scheme]:
        return {self._only_scheme}

    def _settings_of(self, module: str) -> Scheme:
        return self._only_scheme

    def _weight(self, checkpoint: Checkpoint, module: str, scheme: Scheme) -> Tensor:
        words = read_shaped(checkpoint, f"{module}.qweight", torch.int32, [None, None])
        fields = signed_fields(words.T, 4).view(words.shape[1], -1, 2, 4)
        return fields.permute(0, 3, 2, 1).reshape(-1, len(words))

    def _zero_points(self, words: Tensor, scheme: Scheme) -> Tensor:
        return signed_fields(words, 4).view(len(words), -1, 2, 4).mT.flatten(1)


class GptqConfig(_QweightConfig):
    """The format of AutoGPTQ and GPTQModel. A word of the weight holds consecutive inputs."""

    name = "gptq"
    aliases = "auto_gptq", "gptq_marlin"
    advice = (
        "Serve a checkpoint of 4 or 8 bits in the format gptq or gptq_v2, per channel or in "
        f"groups of a multiple of {GROUP}."
    )

    def _read_settings(self, config: dict[str, Any]) -> None:
        stored = config.get("checkpoint_format") or config.get("format") or "gptq"
        stored = "marlin" if config.get("is_marlin_format") else stored
        if stored not in ("gptq", "gptq_v2"):
            raise self._refusal(f"has the checkpoint_format {shown(stored)}")
        self._stores_zeros_less_one = stored == "gptq"
        self._converted = self._names(config, "modules_in_block_to_quantize")
        dynamic = config.get("dynamic") or {}
        self._rules: list[tuple[re.Pattern[str], Scheme | None]] = []
        try:
            for key, changes in (*dynamic.items(), ("", {})):
                scheme = None if key.startswith("-:") else self._own_scheme(config | changes)
                self._rules.append((re.compile(re.sub(r"^[-+]:", "", key)), scheme))
        except (AttributeError, TypeError, re.error):
            raise self._refusal(
                f"has the dynamic rules {shown(dynamic)}, which are not valid"
            ) from None

    def _own_scheme(self, config: dict[str, Any]) -> Scheme:
        scheme = self._scheme(config, (4, 8), has_offsets=not config.get("sym", True))
        is_scattered = config.get("desc_act") and not config.get("static_groups")
        return replace(scheme, is_scattered=bool(is_scattered and scheme.group_size))

    def schemes(self) -> set[Scheme]:
        return {scheme for _, scheme in self._rules if scheme}

    def described_scheme(self, module: str) -> Scheme | None:
        names = [*self._converted, "lm_head"] if self._converted else [""]
        return super().described_scheme(module) if any(n in module for n in names) else None

    def _settings_of(self, module: str) -> Scheme | None:
        return next(scheme for pattern, scheme in self._rules if pattern.match(module))

    def _weight(self, checkpoint: Checkpoint, module: str, scheme: Scheme) -> Tensor:
        words = read_shaped(checkpoint, f"{module}.qweight", torch.int32, [None, None])
        return signed_fields(words.T, scheme.bits)

    def _zero_points(self, words: Tensor, scheme: Scheme) -> Tensor:
        if self._stores_zeros_less_one:
            # Added to the whole word, since GPTQModel lets a zero borrow from the next field.
            words = words + (0x11111111 if scheme.bits == 4 else 0x01010101)
        return signed_fields(words, scheme.bits)


def _flattened(nested: Any) -> Iterator[Any]:
    if isinstance(nested, list):
        for part in nested:
            yield from _flattened(part)
    else:
        yield nested
