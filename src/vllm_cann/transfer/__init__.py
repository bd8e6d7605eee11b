"""Moving KV caches between servers. Importing this loads neither torch nor vLLM."""
