"""Reads a run's surviving metrics as arrays, which is far quicker than one event at a time."""

from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from tracker._log.columns.block import Block, Outline, Thresholds, parse_blocks
from tracker._log.columns.cache import BlockCache
from tracker._log.columns.table import Table
from tracker._log.digest import METADATA_TYPES, Digest, Stat, is_test, later_end
from tracker._log.history import BEGINNING, Attempt, History
from tracker._log.metadata import RunMetadata
from tracker._log.reader import read_chunks, read_events, unreadable
from tracker.events import EpochEnd, Event, PassEnd, Position

Column = Literal["steps", "times", "values"]
_Event = TypeVar("_Event", bound=Event)
_DEFAULTS = Thresholds()


def read_blocks(
    history: History, thresholds: Thresholds = _DEFAULTS
) -> Iterator[tuple[Attempt, Block]]:
    """Yields the log's blocks with only their surviving points, and reports any damage."""
    rules, cached = history.rules(), history.size >= thresholds.cache_bytes
    for attempt in list(history.attempts.values()):
        try:
            for block in _blocks(history, attempt, thresholds, cached):
                for offset, problem in block.outline.damage:
                    history.damage.report(attempt.path, offset, problem)
                table = block.table.surviving(rules[attempt.number], block.outline.start)
                yield attempt, replace(block, table=table)
        except OSError as error:
            raise unreadable(attempt.path, error) from None


def _blocks(
    history: History, attempt: Attempt, thresholds: Thresholds, cached: bool
) -> Iterator[Block]:
    cache, done = None, 0
    if cached:
        cache = BlockCache(history.dir, attempt, thresholds.settle_seconds)
        for block in cache.blocks():
            done = block.outline.end
            yield block
    may_grow = attempt.number == history.end.attempt
    chunks = read_chunks(attempt.path, done, attempt.size, history.damage, thresholds.block_bytes)
    for block in parse_blocks(attempt.path, chunks, attempt.size - done, thresholds):
        if cache and not (may_grow and attempt.size - block.outline.start < thresholds.cache_bytes):
            cache.add(block)
        yield block
    if cache:
        cache.save()


def stat_of(steps: NDArray[np.int64], values: NDArray[np.float64]) -> Stat:
    low, high = ((values == pick.reduce(values)).argmax() for pick in (np.fmin, np.fmax))
    return Stat.of(len(values), *((float(values[at]), int(steps[at])) for at in (-1, low, high)))


class Columns:
    """Holds every surviving metric point in arrays, and an index of the other events' lines."""

    def __init__(self, history: History, thresholds: Thresholds = _DEFAULTS) -> None:
        self._history = history
        self._rules = history.rules()
        #: The position after the last complete line.
        self.end = BEGINNING
        #: The time of each attempt's latest event.
        self.latest: dict[int, float] = {}
        self._outlines: list[tuple[Attempt, Outline]] = []
        tables = []
        #: How much of the log had to be parsed because the cache did not have it.
        self.parsed_bytes = 0
        for attempt, block in read_blocks(history, thresholds):
            outline, table = block.outline, block.table
            self.parsed_bytes += 0 if block.from_cache else outline.end - outline.start
            self.end = Position(attempt.number, outline.end)
            self.latest[attempt.number] = max(self.latest.get(attempt.number, 0.0), outline.latest)
            self._outlines.append((attempt, outline))
            if table.names:
                tables.append(table)
        few = thresholds.join_below_points * sum(len(table.names) for table in tables)
        if len(tables) > 1 and sum(len(table.values) for table in tables) < few:
            tables = [Table.joined(tables)]
        self._axes: tuple[str, NDArray[np.int64], NDArray[np.float64]] | None = None
        self._parts: dict[str, list[tuple[Table, slice]]] = {}
        for table in tables:
            bounds = table.bounds.tolist()
            own = dict(zip(table.names, map(slice, bounds, bounds[1:]), strict=True))
            for name in table.names_by_first_line():
                self._parts.setdefault(name, []).append((table, own[name]))

    @property
    def names(self) -> list[str]:
        """The metrics' names, in order of first appearance."""
        return list(self._parts)

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def count(self, name: str) -> int:
        return sum(part.stop - part.start for _, part in self._parts[name])

    def array(self, name: str, column: Column) -> NDArray[Any]:
        """Returns one of a metric's columns as a new array."""
        result = np.empty(self.count(name), np.int64 if column == "steps" else np.float64)
        done = 0
        for table, part in self._parts[name]:
            array, size = getattr(table, column), part.stop - part.start
            into = result[done : done + size]
            if column == "values":
                into[:] = array[part]
            else:
                array.take(table.lines[part], out=into, mode="clip")  # "raise" would make a copy
            done += size
        return result

    def digest(self) -> Digest:
        metadata = RunMetadata()
        for after, event in self.events(METADATA_TYPES):
            metadata.apply(event, after)
        metrics = {n: stat_of(self.array(n, "steps"), self.array(n, "values")) for n in self.names}
        ends = (event for _, event in self.events(("epoch_end", "pass_end"), backwards=True))
        recent: list[EpochEnd | PassEnd] = []
        for event in ends:
            if isinstance(event, EpochEnd | PassEnd):
                recent.insert(0, event)
                if not is_test(event):
                    break
        last_end: EpochEnd | PassEnd | None = None
        for each in recent:
            last_end = later_end(last_end, each)
        return Digest(metadata, metrics, last_end, self.latest)

    def axes(self, name: str) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Returns a metric's steps and times, read-only because metrics logged together share them."""
        axes = self._axes
        if axes is None or not self._on_same_lines(name, axes[0]):
            axes = self._axes = name, self.array(name, "steps"), self.array(name, "times")
            axes[1].flags.writeable = axes[2].flags.writeable = False
        return axes[1:]

    def _on_same_lines(self, name: str, other: str) -> bool:
        ours, theirs = self._parts[name], self._parts[other]
        return len(ours) == len(theirs) and all(
            table is same and np.array_equal(table.lines[part], table.lines[other_part])
            for (table, part), (same, other_part) in zip(ours, theirs, strict=True)
        )

    def of_class(self, kind: type[_Event]) -> list[_Event]:
        """Returns the surviving events of a class that is not frequent."""
        found = self.events([kind.model_fields["type"].default])
        return [event for _, event in found if isinstance(event, kind)]

    def events(
        self, types: Container[str], *, backwards: bool = False
    ) -> Iterator[tuple[Position, Event]]:
        """Yields the surviving events of those types, each with the position after it.

        Only their own lines are read. Frequent events are not indexed, so they never appear.
        """
        direction = -1 if backwards else 1
        for attempt, outline in self._outlines[::direction]:
            rule = self._rules[attempt.number]
            for start, end, kind in outline.others[::direction]:
                if kind in types:
                    for _, _, event in read_events(attempt.path, start, end, self._history.damage):
                        if kept := rule.apply(event, start):
                            yield Position(attempt.number, end), kept
