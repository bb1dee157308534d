"""Checkpoint files: their index, their contents and the background writer."""
