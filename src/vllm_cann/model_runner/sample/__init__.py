"""From logits to tokens and log-probabilities, without reading a token on the host."""

from vllm_cann.model_runner.sample.prompt_logprobs import PromptLogprobs, PromptLogprobsOutput
from vllm_cann.model_runner.sample.sampler import Sampler, SamplerOutput

__all__ = ["PromptLogprobs", "PromptLogprobsOutput", "Sampler", "SamplerOutput"]
