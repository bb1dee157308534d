"""``tracker.load``, which reads a run from its log."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracker._checkpoints.index import best_of, read_index
from tracker._log.history import History
from tracker._log.liveness import before_reading, is_open
from tracker._log.metadata import RunMetadata, has_cached_metadata, read_metadata
from tracker._record import artifacts
from tracker._record.finding import local_run
from tracker._record.output import with_last_output
from tracker._record.resumes import CheckedResume, resumes_of
from tracker._remote.fetching import with_file
from tracker._shared import inputs
from tracker._shared.files import inside
from tracker._shared.text import choices, encodable
from tracker._shared.urls import cache_folder, url_of
from tracker.errors import UnknownMetricError
from tracker.events import BestCheckpoint, Event, Input, Output, Parent, Status

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from tracker._log.columns import Column, Columns
    from tracker._record.goodput import Goodput

_LONG_LOG_BYTES = 2**23


class Series:
    """One metric's points, in the order they were logged. Each list is built on first use."""

    def __init__(self, name: str, columns: "Columns") -> None:
        self.name = name
        self._columns = columns

    def _list(self, column: "Column") -> list[Any]:
        items: list[Any] = self._columns.array(self.name, column).tolist()
        return items

    @cached_property
    def steps(self) -> list[int]:
        return self._list("steps")

    @cached_property
    def values(self) -> list[float]:
        return self._list("values")

    @cached_property
    def times(self) -> list[float]:
        """Seconds since the Unix epoch."""
        return self._list("times")

    def to_numpy(self) -> "tuple[NDArray[np.int64], NDArray[np.float64], NDArray[np.float64]]":
        """Returns steps, times and values as arrays, which take far less memory than lists.

        The steps and times are read-only: metrics that were logged together share them.
        """
        return *self._columns.axes(self.name), self._columns.array(self.name, "values")

    def __len__(self) -> int:
        return self._columns.count(self.name)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Series):
            return NotImplemented
        pairs = zip(self.to_numpy(), other.to_numpy(), strict=True)
        return self.name == other.name and all(a.tobytes() == b.tobytes() for a, b in pairs)

    def __repr__(self) -> str:
        return f"<Series {self.name!r}: {len(self):,} points>"


class SeriesCache:
    """Keeps the series that were asked for last, and so their lists, up to a number of points."""

    def __init__(self, most_points: int = 2_000_000) -> None:
        self._spare_points = most_points
        self._kept: dict[str, Series] = {}

    def get(self, name: str, columns: "Columns") -> Series:
        if (series := self._kept.pop(name, None)) is None:
            series = Series(name, columns)
            self._spare_points -= len(series)
        self._kept[name] = series
        while self._spare_points < 0 and len(self._kept) > 2:
            self._spare_points += len(self._kept.pop(next(iter(self._kept))))
        return series


@dataclass(frozen=True)
class Best:
    """The best checkpoint, and the value of the metric ``name`` that it was chosen for."""

    name: str
    step: int
    value: float
    path: Path


