"""The workers: vLLM's `Worker` adapted to each device."""
