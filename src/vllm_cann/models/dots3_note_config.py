"""Dots3-Note's config.json. vLLM's class would take DeepSeek-V3's value for a missing key."""

from typing import Any

import transformers
from vllm.transformers_utils.configs import dots3_note

from vllm_cann.config.dots3_note import FIXED_KEYS, OTHER_LAYOUT, SLIDING, WINDOW_KEYS
from vllm_cann.errors import LaunchError

_KEYS = (
    *WINDOW_KEYS,
    *("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings", "rms_norm_eps"),
    *("intermediate_size", "moe_intermediate_size", "routed_scaling_factor", "index_topk"),
    *("index_n_heads", "index_head_dim", "sliding_window", "bos_token_id", "eos_token_id"),
)
_SCHEDULE_KEYS = "num_hidden_layers", "use_sliding_window"


class Dots3NoteConfig(dots3_note.Dots3NoteConfig):
    """The published layout, with transformers' defaults."""

    def __init__(self, **given: Any) -> None:
        if "text_config" in given:
            raise LaunchError(OTHER_LAYOUT)
        text: Any = transformers.Dots3NoteTextConfig()
        window = text.per_layer_config[SLIDING]
        keys = {key: getattr(text.per_layer_config[0], key) for key in _KEYS}
        keys |= {f"swa_{key}": getattr(window, key) for key in WINDOW_KEYS}
        keys["swa_rope_theta"] = text.rope_parameters[SLIDING]["rope_theta"]
        keys["rope_theta"] = text.default_theta
        keys["sliding_window"] = given.get("sliding_window_size", text.sliding_window)
        keys["first_k_dense_replace"] = text.mlp_layer_types.count("dense")
        keys |= FIXED_KEYS | {key: value for key, value in given.items() if value is not None}
        if "layer_types" not in keys:
            schedule = {key: keys[key] for key in keys.keys() & _SCHEDULE_KEYS}
            keys["layer_types"] = transformers.Dots3NoteTextConfig(**schedule).layer_types
        keys.setdefault("sliding_window_size", keys["sliding_window"])
        super().__init__(**keys)
