"""`vllm-cann check`: starting a launch's worker at full size on a dry simulated chip."""
