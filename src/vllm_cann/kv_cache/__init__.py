"""Sizing and allocating the KV cache."""
