"""What a model that is spread over several ranks needs. vLLM's executors start the ranks."""
