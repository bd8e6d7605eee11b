"""The model settings that a KV cache depends on, apart from the weights."""

import json

from vllm.config import ModelConfig


def model_settings(model: ModelConfig) -> dict[str, object]:
    """Return config.json with its overrides, without the keys that only record its origin."""
    settings: dict[str, object] = json.loads(model.hf_config.to_json_string(use_diff=False))
    return _without_origin(settings)


def _without_origin(settings: dict[str, object]) -> dict[str, object]:
    return {
        key: _without_origin(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in ("_name_or_path", "transformers_version")
    }
