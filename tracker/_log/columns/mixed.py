"""Parsing lines with any names.

A pattern picks out those that are exactly as the writer writes them. In these, the quotes say where
every name and number lies.
"""

import numpy as np
import pyarrow.compute as pc
from pydantic_core import from_json

from tracker._log.columns.arrow import numbers, pieces, strings, without_nulls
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


def parse_mixed(data: Integers, edges: Integers) -> tuple[Table, Integers] | None:
    """The table of the regular lines, and their indices."""
    lines = strings(data, edges)
    matched = pc.match_substring_regex(lines, _LINE)
    bits = np.frombuffer(matched.buffers()[1], np.uint8)
    rows = np.flatnonzero(np.unpackbits(bits, count=len(lines), bitorder="little"))
    if not len(rows):
        return None
    offsets = starts = edges[rows]
    if len(rows) < len(lines):
        _, new_edges, text = lines.filter(matched).buffers()
        packed = np.frombuffer(new_edges, np.int32, len(rows) + 1)
        data, starts = np.frombuffer(text, np.uint8, packed[-1]), packed[:-1]
    table = _parse_regular(data, starts, offsets.astype(np.uint32))
    return None if table is None else (table, rows)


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

    def after(key: Integers) -> tuple[Integers, Integers]:
        return closes.take(key) + 2, opens.take(key + 1) - 1

    encoded = pieces(data, opens.take(points), closes.take(points) + 1).dictionary_encode()
    try:
        names = from_json(b"[" + b",".join(encoded.dictionary.to_pylist()) + b"]")
    except ValueError:
        return None
    begin, end = after(points)
    end[counts.cumsum() - 1] -= 1  # the brace that closes "values"
    quoted = data.take(begin) == _QUOTE
    values = numbers(data, begin + quoted, end - quoted, np.float64)
    steps = numbers(data, *after(first + _STEP), np.int64)
    times = numbers(data, *after(first + _TIME), np.float64)
    name_ids = without_nulls(encoded.indices, np.int32)
    table = Table.grouped(names, name_ids, lines, values, (offsets, steps, times))
    return table if table.is_in_order() and len(set(names)) == len(names) else None
