"""Draws curves with characters."""

import numpy as np
from numpy.typing import NDArray

from tracker._view.terminal import has_unicode, number

_BRAILLE = 0x2800
#: The bit of each dot in a braille character, by row and column.
_DOTS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])
_LABEL = 11
_NOT_FINITE = "!"


def _scaled(values: NDArray[np.float64], low: float, high: float, places: int) -> NDArray[np.intp]:
    """Maps values to the range 0 to ``places - 1``. Halving them first avoids an overflow."""
    span = high / 2 - low / 2
    shares = (values / 2 - low / 2) / span if span else np.full(len(values), 0.5)
    return np.rint(shares * (places - 1)).astype(np.intp)


def sparkline(values: NDArray[np.float64], width: int) -> str:
    """Draws the means of equal parts of a series, and marks each part with a NaN or an infinity."""
    bars = "▁▂▃▄▅▆▇█" if has_unicode() else "_.-=*#"
    edges = np.linspace(0, len(values), min(width, len(values)) + 1).astype(np.intp)
    sizes = np.diff(edges)
    with np.errstate(all="ignore"):
        means = np.add.reduceat(values / sizes.max(), edges[:-1]) * (sizes.max() / sizes)
    finite = np.isfinite(means)
    drawn = np.full(len(means), _NOT_FINITE)
    if finite.any():
        low, high = means[finite].min(), means[finite].max()
        flat = high / 2 - low / 2 <= 1e-12 * abs(high)  # rounding in the means is no trend
        levels = _scaled(means[finite], low, low if flat else high, len(bars))
        drawn[finite] = np.array(list(bars))[levels]
    return "".join(drawn)


def plot(
    steps: NDArray[np.int64], values: NDArray[np.float64], width: int, height: int
) -> list[str]:
    """Draws ``height`` lines of ``width`` characters, with NaN and infinity marked on the axis."""
    across, down = max(4, width - _LABEL - 1), max(2, height - 2)
    first, last = int(steps.min()), int(steps.max())
    x = _scaled(steps.astype(np.float64), first, last, 2 * across)
    finite = np.isfinite(values)
    dots = np.zeros((4 * down, 2 * across), bool)
    labels = [""] * down
    if finite.any():
        low, high = float(values[finite].min()), float(values[finite].max())
        _draw(dots[::-1], x[finite], _scaled(values[finite], low, high, 4 * down))
        if low < high:
            labels[0], labels[-1] = number(high), number(low)
        else:
            labels[(down - 1) // 2] = number(low)
    codes = (dots.reshape(down, 4, across, 2) * _DOTS[:, None]).sum(axis=(1, 3))
    fancy = has_unicode()
    side, corner, rule = "│└─" if fancy else "|+-"
    lines = [
        f"{label:>{_LABEL}}{side}"
        + "".join((chr(_BRAILLE + code) if fancy else "*") if code else " " for code in row)
        for label, row in zip(labels, codes.tolist(), strict=True)
    ]
    axis = np.full(across, rule)
    axis[x[~finite] // 2] = _NOT_FINITE
    ends = f"{first:,}".ljust(across - len(f"{last:,}")) + (f"{last:,}" if first < last else "")
    lines += [" " * _LABEL + corner + "".join(axis), " " * (_LABEL + 1) + ends]
    return [line[:width].ljust(width) for line in lines]


def _draw(dots: NDArray[np.bool_], x: NDArray[np.intp], y: NDArray[np.intp]) -> None:
    """Joins the points, filling each column from the least to the greatest value in it."""
    height, width = dots.shape
    order = x.argsort(kind="stable")
    x, y = x[order], y[order]
    low, high = np.full(width, height), np.full(width, -1)
    np.minimum.at(low, x, y)
    np.maximum.at(high, x, y)
    columns = np.arange(x[0], x[-1] + 1)
    for side in (-0.5, 0.5):
        crossing = np.rint(np.interp(columns + side, x, y)).astype(np.intp)
        low[columns] = np.minimum(low[columns], crossing)
        high[columns] = np.maximum(high[columns], crossing)
    rows = np.arange(height)[:, None]
    dots |= (low <= rows) & (rows <= high)
