"""``run.epochs`` and ``run.steps``: the position in the loops, resuming, and boundaries."""
