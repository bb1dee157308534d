"""Parses megabytes of metric lines at once, with no Python object for each line.

A pattern picks out the lines that are exactly as the writer writes them, in which the quotes say
where each name and number lies. Any other line is left to the ordinary decoder. Arrow's JSON reader
will not do: it refuses ``"NaN"``, accepts invalid lines, and makes a full column of every name.
Arrays cross to Arrow as buffers, because its own conversions import pandas.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from tracker._log.columns.table import Integers, Table

# A bare -0 is left out: as an integer it has no sign, as a float it has.
_NUMBER = r"(?:0|-0\.\d+|(?:0\.\d+|-?[1-9]\d{0,15}(?:\.\d+)?)(?:e[+-]?\d{1,3})?)"
_POINT = rf'"(?:[^"\\]|\\[^"])*":(?:{_NUMBER}|"NaN"|"-?Infinity")'
_LINE = (
    rf'\A\{{"type":"metrics","step":(?:0|-?[1-9]\d{{0,17}}),"time":{_NUMBER},'
    rf'"values":\{{{_POINT}(?:,{_POINT})*\}},"n":{_NUMBER}\}}\r?\n\z'
)
#: A line's keys are type, step, time, values, the metrics' names, and n.
_STEP, _TIME, _FIRST_NAME = 1, 2, 4
_QUOTE, _COLON = b'":'


def parse_bulk(chunk: bytes) -> tuple[Table | None, list[tuple[int, int]]]:
    """Returns the table of the regular lines, and where each other line begins and ends."""
    data = np.frombuffer(chunk, np.uint8)
    edges = np.concatenate([[0], np.flatnonzero(data == ord("\n")) + 1]).astype(np.int32)
    lines = _strings(data, edges)
    matched = pc.match_substring_regex(lines, _LINE)
    bits = np.frombuffer(matched.buffers()[1], np.uint8)
    regular = np.unpackbits(bits, count=len(lines), bitorder="little").view(bool)
    offsets = starts = edges[:-1][regular]
    if 0 < len(offsets) < len(lines):
        _, new_edges, text = lines.filter(matched).buffers()
        packed = np.frombuffer(new_edges, np.int32, len(offsets) + 1)
        data, starts = np.frombuffer(text, np.uint8, packed[-1]), packed[:-1]
    if not len(offsets) or not (table := _parse_regular(data, starts, offsets.astype(np.uint32))):
        return None, [(0, len(chunk))]
    others = np.flatnonzero(~regular)
    return table, list(zip(edges[others].tolist(), edges[others + 1].tolist(), strict=True))


def release_memory() -> None:
    """Arrow keeps what it has freed for its next call, and the caller's arrays cannot use that."""
    pa.default_memory_pool().release_unused()


def _parse_regular(data: Integers, starts: Integers, offsets: Integers) -> Table | None:
    """Returns None if a name is not valid text, or is given twice in a line."""
    quotes = np.flatnonzero(data == _QUOTE)
    opens, closes = quotes[0::2], quotes[1::2]
    keys = np.flatnonzero(data[1:].take(closes) == _COLON)
    opens, closes = opens.take(keys), closes.take(keys)
    first = opens.searchsorted(starts)
    counts = np.diff(first, append=len(opens)) - _FIRST_NAME - 1
    lines = np.arange(len(first), dtype=np.uint32).repeat(counts)
    points = np.arange(len(lines)) + lines * (_FIRST_NAME + 1) + _FIRST_NAME

    def after(key: Integers) -> tuple[Integers, Integers]:
        return closes.take(key) + 2, opens.take(key + 1) - 1

    encoded = _pieces(data, opens.take(points), closes.take(points) + 1).dictionary_encode()
    try:
        names = from_json(b"[" + b",".join(encoded.dictionary.to_pylist()) + b"]")
    except ValueError:
        return None
    begin, end = after(points)
    end[counts.cumsum() - 1] -= 1  # the brace that closes "values"
    quoted = data.take(begin) == _QUOTE
    values = _numbers(data, begin + quoted, end - quoted, np.float64)
    steps = _numbers(data, *after(first + _STEP), np.int64)
    times = _numbers(data, *after(first + _TIME), np.float64)
    name_ids = _without_nulls(encoded.indices, np.int32)
    table = Table.grouped(names, name_ids, lines, values, (offsets, steps, times))
    return table if table.is_in_order() and len(set(names)) == len(names) else None


def _strings(data: Integers, edges: Integers, valid: Any = None) -> Any:
    """Cuts ``data`` at ``edges`` into an Arrow array, without copying it."""
    buffers = [valid, pa.py_buffer(edges), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), len(edges) - 1, buffers)


def _pieces(data: Integers, begin: Integers, end: Integers) -> Any:
    """Makes an Arrow array of each ``data[begin[i]:end[i]]``, with nulls for the gaps between."""
    edges = np.empty((*begin.shape, 2), np.int32)
    edges[..., 0], edges[..., 1] = begin, end
    every_other = bytes([0b01010101]) * (edges.size // 8 + 1)
    return _strings(data, edges.ravel(), pa.py_buffer(every_other))


def _without_nulls(array: Any, dtype: type[np.generic]) -> Any:
    """Takes the result of an Arrow operation on ``_pieces``, and drops the gaps."""
    return np.frombuffer(array.buffers()[1], dtype, len(array))[::2].copy()


def _numbers(data: Integers, begin: Integers, end: Integers, dtype: type[np.generic]) -> Any:
    parsed = _pieces(data, begin, end).cast(pa.from_numpy_dtype(dtype))
    return _without_nulls(parsed, dtype).reshape(begin.shape)
