"""The plugin's own settings, and which of vLLM's options it honours."""

from vllm_cann.config.env import DRY_RUN, VARIABLES, Settings

__all__ = ["DRY_RUN", "VARIABLES", "Settings"]
