"""Thins histograms and layers' readings for the page's heat maps."""

import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tracker._report.curves import Floats, Window, span_of
from tracker._report.parts import Content, as_json
from tracker._report.plain import evenly_spaced, line
from tracker._shared.thin import thin
from tracker.events import Histogram

#: The sizes of a map's forms, from the fullest to the smallest.
_COLUMNS = (400, 100, 25, 8)
#: A block's reading is compared with its median over about this many readings.
_STRETCH = 32


def histograms(logged: Sequence[Histogram], focus: Sequence[Window]) -> Iterator[Content]:
    by_step = {each.step: each for each in logged if len(each.edges) == len(each.counts) + 1}
    for steps in _forms(sorted(by_step), focus, evenly_spaced):
        columns = [by_step[step].model_dump(exclude={"type", "name", "time"}) for step in steps]
        yield as_json(columns=columns, total=len(by_step))


def layers(
    logged: Sequence[tuple[int, dict[str, float | None]]], focus: Sequence[Window]
) -> Iterator[Content]:
    """Of too many steps it keeps those where any one block stands out, however small its readings."""
    by_step = dict(logged)
    steps = sorted(by_step)
    blocks = list(dict.fromkeys(block for row in by_step.values() for block in row))
    rows = {step: [by_step[step].get(block) for block in blocks] for step in steps}
    readings = np.array([[0.0, *(value or 0.0 for value in row)] for row in rows.values()])
    oddity = np.concatenate([*map(_oddity, np.array_split(readings, len(steps) // _STRETCH or 1))])

    def pick(span: range, most: int) -> list[int]:
        return [span[i] for i in thin(oddity[span.start : span.stop], most).tolist()]

    for chosen in _forms(steps, focus, pick):
        values = [rows[step] for step in chosen]
        yield as_json(blocks=list(map(line, blocks)), steps=chosen, values=values, total=len(steps))


def _oddity(readings: Floats) -> Floats:
    """Returns for each row its greatest distance from a block's median, in that block's own noise."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        logs = np.log(np.abs(readings) + np.finfo(np.float64).tiny)
        distances = np.abs(logs - np.nanmedian(logs, axis=0))
        return np.asarray((distances / (np.nanmedian(distances, axis=0) + 0.01)).max(axis=1))


def _forms(
    steps: list[int], focus: Sequence[Window], pick: Callable[[range, int], list[int]]
) -> Iterator[list[int]]:
    """Yields ever fewer steps: ``pick`` of them all, and as many again in each window."""
    spans = [span_of(np.array(steps), window) for window in (None, *focus)]
    for most in _COLUMNS:
        yield [steps[i] for i in sorted({i for span in spans for i in pick(span, most)})]
