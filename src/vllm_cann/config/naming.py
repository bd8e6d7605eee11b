"""The name of a model in error messages."""

from vllm.config import ModelConfig


def architecture_of(model: ModelConfig) -> str:
    """The architecture in the model's config.json.

    vLLM's own name for it may be `TransformersForCausalLM`.
    """
    return (model.architectures or [model.architecture])[0]
