"""One OpenAI endpoint in front of prefillers and decoders. It imports neither torch nor vLLM."""
