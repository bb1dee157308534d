"""Sweeps on Optuna that survive pre-emption. It needs the extra ``sweep``."""

from tracker._sweep.in_process import sweep

__all__ = ["sweep"]
