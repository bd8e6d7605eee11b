"""Speculative decoding: a drafter guesses the next tokens, and the model checks them at once."""
