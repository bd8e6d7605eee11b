"""The worker and its runner: from a scheduler's output to sampled tokens."""
