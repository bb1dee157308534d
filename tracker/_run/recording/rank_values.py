"""A step's values over all ranks, for the names on which the ranks differ."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tracker._shared.direction import OVER_RANKS
from tracker.events import Extremes, Metrics


class Rows(NamedTuple):
    """One rank's calls that have the same names. Each is its step, its ``n`` and its values."""

    rank: int
    names: tuple[str, ...]
    numbers: bytes


def pack(rank: int, calls: Iterable[Metrics]) -> list[Rows]:
    packed: dict[tuple[str, ...], array[float]] = defaultdict(lambda: array("d"))
    for call in calls:
        if call.n:  # a padded batch has no weight, and may well be NaN
            packed[tuple(call.values)].extend((call.step, call.n, *call.values.values()))
    return [Rows(rank, names, numbers.tobytes()) for names, numbers in packed.items()]


def split(rows: Iterable[Rows], step: int) -> tuple[list[Rows], list[Rows]]:
    """Returns the calls before that step, and the rest."""
    early, late = [], []
    for each in rows:
        table = np.frombuffer(each.numbers).reshape(-1, 2 + len(each.names))
        is_early = table[:, 0] < step
        early += [each._replace(numbers=table[is_early].tobytes())] if is_early.any() else []
        late += [] if is_early.all() else [each._replace(numbers=table[~is_early].tobytes())]
    return early, late


def merge(rows: Iterable[Rows], differing: set[str]) -> Iterator[Extremes | Metrics]:
    """Yields each step's events. A name joins ``differing`` for good at the step where it first does.

    So the series do not depend on where the boundaries fell, and a resume leaves the same ones.
    """
    groups: dict[tuple[str, ...], list[Rows]] = defaultdict(list)
    for each in rows:
        groups[each.names].append(each)
    names = list(dict.fromkeys(name for group in groups for name in group))
    if not differing and all(each.rank == 0 for group in groups.values() for each in group):
        return
    steps, ranks, values, sums, weights = _by_step_rank_and_name(groups, names)
    present, is_nan = weights > 0, np.isnan(values)
    lows, highs = np.where(present, values, np.inf), np.where(present, values, -np.inf)
    low, high, total = lows.min(1), highs.max(1), weights.sum(1)
    with np.errstate(all="ignore"):
        mean = np.clip(sums.sum(1) / total, low, high)
    differs = (low != high) & (present & ~is_nan).any(1) | ~present[:, 0] & (total > 0)
    differs[:1] |= np.array([name in differing for name in names], bool)
    wanted = np.logical_or.accumulate(differs, 0) & (total > 0)
    differing.update(name for name, did in zip(names, differs.any(0), strict=True) if did)
    series = [[f"{OVER_RANKS}{name}/{kind}" for kind in ("mean", "min", "max")] for name in names]
    numbers = np.stack([mean, low, high], 2).tolist()
    lowest, highest = ranks[lows.argmin(1)].tolist(), ranks[highs.argmax(1)].tolist()
    for at, (step, flags) in enumerate(zip(steps.tolist(), wanted.tolist(), strict=True)):
        if chosen := [index for index, flag in enumerate(flags) if flag]:
            yield Extremes(
                step=step,
                lowest={names[index]: lowest[at][index] for index in chosen},
                highest={names[index]: highest[at][index] for index in chosen},
            )
            pairs = (zip(series[index], numbers[at][index], strict=True) for index in chosen)
            yield Metrics(step=step, values={k: v for pair in pairs for k, v in pair})


def _by_step_rank_and_name(
    groups: Mapping[tuple[str, ...], list[Rows]], names: list[str]
) -> tuple[np.ndarray, ...]:
    """Returns the steps, the ranks, and for each cell its value, its weighted sum and its weight."""
    tables, owners = [], []
    for group, rows in groups.items():
        width = 2 + len(group)
        tables.append(np.frombuffer(b"".join(each.numbers for each in rows)).reshape(-1, width))
        counts = [len(each.numbers) // (8 * width) for each in rows]
        owners.append(np.repeat([each.rank for each in rows], counts))
    steps = np.unique(np.concatenate([np.empty(0), *(table[:, 0] for table in tables)]))
    ranks = np.unique(np.concatenate([[0], *owners]))
    shape = len(steps), len(ranks), len(names)
    sums, weights, low, high = (np.full(np.prod(shape), v) for v in (0.0, 0.0, np.inf, -np.inf))
    columns = {name: index for index, name in enumerate(names)}
    with np.errstate(all="ignore"):
        for group, table, owner in zip(groups, tables, owners, strict=True):
            row = np.searchsorted(steps, table[:, 0]) * len(ranks) + np.searchsorted(ranks, owner)
            cells = (row[:, None] * len(names) + [columns[name] for name in group]).ravel()
            values, n = table[:, 2:].ravel(), table[:, 1].repeat(len(group))
            np.add.at(sums, cells, values * n)
            np.add.at(weights, cells, n)
            np.minimum.at(low, cells, values)
            np.maximum.at(high, cells, values)
        # A rank that logs a name several times in a step counts with its mean. Rounding in that
        # must not make equal values differ.
        values = np.where(low == high, low, sums / weights)
    return steps.astype(np.int64), ranks, *(each.reshape(shape) for each in (values, sums, weights))
