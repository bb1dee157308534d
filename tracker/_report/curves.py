"""Reduces a series to the few points that the page draws, and keeps its spikes, NaNs and means."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tracker._view.thin import thin

Floats = NDArray[np.float64]
Points = tuple[NDArray[np.int64], Floats, Floats]
_DIGITS = 8


@dataclass(frozen=True)
class Curve:
    """A series that is read on demand. ``read`` returns its steps, times and values."""

    count: int
    read: Callable[[], Points]

    @classmethod
    def of(cls, points: Sequence[tuple[int, float, float]]) -> Self:
        def read() -> Points:
            steps = np.array([max(-(2**63), min(point[0], 2**63 - 1)) for point in points])
            times, values = np.array([point[1:] for point in points], dtype=np.float64).T
            return steps, times, values

        return cls(len(points), read)


class Clock:
    """Converts times to seconds of running, leaving out the gaps between a run's attempts."""

    def __init__(self, attempts: Sequence[tuple[float, float]]) -> None:
        """Each attempt is given as the times of its first and last event."""
        starts, ends = np.array(sorted(attempts) or [(0.0, 0.0)], dtype=np.float64).T
        spent = (np.minimum(ends[:-1], starts[1:]) - starts[:-1]).clip(min=0)
        self._starts = starts
        self._before = np.concatenate([[0.0], spent.cumsum()])

    def elapsed(self, times: Floats) -> Floats:
        attempt = (np.searchsorted(self._starts, times, side="right") - 1).clip(min=0)
        return np.asarray(times - self._starts[attempt] + self._before[attempt])

    def at(self, time: float) -> float:
        return round(float(self.elapsed(np.array([time]))[0]), 4)


def curve_data(
    curve: Curve, clock: Clock, limit: int, window: tuple[int, int] | None = None
) -> dict[str, Any]:
    """Returns at most ``limit`` points, and as many again between the steps of ``window``.

    A thinned curve also has, for each point, the ``counts`` and ``means`` of the finite values
    nearest to it. The points are extremes, so smoothing them instead would give a biased line.
    """
    steps, times, values = curve.read()
    kept = thin(values, limit)
    if window:
        between = np.flatnonzero((steps >= window[0]) & (steps <= window[1]))
        kept = np.union1d(kept, between[thin(values[between], limit)])
    with np.errstate(all="ignore"):
        points = {
            "steps": steps[kept].tolist(),
            "times": clock.elapsed(times[kept]).round(4).tolist(),
            "values": _rounded(values[kept]),
        }
        if len(kept) < len(values):
            starts = np.concatenate([[0], (kept[:-1] + kept[1:]) // 2 + 1])
            finite = np.isfinite(values)
            counts = np.add.reduceat(finite, starts, dtype=np.int64)
            sums = np.add.reduceat(values if finite.all() else np.where(finite, values, 0), starts)
            points |= {"counts": counts.tolist(), "means": _rounded(sums / counts)}
    return points


def _rounded(values: Floats) -> list[float]:
    return [float(f"{value:.{_DIGITS}g}") for value in values.tolist()]
