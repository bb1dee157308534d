"""Parsing megabytes of metric lines at once, with no Python object per line.

A pattern picks out the lines that are exactly as the writer writes them. In those, the quotes say
where every name and number lies. Any other line is left to the ordinary decoder, so that this path
has no opinion of its own on what a line means. (Arrow's JSON reader has: it refuses ``"NaN"``, takes
what the decoder refuses, and makes a full column of every name, however rare.)
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from tracker._log.columns_table import Integers, Table

# A bare -0 is left out: as an integer it has no sign, as a float it has.
_NUMBER = r"(?:0|-0\.\d+|(?:0\.\d+|-?[1-9]\d{0,15}(?:\.\d+)?)(?:e[+-]?\d{1,3})?)"
_POINT = rf'"(?:[^"\\]|\\[^"])*":(?:{_NUMBER}|"NaN"|"-?Infinity")'
_LINE = (
    rf'\A\{{"type":"metrics","step":(?:0|-?[1-9]\d{{0,17}}),"time":{_NUMBER},'
    rf'"values":\{{{_POINT}(?:,{_POINT})*\}},"n":{_NUMBER}\}}\r?\n\z'
)
#: A line's keys are type, step, time, values, the metrics' names, and n.
_STEP, _TIME, _FIRST_NAME = 1, 2, 4
_NEWLINE, _QUOTE, _COLON = b'\n":'

Span = tuple[int, int]


def parse_bulk(chunk: bytes) -> tuple[Table | None, list[Span]]:
    """The table of the regular lines, and where the other lines are."""
    data = np.frombuffer(chunk, np.uint8)
    edges = np.concatenate([[0], np.flatnonzero(data == _NEWLINE) + 1]).astype(np.int32)
    lines = _strings(data, edges)
    matched = pc.match_substring_regex(lines, _LINE)
    bits = np.frombuffer(matched.buffers()[1], np.uint8)
    regular = np.unpackbits(bits, count=len(lines), bitorder="little").view(bool)
    odd = np.flatnonzero(~regular)
    offsets = starts = edges[:-1][regular]
    if 0 < len(odd) < len(lines):
        _, new_edges, text = lines.filter(matched).buffers()
        packed = np.frombuffer(new_edges, np.int32, len(offsets) + 1)
        data, starts = np.frombuffer(text, np.uint8, packed[-1]), packed[:-1]
    if len(offsets) and (table := _parse_regular(data, starts, offsets)):
        return table, list(zip(edges[odd].tolist(), edges[odd + 1].tolist(), strict=True))
    return None, [(0, len(chunk))]


def _parse_regular(data: Integers, starts: Integers, offsets: Integers) -> Table | None:
    """None where names need the decoder: one is not valid text, or is twice in a line."""
    quotes = np.flatnonzero(data == _QUOTE)
    opens, closes = quotes[0::2], quotes[1::2]
    keys = np.flatnonzero(data[1:].take(closes) == _COLON)
    opens, closes = opens.take(keys), closes.take(keys)
    first = opens.searchsorted(starts)
    counts = np.diff(first, append=len(opens)) - _FIRST_NAME - 1
    lines = np.arange(len(first), dtype=np.uint32).repeat(counts)
    points = np.arange(len(lines)) + lines * (_FIRST_NAME + 1) + _FIRST_NAME

    def numbers(key: Integers, dtype: type[np.generic]) -> Any:
        begin, end = closes.take(key) + 2, opens.take(key + 1) - 1
        if key is points:
            end[counts.cumsum() - 1] -= 1  # the brace that closes "values"
            quoted = data.take(begin) == _QUOTE
            begin, end = begin + quoted, end - quoted
        parsed = _pieces(data, begin, end).cast(pa.from_numpy_dtype(dtype))
        return np.frombuffer(parsed.buffers()[1], dtype, len(parsed))

    encoded = _pieces(data, opens.take(points), closes.take(points) + 1).dictionary_encode()
    try:
        names = from_json(b"[" + b",".join(encoded.dictionary.to_pylist()) + b"]")
    except ValueError:
        return None
    name_ids = np.frombuffer(encoded.indices.buffers()[1], np.int32, len(points))
    steps, times = numbers(first + _STEP, np.int64), numbers(first + _TIME, np.float64)
    per_line = offsets.astype(np.uint32), steps, times
    table = Table.grouped(names, name_ids, lines, numbers(points, np.float64), per_line)
    repeated = table.lines[1:] == table.lines[:-1]
    repeated[table.bounds[1:-1] - 1] = False
    return None if repeated.any() or len(set(names)) < len(names) else table


# Arrays cross to Arrow and back as buffers: its own conversions import pandas, which takes long.


def _strings(data: Integers, edges: Integers) -> Any:
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), len(edges) - 1, buffers)


def _pieces(data: Integers, begin: Integers, end: Integers) -> Any:
    """``data[begin[i]:end[i]]`` for each ``i``, as an Arrow array."""
    edges = np.empty(2 * len(begin), np.int32)
    edges[0::2], edges[1::2] = begin, end
    even = pa.py_buffer(np.arange(0, len(edges), 2, dtype=np.int32))
    return _strings(data, edges).take(pa.Array.from_buffers(pa.int32(), len(begin), [None, even]))
