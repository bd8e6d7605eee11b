"""The defaults and checks for Dots3-Note. `sparse.py` checks its full layers."""

from collections.abc import Iterator

from vllm.config import VllmConfig

from vllm_cann.config.ascend import AscendOptions
from vllm_cann.config.naming import architecture_of
from vllm_cann.errors import LaunchError
from vllm_cann.hardware import Chip
from vllm_cann.hardware.mla import SIZE_KEYS

MODEL_TYPE = "dots3_note"
MTP_PREFIX = "model.mtp."  # of the MTP layer's own embedding
SLIDING = "sliding_attention"
WINDOW_KEYS = "num_attention_heads", "q_lora_rank", *SIZE_KEYS  # window layers read `swa_` + key
FIXED_KEYS = {
    "attention_gate_type": "headwise",
    "swa_attention_gate_type": "headwise",
    "apply_mla_qkv_lora_rescale": True,
    "attention_bias": False,
    "use_dsa": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
}
_NAME = "Dots3NoteForCausalLM"
OTHER_LAYOUT = (
    f"{_NAME} needs config.json in its published layout, with model_type {MODEL_TYPE} and no "
    "text_config. Use the published file."
)


def _is_dots3_note(config: VllmConfig) -> bool:
    return architecture_of(config.model_config) == _NAME


def apply_defaults(config: VllmConfig) -> None:
    if not _is_dots3_note(config):
        return
    if config.model_config.hf_config.model_type != MODEL_TYPE:  # no other check could read it
        raise LaunchError(OTHER_LAYOUT)
    scheduler = config.scheduler_config
    # Window layers cache whole keys and values, so they should free their old blocks.
    if scheduler.disable_hybrid_kv_cache_manager is None and not config.kv_transfer_config:
        scheduler.disable_hybrid_kv_cache_manager = False


def problems(config: VllmConfig, chip: Chip | None) -> Iterator[str]:
    if not _is_dots3_note(config):
        return
    text = config.model_config.hf_text_config
    keys = [(key, getattr(text, key), value) for key, value in FIXED_KEYS.items()]
    keys += [("rope_type", text.rope_parameters.get("rope_type"), "default")]
    for key, given, value in keys:
        if given != value:
            yield f"{_NAME} supports only {key} {value}, and not {given}. Serve another model."
    head_size = text.swa_qk_nope_head_dim + text.swa_qk_rope_head_dim
    if not text.swa_qk_rope_head_dim <= text.swa_v_head_dim <= head_size:
        yield (
            f"{_NAME} supports a swa_v_head_dim from {text.swa_qk_rope_head_dim} to {head_size}, "
            f"and not {text.swa_v_head_dim}. Serve another model."
        )
    if (heads := text.swa_num_attention_heads) % config.parallel_config.tensor_parallel_size:
        yield f"--tensor-parallel-size must divide the {heads} heads of {_NAME}'s window layers."


def options_without_effect(config: VllmConfig) -> Iterator[tuple[str, str]]:
    if _is_dots3_note(config) and AscendOptions.of(config).enable_mlapo:
        yield "enable_mlapo", " The fused prolog has no norm for the rope key."
