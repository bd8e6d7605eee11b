"""LoRA: reading adapters, keeping them in slots, and applying them in layers."""
