"""The digest of a log: its metadata, and the last, lowest and highest value of each metric.

A long log is digested by ``Columns.digest``. A short one is quicker event by event, without NumPy.
"""

from dataclasses import dataclass
from operator import itemgetter
from typing import Self

from tracker._log.history import UNLIMITED, History
from tracker._log.metadata import RunMetadata
from tracker._log.reader import read_events
from tracker.events import EpochEnd, Metrics, Model, PassEnd, Position

METADATA_TYPES = frozenset(
    {"start", "end", "failure", "config", "tags", "note", "goal", "alert", "horizon"}
)
WIDE_STEP = "its step does not fit in 64 bits"

#: A value and its step.
_Point = tuple[float, int]


class Stat(Model):
    """Summarises one metric. ``min`` and ``max`` ignore NaN, unless every value is NaN."""

    count: int
    last: float
    last_step: int
    min: float
    min_step: int
    max: float
    max_step: int

    @classmethod
    def of(cls, count: int, last: _Point, low: _Point, high: _Point) -> Self:
        return cls(**dict(zip(cls.model_fields, (count, *last, *low, *high), strict=True)))


@dataclass(frozen=True)
class Digest:
    metadata: RunMetadata
    metrics: dict[str, Stat]
    last_end: EpochEnd | PassEnd | None
    #: The time of each attempt's latest event, abandoned or not.
    latest: dict[int, float]

    @property
    def step(self) -> int:
        steps = [stat.last_step for stat in self.metrics.values()]
        return max(steps + ([self.last_end.step] if self.last_end else []), default=0)


def later_end(one: EpochEnd | PassEnd | None, other: EpochEnd | PassEnd) -> EpochEnd | PassEnd:
    """A test of the best weights comes last, but has the step and the epoch of those weights."""
    return one if one and is_test(other) and other.step < one.step else other


def is_test(end: EpochEnd | PassEnd) -> bool:
    return isinstance(end, PassEnd) and end.phase == "test"


def digest_events(history: History) -> Digest:
    metadata, last_end, rules = RunMetadata(), None, history.rules()
    latest: dict[int, float] = {}
    series: dict[str, list[_Point]] = {}
    for number, attempt in history.attempts.items():
        for start, end, written in read_events(attempt.path, 0, attempt.size, history.damage):
            latest[number] = max(latest.get(number, 0.0), written.time)
            event = rules[number].apply(written, start)
            if isinstance(written, Metrics) and abs(written.step) > UNLIMITED:
                history.damage.report(attempt.path, start, WIDE_STEP)
            elif isinstance(event, Metrics):
                for name, value in event.values.items():
                    series.setdefault(name, []).append((value, event.step))
            elif isinstance(event, EpochEnd | PassEnd):
                last_end = later_end(last_end, event)
            elif event and event.type in METADATA_TYPES:
                metadata.apply(event, Position(number, end))
    metrics = {}
    for name, points in series.items():
        numbers = [point for point in points if point[0] == point[0]] or points[:1]
        low, high = (pick(numbers, key=itemgetter(0)) for pick in (min, max))
        metrics[name] = Stat.of(len(points), points[-1], low, high)
    return Digest(metadata, metrics, last_end, latest)
