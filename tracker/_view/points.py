"""Reads a run's points as rows of name, step, time and value, one block of the log at a time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracker._log.columns import read_blocks
from tracker._log.columns.table import Floats, Integers, Table
from tracker._log.history import UNLIMITED, History
from tracker._log.readable import readable_history
from tracker._record.summary import summarise
from tracker._view.fields import SYSTEM, chosen_metrics, for_samples, matches
from tracker.errors import LogError
from tracker.events import Metrics, SystemSample

COLUMNS = ("run", "name", "step", "time", "value")


class Points(NamedTuple):
    """Holds points in the order of the log. ``name_ids`` are indices into ``names``."""

    names: list[str]
    name_ids: Integers
    steps: Integers
    times: Floats
    values: Floats


class Line(NamedTuple):
    """Holds the points of one name."""

    steps: NDArray[np.int64]
    values: Floats


def read_samples(history: History, patterns: Sequence[str]) -> dict[str, Line]:
    """Returns all the system samples by name, if a pattern asks for any of them."""
    tables = list(_samples(history)) if for_samples(patterns) else []
    if not tables:
        return {}
    table = Table.joined(tables)
    parts = map(slice, table.bounds, table.bounds[1:])
    return {
        name: Line(table.steps[table.lines[part]].astype(np.int64), table.values[part])
        for name, part in zip(table.names, parts, strict=True)
    }


def read_points(run_dir: Path, patterns: Sequence[str] = ()) -> Iterator[Points]:
    """Yields the matching metrics, and then any system samples that the patterns ask for."""
    readable_history(run_dir)
    history = History(run_dir)  # this one names damaged lines
    yield from _matching((block.table for _, block in read_blocks(history)), patterns)
    if of_samples := for_samples(patterns):
        yield from _matching(_samples(history), of_samples)


def check_patterns(runs: Iterable[Path], patterns: Sequence[str]) -> None:
    """Raises ``UsageError`` for a pattern that matches nothing in any of the runs."""
    names: list[str] = []
    for run in runs if patterns else ():
        names += summarise(run).metrics
        if for_samples(patterns):
            with suppress(LogError):  # named when its points are read
                tables = _samples(readable_history(run))
                names += {name for table in tables for name in table.names}
    chosen_metrics(names, patterns)


def _samples(history: History) -> Iterator[Table]:
    for _, events in history.batches(metrics=False):
        samples = [e for e in events if isinstance(e, SystemSample) and abs(e.step) <= UNLIMITED]
        if samples:
            yield Table.of_events(enumerate(map(_as_metrics, samples)))


def _as_metrics(sample: SystemSample) -> Metrics:
    values = {SYSTEM + name: value for name, value in sample.values.items()}
    return Metrics(step=sample.step, time=sample.time, values=values)


def _matching(tables: Iterable[Table], patterns: Sequence[str]) -> Iterator[Points]:
    for table in tables:
        name_ids, lines, values = table.in_log_order()
        names = table.names
        if patterns:
            wanted = np.array([matches(name, patterns) for name in names], bool)
            names = [name for name, kept in zip(names, wanted, strict=True) if kept]
            keep = wanted[name_ids]
            name_ids = (wanted.cumsum() - 1)[name_ids[keep]]
            lines, values = lines[keep], values[keep]
        if len(values):
            yield Points(names, name_ids, table.steps[lines], table.times[lines], values)
