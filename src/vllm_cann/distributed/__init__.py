"""Process groups, collectives and parallel layers. vLLM's executors start the ranks."""
