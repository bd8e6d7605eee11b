"""What vLLM asks of a platform. Wiring only; vLLM imports these while it is half loaded itself."""
