"""Reading a LoRA adapter in PEFT's format.

Any option that would change the adapter's result is either applied or refused, never ignored.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, FiniteFloat, PositiveInt, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from vllm.config import LoRAConfig
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest, _TensorLoRARequest
from vllm.lora.utils import get_adapter_absolute_path

from vllm_cann.files import faults_of, read_json_object, shown

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_MAX_CONFIG_BYTES = 2**24
_FACTOR = re.compile(r"\.lora_([AB]\.weight|embedding_[AB])$")
_BASE_WEIGHT = re.compile(r"(.+?)(?:\.base_layer)?\.(weight|bias)")
_MORE_WEIGHTS = "new_embeddings.safetensors", "new_embeddings.bin", "non_lora_trainables.bin"
# PEFT names its LoRA variants use_* and *_config. The ones below affect only training.
_FOR_TRAINING = {
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_config",
    "runtime_config",
    "velora_config",
}


class _Config(BaseModel):
    """The keys whose types are checked. vLLM would read the string "false" as true."""

    model_config = ConfigDict(extra="allow")

    r: PositiveInt
    lora_alpha: FiniteFloat
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, FiniteFloat] = {}
    use_rslora: bool = False
    use_dora: bool = False
    use_qalora: bool = False
    lora_bias: bool = False
    peft_type: str = "LORA"
    target_modules: list[str] | str = []
    target_parameters: list[str] = []
    modules_to_save: list[str] = []

    def for_vllm(self) -> PEFTHelper:
        return PEFTHelper.from_dict(self.model_dump())


@dataclass
class PEFTAdapter:
    config: PEFTHelper
    factors: dict[str, Tensor]  # by their names in the file
    base_weights: dict[tuple[str, str], Tensor]  # keyed by (module, "weight" or "bias")


def read_adapter(request: LoRARequest, limits: LoRAConfig) -> PEFTAdapter:
    """Read and check an adapter. A `ValueError` has a clause for the caller's message."""
    if isinstance(request, _TensorLoRARequest):
        return _classify_tensors(
            _checked(request._peft_config or {}, limits), request._lora_tensors or {}
        )
    folder = Path(get_adapter_absolute_path(request.path))
    if not (folder / CONFIG).exists():
        raise LoRAAdapterNotFoundError(request.name, request.path)
    try:
        keys = read_json_object(folder / CONFIG, _MAX_CONFIG_BYTES)
    except ValueError as error:
        raise ValueError(f"{CONFIG} is damaged: {error}. Correct it.") from None
    return _classify_tensors(_checked(keys, limits), _tensors(folder))


def _checked(keys: dict[str, Any], limits: LoRAConfig) -> _Config:
    try:
        config = _Config(**{key: value for key, value in keys.items() if value is not None})
    except ValidationError as error:
        raise ValueError(f"in {CONFIG}, {faults_of(error)}. Correct it.") from None
    if config.peft_type.upper() != "LORA":
        raise ValueError(f'its peft_type is {shown(config.peft_type)}. Only "LORA" is served.')
    for key, value in (config.model_extra or {}).items():
        if (usual := key.strip().lower().replace("-", "_")) in _Config.model_fields:
            raise ValueError(f"{CONFIG} has the key {shown(key)}. Write {shown(usual)}.")
        is_variant = key.startswith("use_") or key.endswith("_config")
        if value and (key == "trainable_token_indices" or is_variant) and key not in _FOR_TRAINING:
            raise ValueError(
                f"{CONFIG} sets {key}, which is not supported. Merge the adapter into the model."
            )
    config.for_vllm().validate_legal(limits)
    return config


def _tensors(folder: Path) -> dict[str, Tensor]:
    if not (folder / WEIGHTS).is_file():
        raise ValueError(
            f"it has no {WEIGHTS}, and pickled weights (.bin, .pt) are not read. Save it with "
            "safe_serialization=True."
        )
    for name in _MORE_WEIGHTS:
        if (folder / name).exists():
            raise ValueError(f"the weights in its {name} are not LoRA. Merge it into the model.")
    try:
        return load_file(folder / WEIGHTS)
    except SafetensorError as error:
        raise ValueError(f"its weights file is damaged ({error}). Copy it again.") from None


def _classify_tensors(config: _Config, tensors: dict[str, Tensor]) -> PEFTAdapter:
    contents = PEFTAdapter(config.for_vllm(), {}, {})
    # If only one expert parameter is adapted, PEFT gives its stacked matrices the same name
    # whichever parameter it is. vLLM would then use down_proj's scaling for gate_up_proj.
    parameters = {name.rpartition(".")[2] for name in config.target_parameters}
    is_gate_up_alone = "gate_up_proj" in parameters and "down_proj" not in parameters
    for name, tensor in tensors.items():
        if _FACTOR.search(name):
            inner_name = name.replace(".experts.lora_", ".experts.base_layer.lora_")
            contents.factors[inner_name if is_gate_up_alone else name] = tensor
        elif parts := _BASE_WEIGHT.fullmatch(name):
            contents.base_weights[parts[1], parts[2]] = tensor
        else:
            raise ValueError(f"its {name} is not a plain LoRA matrix. Merge it into the model.")
    return contents
