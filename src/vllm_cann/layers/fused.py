"""Importing this module registers the norm, rope, activation and logits layers with vLLM."""

from vllm_cann.layers import activation, logits, norm, rope  # noqa: F401
