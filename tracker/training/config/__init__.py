"""Training from a YAML file: what ``tracker train`` does, for use from Python."""

from tracker.training.config._experiment import Experiment
from tracker.training.config._loading import load

__all__ = ["Experiment", "load"]
