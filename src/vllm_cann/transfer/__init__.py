"""KV transfer between prefill and decode servers. Importing this loads neither torch nor vLLM."""
