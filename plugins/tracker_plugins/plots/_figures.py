"""Draws the pictures. It avoids pyplot, so that a notebook's own figures are left alone."""

import io
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tracker.events import Checkpoint
from tracker.plugin import printable
from tracker_plugins.plots._curves import Client, Panel, Point, Series

_TRAIN, _VALID = "#0072B2", "#D55E00"
_MARKS = {"best": ("*", 15), "final": ("s", 8), "last": ("D", 7), "periodic": ("o", 8)}
_COSTS = {
    "compute_seconds": ("compute", "#0072B2"),
    "copy_seconds": ("data copy", "#E69F00"),
    "communication_seconds": ("communication", "#009E73"),
}
_MAX_NAMED_LINES = 10
_MAX_NAMED_BARS = 30
_LONGEST_LABEL = 40
_LARGEST = 1e100  # beyond this, matplotlib's own arithmetic on axis limits overflows


def png(figure: Figure) -> bytes:
    with warnings.catch_warnings(action="ignore"):  # a missing glyph is drawn as a box
        figure.savefig(picture := io.BytesIO(), format="png", dpi=110)
    return picture.getvalue()


def loss_range(losses: Sequence[float], classes: int | None) -> tuple[float, float] | None:
    """Chooses axis limits under which one early spike does not flatten the rest of the curve."""
    finite = [loss for loss in losses if abs(loss) < _LARGEST]
    if not finite:
        return None
    least = min(finite)
    if classes and least >= 0:
        return 0.0, max(2 * math.log(classes), 2 * least)
    lower, upper = np.percentile(finite, [25, 75], method="nearest").tolist()
    top = min(max(finite), upper + 10 * ((upper - lower) or abs(upper)))
    bottom = min(0.0, least)
    margin = 0.05 * ((top - bottom) or 1.0)
    return bottom - (margin if bottom else 0.0), top + margin


def learning_curve(
    panels: Sequence[Panel], kept: Sequence[Checkpoint], classes: int | None, axis: str
) -> Figure:
    columns = min(len(panels), 3 if len(panels) != 4 else 2)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(5.6 * columns, 4.2 * rows), layout="constrained")
    for index, (title, lines) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, index)
        for name, points in lines.items():
            _line(axes, points, name, color=_VALID if name.startswith("valid/") else _TRAIN)
        _mark_checkpoints(axes, kept, list(lines.values())[-1])
        values = [value for points in lines.values() for _, value in points]
        if title == "loss":
            axes.set_ylim(loss_range(values, classes))
        elif title == "perplexity" and any(0 < value < _LARGEST for value in values):
            axes.set_yscale("log")
        _label_axes(axes, title, axis)
    return figure


def clients(sites: Mapping[str, Client], validation: Series | None) -> Figure:
    figure = Figure(figsize=(11.2, 4.6), layout="constrained")
    left, right = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    names = sorted(sites, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))
    lines = {name: sites[name].loss.points for name in names if sites[name].loss.points}
    for index, (name, points) in enumerate(lines.items()):
        if len(lines) <= _MAX_NAMED_LINES:
            _line(left, points, name, linewidth=1.2)
        else:
            label = None if index else f"{len(lines)} clients"
            _line(left, points, label, color=_TRAIN, alpha=0.3, linewidth=0.8, marker=".")
    if validation:
        lines["valid/loss"] = validation.points
        _line(left, validation.points, "valid/loss", color="black", linestyle="--")
    left.set_ylim(loss_range([value for points in lines.values() for _, value in points], None))
    _label_axes(left, "loss by client", "round")
    _time_bars(right, {name: sites[name] for name in names})
    return figure


def _time_bars(axes: Axes, sites: Mapping[str, Client]) -> None:
    start = np.zeros(len(sites))
    for field, (label, color) in _COSTS.items():
        seconds = np.nan_to_num(_drawable([getattr(site, field) for site in sites.values()]))
        axes.barh(range(len(sites)), seconds, left=start, label=_text(label), color=color)
        start = start + seconds
    labels = [
        _text(name) + (f" (failed {site.failures}x)" if site.failures else "")
        for name, site in sites.items()
    ]
    every = math.ceil(len(labels) / _MAX_NAMED_BARS)
    axes.set_yticks(range(0, len(labels), every), labels[::every], fontsize="small")
    axes.invert_yaxis()
    axes.set(title="time by client", xlabel="seconds, all rounds")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))


def _line(axes: Axes, points: Sequence[Point], name: str | None, **style: Any) -> None:
    style.setdefault("marker", "." if len(points) <= 50 else "")
    steps, values = [float(step) for step, _ in points], _drawable([v for _, v in points])
    # The space keeps a name that begins with an underscore in the legend.
    axes.plot(steps, values, label=None if name is None else " " + _text(name), **style)


def _mark_checkpoints(axes: Axes, kept: Sequence[Checkpoint], points: Sequence[Point]) -> None:
    finite = sorted((step, value) for step, value in points if abs(value) < _LARGEST)
    for role, (marker, size) in _MARKS.items():
        steps = [checkpoint.step for checkpoint in kept if role in checkpoint.roles]
        if steps and finite:
            heights = np.interp(steps, [step for step, _ in finite], [v for _, v in finite])
            style: dict[str, Any] = {"markersize": size, "fillstyle": "none", "color": "black"}
            axes.plot(steps, heights, marker, label=f" {role} checkpoint", **style)


def _label_axes(axes: Axes, title: str, axis: str) -> None:
    axes.set(title=_text(title), xlabel=axis)
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.lines:
        axes.legend(frameon=False, fontsize="small")


def _drawable(values: Sequence[float]) -> list[float]:
    return [value if abs(value) < _LARGEST else math.nan for value in values]


def _text(name: str) -> str:
    """Turns a name into a label that is short, on one line, and not parsed as mathematics."""
    text = printable(name)
    if len(text) > _LONGEST_LABEL:
        text = f"{text[: _LONGEST_LABEL // 2]}…{text[1 - _LONGEST_LABEL // 2 :]}"
    return text.replace("$", r"\$")
