"""Tells a spike in the training loss from noise."""

import heapq
import math
from collections import deque
from statistics import median
from typing import Any

#: The usual loss is the median of this many, and the noise comes from the rises of so many.
_WINDOW, _NOISE_WINDOW = 30, 500
#: With fewer values than this the noise is not known, and a spike must be many times any loss so far.
_LEAST, _EARLY_FACTOR = 15, 50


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
        if not math.isfinite(loss) or loss > self._limit():
            return True
        self._recent.append(loss)
        self._rises.append(loss - self.usual)
        if self._start is None and len(self._recent) >= _LEAST:
            self._start = median(self._recent)
        return False

    def _limit(self) -> float:
        """It must stand out from the noise, undo half of the progress, and add half to the loss."""
        if self._start is None:
            known = len(self._recent) >= _LEAST // 3
            return _EARLY_FACTOR * (max(map(abs, self._recent)) or math.inf) if known else math.inf
        usual, start = self.usual, self._start
        # The very largest rises are left out, or one spike that was missed would hide the later ones.
        rise = heapq.nlargest(2 + len(self._rises) // 250, self._rises)[-1]
        # A few values show only a part of the noise.
        noise = self._factor * rise * (1 + 3 * _LEAST / len(self._rises))
        return usual + max(noise, (start - usual) / 2, abs(usual) / 2)
