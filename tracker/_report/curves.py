"""Sends series to the page: whole if they fit, or else thinned to points that were really logged."""

import base64
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tracker._report.spikes import Indices, Spikes
from tracker._shared.thin import thin

Floats = NDArray[np.float64]
#: The first and the last step.
Window = tuple[int, int]
Points = tuple[NDArray[np.int64], Floats, Floats]
#: Times travel as whole ticks, which compress far better than seconds. ``source.js`` knows this too.
_TICKS_PER_SECOND = 10_000
_FEWEST_POINTS = 16
#: Each curve adds this many points to those that it is aligned with, up to the second number.
_POINTS, _MOST_POINTS = 2400, 12_000


def screenful(curves: int) -> int:
    """Returns the most points that each of so many aligned curves needs on a chart."""
    return min(_MOST_POINTS, _POINTS * curves)


def span_of(steps: NDArray[np.int64], window: Window | None, beyond: int = 1) -> range:
    """Returns the indices between two steps, and some more on each side for a line to go to."""
    if window is None:
        return range(len(steps))
    low, high = (max(-(2**63), min(step, 2**63 - 1)) for step in window)
    first, end = int(steps.searchsorted(low)), int(steps.searchsorted(high, side="right"))
    return range(max(0, first - beyond), min(len(steps), end + beyond))


class Curve:
    """A series that is read on first use. ``read`` returns its steps, times and values."""

    def __init__(self, count: int, read: Callable[[], Points]) -> None:
        self.count = count
        self._read = read

    @classmethod
    def of(cls, points: Sequence[tuple[int, float, float]]) -> Self:
        def read() -> Points:
            steps = np.array([max(-(2**63), min(point[0], 2**63 - 1)) for point in points])
            times, values = np.array([point[1:] for point in points], dtype=np.float64).T
            return steps, times, values

        return cls(len(points), read)

    @cached_property
    def points(self) -> Points:
        """The points in order of step."""
        steps, times, values = self._read()
        if (steps[1:] >= steps[:-1]).all():
            return steps, times, values
        order = steps.argsort(kind="stable")
        return steps[order], times[order], values[order]

    @cached_property
    def _spikes(self) -> Spikes:
        return Spikes(self.points[2])

    def outline(self, span: range, limit: int) -> Indices:
        """Chooses up to ``limit`` points: spikes and NaNs first, and then each stretch's extremes."""
        if len(span) <= limit:
            return np.arange(span.start, span.stop)
        spikes = self._spikes.within(span, limit // 2)
        extremes = thin(self.points[2][span.start : span.stop], limit - len(spikes))
        return np.union1d(spikes, extremes + span.start)

    def at(self, steps: NDArray[np.int64], span: range, neighbours: bool) -> Indices:
        """Finds the last point at each step, or with ``neighbours`` those around a step it lacks."""
        found = self.points[0].searchsorted(steps, side="right") - 1
        exact = self.points[0][found] == steps
        found = np.concatenate([found, found[~exact] + 1]) if neighbours else found[exact]
        return found[(found >= span.start) & (found < span.stop)]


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


def aligned(
    curves: Sequence[tuple[Curve, Clock]],
    limit: int,
    window: Window | None = None,
    focus: Sequence[Window] = (),
) -> list[dict[str, Any]]:
    """Returns about ``limit`` points at most of each curve, between the steps of ``window``.

    A step that is kept for one curve is kept for all. The page can then take the true mean over
    any of a group's seeds, or draw one metric against another, from thinned curves. Each window
    in ``focus`` gets a chart's worth of points besides.
    """

    def outline(curve: Curve, span: range, most: int) -> Indices:
        each = max(_FEWEST_POINTS, most // len(curves))
        return curve.outline(span, most if len(span) <= most else each)

    spans = [(curve, span_of(curve.points[0], window)) for curve, _ in curves]
    kept = [outline(curve, span, limit) for curve, span in spans]
    for close, (i, (curve, _)) in product(focus, enumerate(spans)):
        # The outermost point stands for others too, so it must not be the one next to the window.
        span = span_of(curve.points[0], close, beyond=2)
        kept[i] = np.union1d(kept[i], outline(curve, span, screenful(len(curves))))
    if len(curves) > 1 and any(len(span) > limit for _, span in spans):
        # The first turn adds neighbours where a curve lacks a step, and the second shares those.
        for neighbours in (True, False):
            steps = [curve.points[0][own] for (curve, _), own in zip(spans, kept, strict=True)]
            shared = np.unique(np.concatenate(steps))
            kept = [
                np.union1d(own, curve.at(shared, span, neighbours))
                for (curve, span), own in zip(spans, kept, strict=True)
            ]
    return [
        _encoded(curve, clock, span, own)
        for (curve, clock), (_, span), own in zip(curves, spans, kept, strict=True)
    ]


def _encoded(curve: Curve, clock: Clock, span: range, kept: Indices) -> dict[str, Any]:
    """A thinned curve also has the ``counts`` and ``means`` of the finite values nearest each point.

    Its points are extremes, so smoothing them instead would give a biased line.
    """
    steps, times, values = curve.points
    with np.errstate(all="ignore"):
        ticks = np.nan_to_num(clock.elapsed(times[kept]) * _TICKS_PER_SECOND).round()
        data = {
            "total": len(span),
            "steps": _column(np.diff(steps[kept].astype(np.float64), prepend=0)),
            "times": _column(np.diff(ticks, prepend=0)),
            "values": _column(values[kept]),
        }
        if len(kept) < len(span):
            part = values[span.start : span.stop]
            starts = np.concatenate([[0], (kept[:-1] + kept[1:]) // 2 + 1 - span.start])
            counts, sums = np.diff(starts, append=len(part)), np.add.reduceat(part, starts)
            if not np.isfinite(sums).all():
                finite = np.isfinite(part)
                counts = np.add.reduceat(finite, starts, dtype=np.int64)
                sums = np.add.reduceat(np.where(finite, part, 0), starts)
            # The means are only ever smoothed, so they can do with half the bytes.
            means = ((sums / counts).view(np.uint64) >> 28 << 28).view(np.float64)
            data |= {"counts": _column(counts), "means": _column(means)}
    return data


def _column(numbers: NDArray[Any]) -> str:
    """Writes 64-bit floats exactly. All first bytes come first, and so on, which compresses well."""
    planes = np.ascontiguousarray(numbers, "<f8").view(np.uint8).reshape(-1, 8).T
    return base64.b64encode(planes.tobytes()).decode()
