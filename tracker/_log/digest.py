"""A log in brief: its metadata, and the extremes and end of each metric.

A long log is digested from its columns. A short one is quicker event by event, with no NumPy.
"""

from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING

from tracker._log.history import WHOLE, History
from tracker._log.metadata import RunMetadata
from tracker._log.reader import read_events
from tracker.events import EpochEnd, Metrics, Model, PassEnd, Position

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from tracker._log.columns import Columns

_METADATA_TYPES = frozenset({"start", "end", "config", "tags", "note", "goal"})
WIDE_STEP = "its step does not fit in 64 bits"


class Stat(Model):
    """One metric. ``min`` and ``max`` pass over NaN, and are NaN only if every value is."""

    count: int
    last: float
    last_step: int
    min: float
    min_step: int
    max: float
    max_step: int


@dataclass(frozen=True)
class Digest:
    metadata: RunMetadata
    metrics: dict[str, Stat]
    #: The last pass or epoch to end.
    mark: EpochEnd | PassEnd | None
    #: By attempt, the time of its latest event, abandoned or not.
    latest: dict[int, float]

    @property
    def step(self) -> int:
        steps = [stat.last_step for stat in self.metrics.values()]
        return max(steps + ([self.mark.step] if self.mark else []), default=0)


def stat_of(steps: "NDArray[np.int64]", values: "NDArray[np.float64]") -> Stat:
    import numpy as np

    low, high = ((values == pick.reduce(values)).argmax() for pick in (np.fmin, np.fmax))
    return _stat(len(values), *((float(values[at]), int(steps[at])) for at in (-1, low, high)))


def digest_columns(columns: "Columns") -> Digest:
    metadata, metrics = RunMetadata(), {}
    for after, event in columns.events(_METADATA_TYPES):
        metadata.apply(event, after)
    for name in columns.names:
        metrics[name] = stat_of(columns.array(name, "steps"), columns.array(name, "values"))
    marks = (event for _, event in columns.events(("epoch_end", "pass_end"), backwards=True))
    mark = next((event for event in marks if isinstance(event, EpochEnd | PassEnd)), None)
    return Digest(metadata, metrics, mark, columns.latest)


def digest_events(history: History) -> Digest:
    metadata, mark, rules = RunMetadata(), None, history.rules()
    latest: dict[int, float] = {}
    series: dict[str, list[tuple[float, int]]] = {}
    for number, attempt in history.attempts.items():
        for start, end, written in read_events(attempt.path, 0, attempt.size, history.damage):
            latest[number] = max(latest.get(number, 0.0), written.time)
            event = rules[number].apply(written, start)
            if isinstance(written, Metrics) and abs(written.step) > WHOLE:
                history.damage.report(attempt.path, start, WIDE_STEP)
            elif isinstance(event, Metrics):
                for name, value in event.values.items():
                    series.setdefault(name, []).append((value, event.step))
            elif isinstance(event, EpochEnd | PassEnd):
                mark = event
            elif event and event.type in _METADATA_TYPES:
                metadata.apply(event, Position(number, end))
    metrics = {}
    for name, points in series.items():
        numbers = [point for point in points if point[0] == point[0]] or points[:1]
        low, high = (pick(numbers, key=itemgetter(0)) for pick in (min, max))
        metrics[name] = _stat(len(points), points[-1], low, high)
    return Digest(metadata, metrics, mark, latest)


def _stat(
    count: int, last: tuple[float, int], low: tuple[float, int], high: tuple[float, int]
) -> Stat:
    """From values with their steps."""
    return Stat(
        count=count,
        last=last[0],
        last_step=last[1],
        min=low[0],
        min_step=low[1],
        max=high[0],
        max_step=high[1],
    )
