"""Training from a YAML file, for ``tracker train`` and the Flower apps."""

from tracker.training._config._loading import load

__all__ = ["load"]
