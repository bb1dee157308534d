"""Tells a spike in the training loss from noise."""

import math
from collections import deque
from statistics import median
from typing import Any

#: The usual loss is the median of this many, and the noise is the largest rise in so many.
_WINDOW, _NOISE_WINDOW = 30, 500
#: With fewer values than this the noise is not known, and only a non-finite loss counts.
_LEAST = 15


class SpikeDetector:
    """Owns the recent losses, their rises above the usual one, and the level at the start."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._rises: deque[float] = deque(maxlen=_NOISE_WINDOW)
        self._start: float | None = None

    def state(self) -> list[Any]:
        return [list(self._recent), list(self._rises), self._start]

    def restore(self, state: list[Any]) -> None:
        self._recent.extend(state[0])
        self._rises.extend(state[1])
        self._start = state[2]

    @property
    def usual(self) -> float:
        return median(self._recent) if self._recent else math.inf

    def is_spike(self, loss: float) -> bool:
        """A spike is left out of the recent values, so that it does not hide the next."""
        if not math.isfinite(loss) or (self._start is not None and loss > self._limit(self._start)):
            return True
        self._recent.append(loss)
        self._rises.append(loss - self.usual)
        if self._start is None and len(self._recent) >= _LEAST:
            self._start = median(self._recent)
        return False

    def _limit(self, start: float) -> float:
        """It must stand out from the noise, undo half of the progress, and add half to the loss."""
        usual = self.usual
        # A few values show only a part of the noise.
        noise = self._factor * max(self._rises) * (1 + _LEAST / len(self._rises))
        return usual + max(noise, (start - usual) / 2, abs(usual) / 2)
