"""The plugin's schedulers, and what they exchange with the workers."""
