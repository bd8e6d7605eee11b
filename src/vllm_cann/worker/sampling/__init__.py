"""From logits to tokens and log-probabilities, without reading a token on the host."""

from vllm_cann.worker.sampling.prompts import PromptScorer, PromptScores
from vllm_cann.worker.sampling.sampler import Sampler, Samples

__all__ = ["PromptScorer", "PromptScores", "Sampler", "Samples"]
