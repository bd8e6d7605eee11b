"""vLLM's platform classes. vLLM imports them while it is half loaded, so they import lazily."""
