"""Training a run's steps again in a scratch folder, for ``tracker verify`` and ``tracker redo``."""
