"""Loading quantized checkpoints, and quantizing float ones on load.

Each checkpoint format is a subclass of `CannQuantConfig`, listed in `registry.py`. It converts its
tensors to the common ones in `scheme.py`, which vLLM's weight loaders fuse and shard. A layer is
packed for the device as soon as its last tensor has been loaded.
"""
