"""Checkpoints: the manager saves and loads them, the storage writes them, the index lists them."""
