"""Benchmarks. Run each from the checkout, as `uv run python -m benchmarks.NAME`."""
