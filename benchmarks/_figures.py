"""What a benchmark reports, and how that is printed."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal, NamedTuple

_COMPARE = {"≤": operator.le, "<": operator.lt, "≥": operator.ge}


class Target(NamedTuple):
    relation: Literal["≤", "<", "≥"]
    limit: float


@dataclass(frozen=True)
class Figure:
    """One value from each round. The target is for the ratio if there is a baseline."""

    label: str
    values: Sequence[float]
    unit: str
    target: Target | None = None
    baseline: Sequence[float] = ()
    baseline_name: str = ""

    @property
    def ratios(self) -> list[float]:
        """Taken within a round, so that a machine whose speed drifts affects both sides."""
        return [value / base for value, base in zip(self.values, self.baseline, strict=False)]

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        relation, limit = self.target
        return bool(_COMPARE[relation](median(self.ratios or self.values), limit))

    def as_json(self) -> dict[str, Any]:
        return {
            "label": self.label,
            "unit": self.unit,
            "values": list(self.values),
            "ratio_to": self.baseline_name or None,
            "ratios": self.ratios,
            "target": self.target and self.target._asdict(),
            "met": self.met,
        }


def _number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    if value == int(value):
        return f"{value:,.0f}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def _spread(values: Sequence[float], unit: str) -> str:
    middle = _number(median(values)) + unit
    low, high = _number(min(values)), _number(max(values))
    return middle if low == high else f"{middle} ({low} to {high})"


def table(figures: Iterable[Figure]) -> str:
    """In Markdown, with the columns lined up for a terminal."""
    rows = [["Measurement", "Median (range)", "Ratio (range)", "To", "Target", "Result"]]
    for figure in figures:
        unit, target = f" {figure.unit}".rstrip(), ""
        if figure.target:
            relation, limit = figure.target
            target = f"{relation} {limit:,.4g}{'x' if figure.ratios else unit}"
        rows.append(
            [
                figure.label,
                _spread(figure.values, unit),
                _spread(figure.ratios, "x") if figure.ratios else "",
                figure.baseline_name,
                target,
                {True: "met", False: "**missed**", None: ""}[figure.met],
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
