"""Connectors that keep caches in a store, from which any server may read them later."""
