"""Loading, packing and reloading weights."""
