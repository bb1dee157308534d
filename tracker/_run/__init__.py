"""The training-process side of a run."""
