"""Tells a spike in the training loss from noise, and from a move to a new level."""

import heapq
import math
from collections import deque
from statistics import median
from typing import Any

#: The level is the median of this many losses, and the noise comes from so many of their changes.
_WINDOW, _NOISE_WINDOW = 30, 500
#: The noise is the change of this rank from the top, so a size that has come this often is noise.
_RANK = 3
#: A curve with no noise at all still moves by about this share of its level.
_LEAST_NOISE = 0.025
#: Data on which good weights do this many times worse than they ever have is broken, and not hard.
_BROKEN = 1000


class SpikeDetector:
    """Owns the recent losses, their changes from step to step, and the latest spike."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._changes: deque[float] = deque(maxlen=_NOISE_WINDOW)
        #: How far the latest spike rose, and for how many more steps it may come back.
        self._spike = (0.0, 0)
        self._highest = 0.0

    def state(self) -> list[Any]:
        return [list(self._recent), list(self._changes), self._spike, self._highest]

    def restore(self, state: list[Any]) -> None:
        self._recent.extend(state[0])
        self._changes.extend(state[1])
        self._spike, self._highest = (
            state[2:] if state[3:] else (self._spike, max(state[0], default=0))
        )

    @property
    def usual(self) -> float:
        return median(self._recent) if self._recent else math.inf

    def is_spike(self, loss: float) -> bool:
        """After a spike, give it only the losses from after the recovery."""
        if not math.isfinite(loss):
            return True
        rise, (earlier, steps_left) = loss - self.usual, self._spike
        self._spike = earlier, max(0, steps_left - 1)
        is_high = rise > self._factor * self._noise()
        is_broken = rise > _BROKEN * self._highest > 0
        if is_high and (is_broken or not steps_left or rise > self._factor * earlier):
            self._changes.extend([] if is_broken else [rise])
            self._spike = rise, _WINDOW
            return True
        # A rise that comes back on good weights and fresh data is how the data is from now on.
        self._changes.extend(
            [rise] * _RANK if is_high else [abs(loss - p) for p in [*self._recent][-1:]]
        )
        self._recent.append(loss)
        self._highest = max(self._highest, abs(loss))
        return False

    def _noise(self) -> float:
        """A few values show only a part of the noise, so it counts for more while there are few."""
        if len(self._changes) < 2 * _RANK:
            return _WINDOW * max(map(abs, self._recent), default=0) or math.inf
        largest = heapq.nlargest(_RANK, self._changes)[-1]
        return largest * (1 + _WINDOW / len(self._changes)) + _LEAST_NOISE * abs(self.usual)
