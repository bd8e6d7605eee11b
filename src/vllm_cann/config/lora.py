"""vLLM's LoRA options: those that are refused, and those that have no effect."""

from collections.abc import Iterator

from vllm.config import VllmConfig

_REFUSED = {
    "--enable-tower-connector-lora": "enable_tower_connector_lora",
    "--enable-moe-shared-loras": "enable_moe_shared_loras",
    "--max-lora-cls-labels": "max_lora_cls_labels",
}


def problems(config: VllmConfig, chip: object) -> Iterator[str]:
    if (lora := config.lora_config) is None:
        return
    for flag, name in _REFUSED.items():
        if getattr(lora, name):
            yield f"{flag} is not supported yet. Remove it."
    if lora.lora_dtype != config.model_config.dtype:
        yield f"--lora-dtype must be the model's dtype, {config.model_config.dtype}. Remove it."


def options_without_effect(config: VllmConfig) -> Iterator[tuple[str, str]]:
    if (lora := config.lora_config) is None:
        return
    given = {
        "--fully-sharded-loras": lora.fully_sharded_loras,
        "--specialize-active-lora": lora.specialize_active_lora,
        "--lora-split-k-reduction": lora.split_k_reduction != "atomic",
    }
    yield from ((flag, "") for flag, is_given in given.items() if is_given)
