"""Draws a run's curves as HTML with no script, which every notebook viewer shows."""

from collections.abc import Mapping
from html import escape
from typing import Any

import numpy as np

MOST_CHARTS = 12
_WIDTH, _HEIGHT = 260, 110


def as_html(title: str, curves: Mapping[str, tuple[Any, Any]], hidden: int) -> str:
    """``curves`` has each metric's steps and values, and ``hidden`` counts those that are left out."""
    charts = "".join(_chart(name, *arrays) for name, arrays in curves.items())
    more = f"<div>and {hidden:,} more metrics</div>" if hidden else ""
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><b>{escape(title)}</b>'
        f'<div style="display:flex;flex-wrap:wrap;gap:12px">{charts}</div>{more}</div>'
    )


def _chart(name: str, steps: Any, values: Any) -> str:
    finite = np.isfinite(values)
    notes = [f"steps {steps.min():,} to {steps.max():,}"]
    points = ""
    if finite.any():
        notes.append(f"range {values[finite].min():.4g} to {values[finite].max():.4g}")
        x = np.rint(_shares(steps[finite].astype(float)) * _WIDTH).astype(int)
        y = (1 - _shares(values[finite])) * _HEIGHT
        # Each column of pixels spans its lowest and highest value, so that no spike is lost.
        low, high = np.full(_WIDTH + 1, np.inf), np.full(_WIDTH + 1, -np.inf)
        np.minimum.at(low, x, y)
        np.maximum.at(high, x, y)
        points = " ".join(f"{at},{low[at]:.1f} {at},{high[at]:.1f}" for at in np.unique(x))
    if not finite.all():
        notes.append(f"{(~finite).sum():,} not finite")
    return (
        f'<div style="width:{_WIDTH}px;overflow-wrap:anywhere">{escape(name)}: {values[-1]:.5g}<br>'
        f'<svg width="{_WIDTH}" height="{_HEIGHT}" viewBox="-3 -3 {_WIDTH + 6} {_HEIGHT + 6}" '
        f'style="border:1px solid #8884"><polyline points="{points}" fill="none" stroke="#2a7de1" '
        f'stroke-width="{1.5 if len(values) > 1 else 6}" stroke-linecap="round"/></svg>'
        f"<br><small>{', '.join(notes)}</small></div>"
    )


def _shares(values: Any) -> Any:
    """Maps values to the range 0 to 1. Halving them first avoids an overflow."""
    halves = values / 2
    span = np.ptp(halves)
    return (halves - halves.min()) / span if span else np.full(len(values), 0.5)
