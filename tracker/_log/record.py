"""``tracker.load``: a run as its log tells it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tracker._checkpoints.index import best_of, read_index
from tracker._core.files import inside
from tracker._core.text import choices
from tracker._log.facts import read_facts
from tracker._log.history import History
from tracker._log.liveness import is_open
from tracker.errors import UnknownMetricError
from tracker.events import Event, Metrics, Parent, Status


@dataclass(frozen=True)
class Series:
    """One metric's points, in the order they were logged."""

    name: str
    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    def to_numpy(self) -> tuple[Any, Any, Any]:
        """Steps (int64), times and values (float64)."""
        import numpy as np

        return np.array(self.steps, np.int64), np.array(self.times), np.array(self.values)


@dataclass(frozen=True)
class Best:
    """The best checkpoint, and the value of the metric ``name`` that made it so."""

    name: str
    step: int
    value: float
    path: Path


class Record:
    """A run as it stood when it was loaded. Load a live run again to see more."""

    def __init__(self, dir: str | os.PathLike[str]) -> None:
        self.dir = Path(dir).expanduser().absolute()
        alive = is_open(self.dir)
        self._history = History(self.dir)
        self._facts = facts = read_facts(self._history)
        self.id: str = facts.start.run_id if facts.start else ""
        self.status: Status = facts.status(alive)
        self.config: dict[str, Any] = facts.config
        self.tags: dict[str, str] = facts.tags
        self.notes: list[str] = facts.notes
        self.parent: Parent | None = facts.parent

    def __repr__(self) -> str:
        return f"<Record {str(self.dir)!r}: {self.status}>"

    def events(self) -> Iterator[Event]:
        """The surviving history, oldest first."""
        return self._history.events()

    @property
    def damage(self) -> list[str]:
        """The unreadable lines met so far, by file and line."""
        return self._history.damage.messages

    @cached_property
    def _series(self) -> dict[str, Series]:
        found: dict[str, Series] = {}
        for event in self.events():
            if isinstance(event, Metrics):
                for name, value in event.values.items():
                    series = found.get(name) or found.setdefault(name, Series(name))
                    series.steps.append(event.step)
                    series.values.append(value)
                    series.times.append(event.time)
        return found

    @property
    def names(self) -> list[str]:
        """The metrics' names."""
        return list(self._series)

    def metric(self, name: str) -> Series:
        if name not in self._series:
            raise UnknownMetricError(
                f"{self.dir} has no metric {name!r}; {choices(name, self.names)}"
            )
        return self._series[name]

    @cached_property
    def best(self) -> Best | None:
        """None until a checkpoint has been saved after an evaluation."""
        best = best_of(self._history.surviving(read_index(self._history)))
        if best is None or best.score is None:
            return None
        return Best(best.score.name, best.step, best.score.value, inside(self.dir, best.path))


def load(dir: str | os.PathLike[str]) -> Record:
    """Reads a run, finished or live. It unpickles nothing and needs no write access."""
    return Record(dir)
