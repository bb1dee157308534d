"""Sweeps on Optuna, whose trials are ordinary runs and go on after a kill."""
