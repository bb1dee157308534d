"""Detectors that return a message when a problem begins, and no other until it has passed."""

import math
from typing import Any

from tracker.plugin import Progress

_BLOCK_SIZE = 50
_MIN_STEPS = 10


class Divergence:
    """Keeps the first and the best median of blocks of losses, so that one spike raises no alert."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._block: list[float] = []
        self._first: float | None = None
        self._best = math.inf
        self._diverged = False

    def state(self) -> list[Any]:
        return [list(self._block), self._first, self._best, self._diverged]

    def restore(self, state: list[Any]) -> None:
        block, self._first, self._best, self._diverged = state
        self._block = list(block)

    def add(self, value: float) -> str | None:
        self._block.append(value)
        if len(self._block) < _BLOCK_SIZE:
            return None
        median = sorted(self._block)[(_BLOCK_SIZE - 1) // 2]
        self._block.clear()
        if self._first is None:
            self._first = median
        self._best = min(self._best, median)
        # Near zero a loss doubles by chance, so it must also have lost half of all it had gained.
        margin = max((self._factor - 1) * abs(self._best), (self._first - self._best) / 2)
        before, self._diverged = self._diverged, median - self._best > margin
        if self._diverged and not before:
            return f"has risen to {median:.4g} from a best of {self._best:.4g}"
        return None


class DataWait:
    """Sums the time of the current period, to measure the share of it spent on fetching data."""

    def __init__(self, share: float, period: float) -> None:
        self._share, self._period = share, period
        self._steps, self._seconds, self._data_seconds = 0, 0.0, 0.0
        self._too_slow = False

    def add(self, progress: Progress) -> str | None:
        if progress.skipped and progress.steps == progress.skipped + 1:
            return None  # this step waited for the batches that a resume skips
        self._steps += 1
        self._seconds += progress.step_seconds
        self._data_seconds += progress.step_data_seconds
        if self._seconds < self._period or self._steps < _MIN_STEPS:
            return None
        share = self._data_seconds / self._seconds
        self._steps, self._seconds, self._data_seconds = 0, 0.0, 0.0
        before, self._too_slow = self._too_slow, share > self._share
        if self._too_slow and not before:
            return f"{share:.0%} of training time goes on waiting for data; try more loader workers"
        return None