class Record:
    """A snapshot of a run at the moment it was loaded. Load a live run again to see more."""

    def __init__(self, dir: str | os.PathLike[str]) -> None:
        self.dir = local_run(dir)
        if write_held := before_reading.get(self.dir.resolve()):
            write_held()
        self._alive = is_open(self.dir)
        self._history = history = History(self.dir)
        self._series = SeriesCache()
        # Uncached metadata take a search of the whole log, so for a long one they wait until needed.
        if history.end.offset <= _LONG_LOG_BYTES or has_cached_metadata(history):
            self._metadata = read_metadata(history)

    @cached_property
    def _metadata(self) -> RunMetadata:
        metadata = read_metadata(self._history)
        if not self._alive:
            metadata.save(self.dir)
        return metadata

    @property
    def id(self) -> str:
        return self._metadata.start.run_id if self._metadata.start else ""

    @property
    def status(self) -> Status:
        return self._metadata.status(self._alive)

    @property
    def config(self) -> dict[str, Any]:
        return self._metadata.config

    @property
    def tags(self) -> dict[str, str]:
        return self._metadata.tags

    @property
    def notes(self) -> list[str]:
        return self._metadata.notes

    @property
    def parent(self) -> Parent | None:
        return self._metadata.parent

    def __repr__(self) -> str:
        return f"<Record {str(self.dir)!r}: {self.status}>"

    def _repr_html_(self) -> str:
        from tracker._record.notebook import MOST_CHARTS, as_html

        names = sorted(self.names, key=lambda name: ("loss" not in name, name))
        curves = {name: self.metric(name).to_numpy()[::2] for name in names[:MOST_CHARTS]}
        title = f"{self.dir.name}: {self.status} at step {self.step:,}"
        return as_html(title, curves, len(names) - len(curves))

    def events(self) -> Iterator[Event]:
        """Yields the events that no rewind has abandoned, oldest first."""
        if url_of(self.dir):
            return (with_file(self.dir, event) for event in self._history.events())
        return self._history.events()

    @property
    def output(self) -> str:
        """What the script printed in all its attempts, if the ``output`` plugin was on.

        Lines from another rank than 0 begin with its number, as in ``[rank 1]``.
        """
        events = with_last_output(self._history, self._history.events(metrics=False))
        return "".join(_marked(event) for event in events if isinstance(event, Output))

    @property
    def damage(self) -> list[str]:
        """The unreadable lines found so far, each named by file and line."""
        self._history.rules()  # which notices a file that has lost its end
        return self._history.damage.messages

    @cached_property
    def _columns(self) -> "Columns":
        from tracker._log.columns import Columns  # not above: a run's status needs no NumPy

        return Columns(self._history)

    @property
    def names(self) -> list[str]:
        """The metrics' names."""
        return self._columns.names

    @cached_property
    def step(self) -> int:
        """The last step of the surviving history: of its metrics, passes and epochs."""
        return self._columns.digest().step

    def metric(self, name: str) -> Series:
        if name not in self._columns:
            raise UnknownMetricError(
                f"{self.dir} has no metric {name!r}; {choices(name, self.names)}"
            )
        return self._series.get(name, self._columns)

    def artifact(self, name: str, step: int | None = None) -> Path:
        """Returns a copy of a logged file or folder, as it was at ``step`` or else at its last.

        The copy is in the cache, and matches its checksum. An open run records it as an input.
        """
        files = artifacts.find(self._history, name, step)
        folder = cache_folder() / "artifacts" / artifacts.checksum(files)
        return self._take(name, files, folder / artifacts.file_name(name))

    def _take(self, name: str, files: artifacts.Files, target: Path) -> Path:
        artifacts.copy_out(self.dir, files, target, replace=True)
        used = Input(
            kind="artifact",
            name=name,
            run_id=self.id,
            run_name=encodable(self.dir.name),
            source_step=next(iter(files.values())).step,
            sha256=artifacts.checksum(files),
        )
        inputs.announce(self.dir, used)
        return target

    @cached_property
    def goodput(self) -> "Goodput":
        """The seconds that were ``kept``, ``redone``, ``saving``, ``starting`` and ``down``."""
        from tracker._record.goodput import measure

        return measure(self._history)[0]

    @cached_property
    def resumes(self) -> list[CheckedResume]:
        """Each resume's ``step``, and its ``verdict`` on the steps that it trained again."""
        return resumes_of(self._history)

    @cached_property
    def best(self) -> Best | None:
        """The best checkpoint. It is None until one has been saved after an evaluation."""
        best = best_of(self._history.surviving(read_index(self._history)))
        if best is None or best.score is None:
            return self._trainers_best()
        return Best(
            best.score.name, best.scored_step, best.score.value, inside(self.dir, best.path)
        )

    def _trainers_best(self) -> Best | None:
        named = [e for e in self._history.events(metrics=False) if isinstance(e, BestCheckpoint)]
        if not named:
            return None
        best = named[-1]
        path = Path(best.location) if "://" in best.location else self.dir / best.location
        return Best(best.score.name, best.step, best.score.value, path)


def _marked(output: Output) -> str:
    mark = f"[rank {output.rank}] " if output.rank else ""
    return "".join(mark + line for line in output.text.splitlines(keepends=True))


def load(dir: str | os.PathLike[str]) -> Record:
    """Reads a run, finished or live. It unpickles nothing and needs no write access."""
    return Record(dir)
