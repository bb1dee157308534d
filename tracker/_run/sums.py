"""Weighted sums by name, cheap enough for every step and the same to the bit after a resume."""

from collections.abc import Mapping
from operator import itemgetter, mul
from typing import Any

_ROWS = 32


class Sums:
    """Calls with the same names are summed by column, ``_ROWS`` at a time.

    Where a batch of rows ends affects the rounding, so ``state`` keeps the waiting rows as they are.
    """

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        self._totals: dict[str, tuple[float, float]] = dict(state["totals"]) if state else {}
        self._rows: list[Mapping[str, float]] = list(state["rows"]) if state else []
        self._weights: list[float] = list(state["weights"]) if state else []

    def add(self, values: Mapping[str, float], n: float) -> None:
        if n:  # a padded batch may well be NaN, and NaN times 0 is not 0
            self._rows.append(values)
            self._weights.append(n)
            if len(self._rows) >= _ROWS:
                self._fold()

    def totals(self) -> Mapping[str, tuple[float, float]]:
        """By name: the sum of value times n, and the sum of n."""
        self._fold()
        return self._totals

    def state(self) -> dict[str, Any]:
        return {"totals": dict(self._totals), "rows": self._rows[:], "weights": self._weights[:]}

    def _fold(self) -> None:
        rows, weights, self._rows, self._weights = self._rows, self._weights, [], []
        try:
            if len(set(map(len, rows))) != 1:
                raise KeyError
            count = sum(weights)
            columns = {name: map(itemgetter(name), rows) for name in rows[0]}
            parts = [(name, sum(map(mul, col, weights)), count) for name, col in columns.items()]
        except KeyError:  # the calls differ in their names
            pairs = zip(rows, weights, strict=True)
            parts = [(name, value * n, n) for row, n in pairs for name, value in row.items()]
        for name, total, count in parts:
            before = self._totals.get(name, (0.0, 0.0))
            self._totals[name] = (before[0] + total, before[1] + count)
