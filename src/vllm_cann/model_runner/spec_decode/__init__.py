"""Speculative decoding: a speculator drafts tokens, and the model verifies them in one step."""
