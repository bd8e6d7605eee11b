"""`vllm-cann check`: starts a launch's worker at full size in a dry run of the simulator."""
