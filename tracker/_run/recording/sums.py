"""Weighted sums by name, cheap enough for every step and the same to the bit after a resume."""

from collections.abc import Iterable, Mapping
from operator import itemgetter, mul
from typing import TypedDict

_MOST_WAITING = 1500


class SavedSums(TypedDict):
    totals: dict[str, tuple[float, float]]
    rows: list[Mapping[str, float]]
    weights: list[float]


class Sums:
    """Owns a pass's totals. Calls are collected as rows, and many are summed by column at once.

    Where a batch of rows ends affects the rounding, so ``saved`` keeps the waiting rows as they are.
    """

    def __init__(self, state: SavedSums | None = None) -> None:
        self._totals: dict[str, tuple[float, float]] = dict(state["totals"]) if state else {}
        self._rows: list[Mapping[str, float]] = list(state["rows"]) if state else []
        self._weights: list[float] = list(state["weights"]) if state else []
        self._waiting = sum(map(len, self._rows))

    @classmethod
    def merged(cls, states: Iterable[SavedSums | None]) -> "Sums":
        result = cls()
        for state in states:
            result._add_totals((name, *pair) for name, pair in cls(state).totals().items())
        return result

    def add(self, values: Mapping[str, float], n: float) -> None:
        if n:  # a padded batch may well be NaN, and NaN times 0 is not 0
            self._rows.append(values)
            self._weights.append(n)
            self._waiting += len(values)
            if self._waiting >= _MOST_WAITING:
                self._sum_rows()

    def totals(self) -> Mapping[str, tuple[float, float]]:
        """Returns, for each name, the sum of value times n and the sum of n."""
        self._sum_rows()
        return self._totals

    def saved(self) -> SavedSums:
        return {"totals": dict(self._totals), "rows": self._rows[:], "weights": self._weights[:]}

    def _sum_rows(self) -> None:
        rows, weights, waiting = self._rows, self._weights, self._waiting
        self._rows, self._weights, self._waiting = [], [], 0
        self._add_totals(_by_column(rows, weights, waiting) or _one_by_one(rows, weights))

    def _add_totals(self, parts: "_Parts") -> None:
        for name, total, count in parts:
            before = self._totals.get(name, (0.0, 0.0))
            self._totals[name] = (before[0] + total, before[1] + count)


_Parts = Iterable[tuple[str, float, float]]


def _by_column(rows: list[Mapping[str, float]], weights: list[float], size: int) -> _Parts | None:
    """Returns None unless all the calls have the same names."""
    if not rows or len(rows) * len(rows[0]) != size:
        return None
    columns = {name: map(itemgetter(name), rows) for name in rows[0]}
    first, count = weights[0], sum(weights)
    try:
        if weights.count(first) == len(weights):
            return [(name, sum(column) * first, count) for name, column in columns.items()]
        return [(name, sum(map(mul, column, weights)), count) for name, column in columns.items()]
    except KeyError:
        return None


def _one_by_one(rows: list[Mapping[str, float]], weights: list[float]) -> _Parts:
    for row, n in zip(rows, weights, strict=True):
        for name, value in row.items():
            yield name, value * n, n
