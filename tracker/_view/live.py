"""Follows a run as it is written, at a cost that does not grow with its length."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tracker._log.columns import Columns
from tracker._log.history import UNLIMITED
from tracker._log.liveness import is_open
from tracker._log.readable import readable_history
from tracker._record.summary import Target, goal_of, summary_of
from tracker._remote.views import Refresher
from tracker._shared.text import warn
from tracker._shared.thin import thin
from tracker._view.fields import matches
from tracker.errors import LogError
from tracker.events import Alert, EpochEnd, Event, Horizon, Metrics, PassEnd, Status, SystemSample

_CURVE_POINTS = 2000
_MOST_CURVES = 24
#: The pace is the mean over this long, so that it takes in validation and follows a slowdown.
_PACE_SECONDS = 600.0

_Arrays = tuple[NDArray[np.int64], NDArray[np.float64], NDArray[np.float64]]


class Curve:
    """Holds the points of one series, and thins them as it grows."""

    def __init__(self, arrays: _Arrays | None = None) -> None:
        self._arrays = arrays or (np.empty(0, np.int64), np.empty(0), np.empty(0))
        self._new: list[tuple[int, float, float]] = []
        self._thin()

    def add(self, step: int, time: float, value: float) -> None:
        self._new.append((step, time, value))
        if len(self._new) >= _CURVE_POINTS:
            self.arrays()

    def arrays(self) -> _Arrays:
        """Returns the steps, times and values."""
        if self._new:
            pairs = zip(self._arrays, zip(*self._new, strict=True), strict=True)
            steps, times, values = (np.append(old, new) for old, new in pairs)
            self._arrays, self._new = (steps, times, values), []
            self._thin()
        return self._arrays

    def _thin(self) -> None:
        steps, times, values = self._arrays
        if len(steps) > 2 * _CURVE_POINTS:
            kept = thin(values, _CURVE_POINTS, steps)
            self._arrays = steps[kept], times[kept], values[kept]


@dataclass(frozen=True)
class Progress:
    """Says how far a run has got. A field is None if the log does not give it."""

    status: Status
    step: int
    last_step: int | None
    epoch: int
    epochs: int | None
    seconds_per_step: float | None
    eta_seconds: float | None
    #: The time since the latest event, other than a reading of the machine.
    silent_seconds: float


class LiveRun:
    """Owns a watched run's curves, alerts and position. After the first read it reads only new lines."""

    def __init__(self, run_dir: Path, patterns: tuple[str, ...] = ()) -> None:
        self._patterns = patterns
        self._alive = is_open(run_dir)
        self._history = readable_history(run_dir)
        self._refresher = Refresher(run_dir)
        self._load()

    def _load(self) -> None:
        self._rules = self._history.rules()
        columns = Columns(self._history)
        digest = columns.digest()
        self._position, self.metadata = columns.end, digest.metadata
        summary = summary_of(self._history, digest, self._alive)
        self._step, self._epoch = summary.step, 0
        # The machine's readings go on while training hangs, so they are no sign of life.
        logged = (columns.array(name, "times")[-1] for name in columns.names[:_MOST_CURVES])
        started = (start.time for start in self._history.starts.values())
        self._updated = float(max([*logged, *started], default=0.0))
        self._epoch_end: EpochEnd | None = None
        self._horizon = Horizon()
        self.alerts: list[Alert] = []
        #: The latest value of each metric that is followed.
        self.last = {n: s.last for n, s in summary.metrics.items() if matches(n, self._patterns)}
        self.curves: dict[str, Curve] = {}
        for name in self.names()[:_MOST_CURVES]:
            steps, times = columns.array(name, "steps"), columns.array(name, "times")
            self._updated = max(self._updated, float(times[-1]))
            self.curves[name] = Curve((steps, times, columns.array(name, "values")))
        for _, event in columns.events(("alert", "horizon")):
            self._apply(event)
        for kind in ("epoch_end", "pass_end"):
            if latest := next(columns.events((kind,), backwards=True), None):
                self._apply(latest[1])

    @property
    def status(self) -> Status:
        return self.metadata.status(self._alive)

    @property
    def goal(self) -> Target:
        return goal_of(self.metadata.goal, self.last)

    @property
    def damage(self) -> list[str]:
        return self._history.damage.messages

    def names(self) -> list[str]:
        """Returns the followed metrics: the first one logged, then the goal, then the rest."""
        names = list(self.last)
        front = [*names[:1], *([self.goal.name] if self.goal.name in self.last else [])]
        return list(dict.fromkeys(front + names))

    def poll(self) -> None:
        history = self._history
        if not self._refresher.refresh(warn):
            return  # an old heartbeat says nothing about the run while the store is out of reach
        self._alive = is_open(history.dir)
        if not history.attempts[history.end.attempt].path.exists():
            raise LogError(f"the log of {history.dir} has gone; was the run moved or deleted?")
        history.refresh()
        if history.rules() != self._rules or history.end < self._position:
            self._load()  # a resume took points back
        for position, events in history.batches(self._position):
            self._position = position
            for event in events:
                self.metadata.apply(event, self._position)
                self._apply(event)

    def _apply(self, event: Event) -> None:
        if not isinstance(event, SystemSample):
            self._updated = max(self._updated, event.time)
        if isinstance(event, Metrics) and abs(event.step) <= UNLIMITED:
            self._step = max(self._step, event.step)
            for name, value in event.values.items():
                if name not in self.last:
                    if not matches(name, self._patterns):
                        continue
                    self.last[name] = value
                    if len(self.curves) < _MOST_CURVES or name == self.goal.name:
                        self.curves[name] = Curve()
                self.last[name] = value
                if curve := self.curves.get(name):
                    curve.add(event.step, event.time, value)
        elif isinstance(event, EpochEnd | PassEnd):
            self._step, self._epoch = max(self._step, event.step), max(self._epoch, event.epoch)
            if isinstance(event, EpochEnd):
                self._epoch_end = event
        elif isinstance(event, Alert):
            self.alerts.append(event)
        elif isinstance(event, Horizon):
            self._horizon = event

    def progress(self, last_step: int | None = None) -> Progress:
        """``last_step`` gives the step at which the run will end, if its log does not."""
        status = self.status
        last_step = last_step or _count(self._horizon.last_step)
        epochs = _count(self._horizon.epochs)
        done, pace, eta = self._epoch_end, self._pace(), None
        epoch = self._epoch
        if status == "running":
            if last_step and pace is not None:
                eta = max(0, last_step - self._step) * pace
            elif epochs and done and done.epoch > 0:
                under_way = min(done.seconds, self._updated - done.time)
                eta = max(0.0, (epochs - done.epoch) * done.seconds - under_way)
            if epochs and self._step > (done.step if done else 0):
                epoch = min(epochs, max(epoch, done.epoch + 1 if done else 1))
        silent = max(0.0, time.time() - self._updated)
        return Progress(status, self._step, last_step, epoch, epochs, pace, eta, silent)

    def _pace(self) -> float | None:
        """Returns this attempt's seconds per step, from the curve that spans the most steps."""
        begun = self.metadata.start.time if self.metadata.start else 0.0
        spans = []
        for curve in self.curves.values():
            steps, times, _ = curve.arrays()
            own = np.flatnonzero(times >= begun)
            if len(own) > 1:
                earlier = own[times[own] < times[-1] - _PACE_SECONDS]
                first = earlier[-1] if len(earlier) else own[0]
                spans.append((int(steps[-1]) - int(steps[first]), float(times[-1] - times[first])))
        count, seconds = max(spans, default=(0, 0.0))
        return seconds / count if count > 0 and 0 <= seconds < np.inf else None


def _count(value: int | None) -> int | None:
    return value if value and 0 < value <= UNLIMITED else None
