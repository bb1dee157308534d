"""Metric points as arrays, grouped by name."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tracker._log.history import Rule
from tracker.events import Metrics

Integers = NDArray[np.integer[Any]]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Table:
    """Holds the points of some lines. Those of ``names[i]`` are at ``bounds[i]:bounds[i + 1]``."""

    names: list[str]
    bounds: Integers
    #: These have an item for each point: the index of its line, and its value.
    lines: Integers
    values: Floats
    #: These have an item for each line. Offsets count from the start of the table's block.
    offsets: Integers
    steps: Integers
    times: Floats

    @classmethod
    def grouped(
        cls,
        names: list[str],
        name_ids: Integers,
        lines: Integers,
        values: Floats,
        per_line: tuple[Integers, Integers, Floats],
    ) -> Self:
        """Builds a table from points in log order, each with its index into ``names``."""
        if len(names) > 1:
            # NumPy sorts narrow integers by radix, in linear time.
            order = name_ids.astype(np.min_scalar_type(len(names))).argsort(kind="stable")
            lines, values = lines[order], values[order]
        bounds = np.zeros(len(names) + 1, np.int64)
        np.bincount(name_ids, minlength=len(names)).cumsum(out=bounds[1:])
        narrow = np.uint16 if len(per_line[0]) <= 2**16 else np.uint32
        return cls(names, bounds, lines.astype(narrow, copy=False), values, *per_line)

    @classmethod
    def of_events(cls, events: Iterable[tuple[int, Metrics]]) -> Self:
        """Builds a table from events and their offsets."""
        names: list[str] = []
        values: list[float] = []
        counts, offsets, steps, times = [], [], [], []
        for offset, event in events:
            names += event.values
            values += event.values.values()
            counts.append(len(event.values))
            offsets.append(offset)
            steps.append(event.step)
            times.append(event.time)
        ids = {name: index for index, name in enumerate(dict.fromkeys(names))}
        return cls.grouped(
            list(ids),
            np.fromiter(map(ids.__getitem__, names), np.intp, len(names)),
            np.arange(len(counts)).repeat(counts),
            np.array(values, np.float64),
            (np.array(offsets, np.uint32), np.array(steps, np.int64), np.array(times, np.float64)),
        )

    @classmethod
    def joined(cls, tables: Sequence[Self]) -> Self:
        """Builds one table with the lines of all these tables, one after another."""
        ids: dict[str, int] = {}
        name_ids, lines, first_line = [], [], 0
        for table in tables:
            own_ids = np.array([ids.setdefault(name, len(ids)) for name in table.names], np.uint32)
            name_ids.append(own_ids.repeat(np.diff(table.bounds)))
            lines.append(table.lines.astype(np.uint32) + first_line)
            first_line += len(table.steps)
        columns = zip(*((t.values, t.offsets, t.steps, t.times) for t in tables), strict=True)
        values, offsets, steps, times = map(np.concatenate, columns)
        per_line = offsets, steps, times
        return cls.grouped(
            list(ids), np.concatenate(name_ids), np.concatenate(lines), values, per_line
        )

    def name_ids(self) -> Integers:
        """Returns each point's index into ``names``."""
        return np.arange(len(self.names)).repeat(np.diff(self.bounds))

    def in_log_order(self) -> tuple[Integers, Integers, Floats]:
        """Returns each point's name index, line and value, sorted by line."""
        order = self.lines.argsort(kind="stable")
        return self.name_ids()[order], self.lines[order], self.values[order]

    def by_offset(self) -> Self:
        """Sorts the lines by offset, after tables from the same block have been joined."""
        order = self.offsets.argsort(kind="stable")  # quick on a few sorted runs
        lines = order.argsort(kind="stable").astype(np.uint32).take(self.lines)
        per_line = self.offsets[order], self.steps[order], self.times[order]
        return self.grouped(self.names, *replace(self, lines=lines).in_log_order(), per_line)

    def is_in_order(self) -> bool:
        """Tells whether each name's points are on strictly increasing lines."""
        later = self.lines[1:] > self.lines[:-1]
        later[self.bounds[1:-1] - 1] = True
        return bool(later.all())

    def surviving(self, rule: Rule, start: int) -> Self:
        """Returns the points that the rule keeps, for a table that begins at offset ``start``."""
        limits = rule.step_limits("metrics", self.names)
        if not limits or rule.keeps(start + int(self.offsets[-1]), self.steps.max(), min(limits)):
            return self
        offsets = self.offsets.astype(np.int64)[self.lines] + start
        keep = rule.keeps(offsets, self.steps[self.lines], np.repeat(limits, np.diff(self.bounds)))
        ends = np.concatenate([[0], keep.cumsum()])[self.bounds]
        left = np.flatnonzero(np.diff(ends))
        return replace(
            self,
            names=[self.names[index] for index in left.tolist()],
            bounds=np.append(ends[left], ends[-1]),
            lines=self.lines[keep],
            values=self.values[keep],
        )

    def names_by_first_line(self) -> list[str]:
        order = self.lines[self.bounds[:-1]].argsort(kind="stable")
        return [self.names[index] for index in order.tolist()]
