"""Parsing megabytes of metric lines at once, with no Python object per line.

Only lines that are exactly as the writer writes them are parsed here. Any other is left to the
ordinary decoder, so that this path has no opinion of its own on what a line means. (Arrow's JSON
reader has: it refuses ``"NaN"``, takes what the decoder refuses, and makes a full column of every
name, however rare.)
"""

import numpy as np

from tracker._log.columns.alike import parse_alike
from tracker._log.columns.mixed import parse_mixed
from tracker._log.columns.table import Table


def parse_bulk(chunk: bytes) -> tuple[Table | None, list[tuple[int, int]]]:
    """The table of the regular lines, and where each other line begins and ends."""
    data = np.frombuffer(chunk, np.uint8)
    edges = np.concatenate([[0], np.flatnonzero(data == ord("\n")) + 1]).astype(np.int32)
    if not (parsed := parse_alike(data, edges) or parse_mixed(data, edges)):
        return None, [(0, len(chunk))]
    table, rows = parsed
    begin, end = np.delete(edges[:-1], rows), np.delete(edges[1:], rows)
    return table, list(zip(begin.tolist(), end.tolist(), strict=True))
