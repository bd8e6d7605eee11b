"""The model runner: from a scheduler's output to sampled tokens."""
