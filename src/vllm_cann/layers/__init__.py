"""vLLM's layers, in terms of the operator interface."""
