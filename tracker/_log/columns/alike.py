"""Parsing lines that have the same names, as most do: each is the same labels with numbers between.

The commas say where each label has to be, so nothing is searched for.
"""

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from tracker._log.columns.arrow import numbers
from tracker._log.columns.table import Integers, Table
from tracker.events import Metrics

#: With a smaller share of the lines, the rest would take the decoder longer than this saves.
LEAST_SHARE = 0.97
_MOST_NAMES = 200
#: Of a step that is sure to fit in 64 bits, and of any float that the writer writes.
_LONGEST_STEP, _LONGEST_NUMBER = 18, 24
_COMMA, _MINUS, _DOT, _ZERO = b",-.0"
_DOT_E = np.frombuffer(b".e.E", "<u2")


def parse_alike(data: Integers, edges: Integers) -> tuple[Table, Integers] | None:
    """The table of the lines that are like the middle one, and their indices, if they are most."""
    middle, enough = (len(edges) - 1) // 2, max(1, LEAST_SHARE * (len(edges) - 1))
    try:
        model = Metrics.model_validate_json(data[edges[middle] : edges[middle + 1]].tobytes())
    except ValueError:
        return None
    if not 0 < len(model.values) <= _MOST_NAMES:
        return None
    names = list(model.values)
    labels = _labels(names)
    rows, places = _places(data, edges, len(labels))
    if len(rows) < enough:
        return None

    lengths: Integers = np.array([[len(label)] for label in labels[:-1]])
    begin, end = places[:-1] + lengths, places[1:]
    fit = _begin_and_end_as_json(data, begin, end).all(0) & (end[0] - begin[0] <= _LONGEST_STEP)
    for label, at in zip(labels, places, strict=True):
        fit &= _holds(data, at, label)
    if np.count_nonzero(fit) < enough or _has_dot_before_exponent(data):
        return None
    if not fit.all():
        rows, begin, end = rows[fit], begin.compress(fit, 1), end.compress(fit, 1)
    try:
        steps = numbers(data, begin[0], end[0], np.int64)
        floats = numbers(data, begin[1:].T, end[1:].T, np.float64).T  # the time, the values and n
    except ValueError:
        return None
    bounds = np.arange(len(names) + 1) * len(rows)
    lines = np.tile(np.arange(len(rows), dtype=np.uint32), len(names))
    per_line = edges[rows].astype(np.uint32), steps, floats[0].copy()
    return Table(names, bounds, lines, floats[1:-1].flatten(), *per_line), rows


def _labels(names: list[str]) -> list[bytes]:
    first, *others = (to_json(name) + b":" for name in names)
    values = [b',"values":{' + first, *(b"," + label for label in others)]
    return [b'{"type":"metrics","step":', b',"time":', *values, b'},"n":', b"}\n"]


def _places(data: Integers, edges: Integers, labels: int) -> tuple[Integers, Integers]:
    """The lines with the right number of commas, and by label, where it would begin in each."""
    commas = np.flatnonzero(data == _COMMA)
    first = commas.searchsorted(edges)
    rows = np.flatnonzero(np.diff(first) == labels - 1)
    places = commas.take(first[rows] + np.arange(labels)[:, None], mode="clip")
    places[0], places[-1] = edges[rows], edges[rows + 1] - len("}\n")
    places[-2] -= len("}")
    return rows, places


def _holds(data: Integers, places: Integers, label: bytes) -> NDArray[np.bool_] | bool:
    count = len(data) - len(label) + 1
    if count < 1:
        return False
    windows = np.ndarray((count,), f"S{len(label)}", data, strides=(1,))
    found = windows[np.minimum(places, count - 1)]
    return found.tobytes() == label * len(found) or found == label


# Arrow takes more for a number than JSON does: "+1", ".5", "01", "1.", "1.e5" and "inf".


def _begin_and_end_as_json(data: Integers, begin: Integers, end: Integers) -> NDArray[np.bool_]:
    """A bare -0 is left out too: as an integer it has no sign, as a float it has."""
    lead = begin + (data.take(begin, mode="clip") == _MINUS)
    first, second = data.take(lead, mode="clip") - _ZERO, data[1:].take(lead, mode="clip")
    last, length = data.take(end - 1) - _ZERO, end - begin
    digits = (first <= 9) & (last <= 9) & (length > 0) & (length <= _LONGEST_NUMBER)
    fit: NDArray[np.bool_] = digits & ((first > 0) | (second == _DOT) | (length == 1))
    return fit


def _has_dot_before_exponent(data: Integers) -> bool:
    pairs = (np.frombuffer(data, "<u2", (len(data) - odd) // 2, odd) for odd in (0, 1))
    return any((each == bad).any() for each in pairs for bad in _DOT_E)
