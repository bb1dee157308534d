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
    """The points of some lines. Those of ``names[i]`` are ``bounds[i]:bounds[i + 1]``, in order."""

    names: list[str]
    bounds: Integers
    #: For each point: the index of its line, and its value.
    lines: Integers
    values: Floats
    #: For each line. An offset counts from the start of the stretch of log that the table covers.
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
        """From points in the order of the log, each with its index into ``names``."""
        if len(names) > 1:
            # NumPy sorts narrow integers by radix, in linear time.
            order = name_ids.astype(np.min_scalar_type(len(names))).argsort(kind="stable")
            lines, values = lines[order], values[order]
        bounds = np.zeros(len(names) + 1, np.int64)
        np.bincount(name_ids, minlength=len(names)).cumsum(out=bounds[1:])
        return cls(names, bounds, lines.astype(np.uint32, copy=False), values, *per_line)

    @classmethod
    def of_events(cls, events: Iterable[tuple[int, Metrics]]) -> Self:
        """From events with their offsets."""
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
        """One table with the lines of all of these, one after another."""
        ids: dict[str, int] = {}
        own_ids = [[ids.setdefault(name, len(ids)) for name in table.names] for table in tables]
        counts = np.zeros(len(ids), np.int64)
        for table, own in zip(tables, own_ids, strict=True):
            counts[own] += np.diff(table.bounds)
        bounds = np.concatenate([[0], counts.cumsum()])
        lines, values = np.empty(bounds[-1], np.uint32), np.empty(bounds[-1], np.float64)
        filled, first_line = bounds[:-1].copy(), 0
        for table, own in zip(tables, own_ids, strict=True):
            sizes = np.diff(table.bounds)
            places = (filled[own] - table.bounds[:-1]).repeat(sizes) + np.arange(len(table.values))
            lines[places], values[places] = table.lines + first_line, table.values
            filled[own] += sizes
            first_line += len(table.steps)
        offsets = np.concatenate([table.offsets for table in tables])
        steps = np.concatenate([table.steps for table in tables])
        times = np.concatenate([table.times for table in tables])
        return cls(list(ids), bounds, lines, values, offsets, steps, times)

    def name_ids(self) -> Integers:
        """For each point, its index into ``names``."""
        return np.arange(len(self.names)).repeat(np.diff(self.bounds))

    def in_log_order(self) -> tuple[Integers, Integers, Floats]:
        """Each point's index into ``names``, line and value, line by line."""
        order = self.lines.argsort(kind="stable")
        return self.name_ids()[order], self.lines[order], self.values[order]

    def by_offset(self) -> Self:
        """With its lines in the order of their offsets, for tables joined from one stretch."""
        order = self.offsets.argsort(kind="stable")  # quick on a few sorted runs
        lines = order.argsort(kind="stable").astype(np.uint32).take(self.lines)
        per_line = self.offsets[order], self.steps[order], self.times[order]
        table = type(self)(self.names, self.bounds, lines, self.values, *per_line)
        if table.is_in_order():  # unless a name was in two of the tables
            return table
        return self.grouped(self.names, *table.in_log_order(), per_line)

    def is_in_order(self) -> bool:
        """Whether each name's points are on one later line after another."""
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
