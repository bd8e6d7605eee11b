"""Implementations of the operator interface. None imports vLLM."""
