"""How a refusal names the model."""

from vllm.config import ModelConfig


def architecture_of(model: ModelConfig) -> str:
    """As its config.json has it. vLLM's own answer may be `TransformersForCausalLM`."""
    return (model.architectures or [model.architecture])[0]
