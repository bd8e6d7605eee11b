"""`--quantization w8a8` and `w4a8`: quantizing float weights on load, with no calibration."""

from typing import Any, ClassVar

from vllm_cann.config import Settings
from vllm_cann.errors import LaunchError
from vllm_cann.ops import INT8_DYNAMIC
from vllm_cann.quantization.fp8 import (
    FloatCheckpointConfig,
    Fp8Config,
    block_of,
)
from vllm_cann.quantization.scheme import Scheme

_W8A8 = Scheme("w8a8", "int8", INT8_DYNAMIC, is_online=True)
# These stay floats: they run only once for each image, and their activations have outliers.
_VISION_MODULES = {"visual", "vision_model", "vision_tower", "connector", "multi_modal_projector"}


class OnlineQuantConfig(FloatCheckpointConfig):
    """Online quantization: one scheme, applied to a float or FP8 checkpoint as it loads."""

    scheme: ClassVar[Scheme]

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> Any:
        is_asked_of_fp8 = (
            user_quant == cls.name and hf_quant_cfg.get("quant_method") == Fp8Config.name
        )
        return cls.name if is_asked_of_fp8 else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "OnlineQuantConfig":
        if config.get("quant_method") == Fp8Config.name:
            return cls(block_of(config))
        raise LaunchError(
            f"--quantization {cls.name} is for float checkpoints, and config.json has a "
            "quantization_config. Remove the flag."
        )

    def schemes(self) -> set[Scheme]:
        return {self.scheme}

    def scheme_of(self, module: str) -> Scheme | None:
        return None if _VISION_MODULES.intersection(module.split(".")) else self.scheme

    def head_scheme(self, module: str) -> Scheme | None:
        chip = Settings.from_environment().chip
        if chip and not chip.operators.quant_matmul_int32_result:
            return None  # to give float32 logits, the chip would store 16-bit weights anyway
        return _W8A8  # at 4 bits it would lose as much accuracy as all other layers


class OnlineW8A8Config(OnlineQuantConfig):
    name, scheme = "w8a8", _W8A8


class OnlineW4A8Config(OnlineQuantConfig):
    name, scheme = "w4a8", Scheme("w4a8", "int4", INT8_DYNAMIC, is_online=True)
