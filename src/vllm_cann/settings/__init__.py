"""The plugin's own settings, and which of vLLM's options it honours."""

from vllm_cann.settings.environment import VARIABLES, Settings

__all__ = ["VARIABLES", "Settings"]
