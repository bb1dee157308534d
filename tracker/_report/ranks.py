"""Gathers what each rank did: how it spent its time, and where it had the lowest or highest value."""

from collections import Counter, defaultdict
from typing import Any

from tracker._report.curves import Curve
from tracker._report.parts import Limits, Part
from tracker._report.plain import line
from tracker.events import Extremes, PassEnd

_Points = list[tuple[int, float, float]]


class Ranks:
    def __init__(self) -> None:
        self._times: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._extremes: defaultdict[str, defaultdict[str, _Points]] = defaultdict(
            lambda: defaultdict(list)
        )

    def apply(self, event: PassEnd | Extremes) -> None:
        if isinstance(event, PassEnd):
            for rank, spent in enumerate(event.ranks):
                self._times[rank].update(spent.model_dump())
            return
        for side, ranks in (("lowest", event.lowest), ("highest", event.highest)):
            for name, rank in ranks.items():
                self._extremes[name][side].append((event.step, event.time, rank))

    def describe(self, part: Part, limits: Limits) -> dict[str, Any]:
        """A rank's number travels as a curve, which keeps the same steps as its metric's band."""
        names = part.first(list(self._extremes), limits.readings, "metrics' extreme ranks")
        return {
            "times": [{"rank": rank, **spent} for rank, spent in self._times.items()],
            "extremes": [
                {"name": line(name)}
                | {
                    side: part.add_curve(Curve.of(points), side, name, family=f"ranks/{name}")
                    for side, points in self._extremes[name].items()
                }
                for name in names
            ],
        }
