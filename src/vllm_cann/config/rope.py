"""Ropes whose frequencies depend on the length of the sequence: LongRoPE and dynamic NTK."""

from collections.abc import Iterator

from vllm.config import ModelConfig, VllmConfig
from vllm.transformers_utils.config import iter_rope_parameters

from vllm_cann.config.naming import architecture_of
from vllm_cann.hardware import Chip


def long_rope_threshold(model: ModelConfig) -> int | None:
    """The longest sequence that uses LongRoPE's short factors. None if no request can be longer."""
    originals = [
        int(parameters["original_max_position_embeddings"])
        for parameters in iter_rope_parameters(model.hf_text_config)
        if parameters["rope_type"] == "longrope"
    ]
    if originals and min(originals) < model.max_model_len:
        return min(originals)
    return None


def draft_long_rope_threshold(config: VllmConfig) -> int | None:
    """The draft model's threshold, if it equals the target's.

    A request is recomputed only at the target's threshold, so the draft model can change factors
    only there.
    """
    assert config.speculative_config is not None
    own = long_rope_threshold(config.speculative_config.draft_model_config)
    return own if own == long_rope_threshold(config.model_config) else None


def cannot_switch_factors(model: ModelConfig) -> str:
    threshold = long_rope_threshold(model)
    return (
        f"{architecture_of(model)} uses LongRoPE's long factors above {threshold} tokens, but its "
        f"rotary embedding cannot switch factors for each request. Set --max-model-len {threshold}."
    )


def problems(config: VllmConfig, chip: Chip | None) -> Iterator[str]:
    model = config.model_config
    text = model.hf_text_config
    if long_rope_threshold(model):
        varies_by_layer = "rope_type" not in text.rope_parameters
        if varies_by_layer or model.uses_mrope:
            yield cannot_switch_factors(model)
    trained = getattr(text, "max_trained_positions", None)
    trained = trained or getattr(text, "max_position_embeddings", None)
    for parameters in iter_rope_parameters(text):
        # With an alpha, the base is scaled once and for all.
        is_dynamic = parameters["rope_type"] == "dynamic" and "alpha" not in parameters
        limit = parameters.get("max_trained_positions", trained)
        if is_dynamic and limit and limit < model.max_model_len:
            yield (
                f"{architecture_of(model)} uses dynamic NTK RoPE scaling, whose frequencies change "
                f"with each token after the first {limit}. Longer sequences are not supported. Set "
                f"--max-model-len {limit}."
            )
            return
