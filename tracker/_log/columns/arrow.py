"""Handing stretches of a byte array to Arrow, and getting numbers back.

Arrays cross as buffers: Arrow's own conversions import pandas, which takes long.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from tracker._log.columns.table import Integers


def strings(data: Integers, edges: Integers, valid: Any = None) -> Any:
    """``data`` cut at ``edges``, uncopied."""
    buffers = [valid, pa.py_buffer(edges), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), len(edges) - 1, buffers)


def pieces(data: Integers, begin: Integers, end: Integers) -> Any:
    """Each ``data[begin[i]:end[i]]``, uncopied: the text between two of them is a null item."""
    edges = np.empty((*begin.shape, 2), np.int32)
    edges[..., 0], edges[..., 1] = begin, end
    every_other = bytes([0b01010101]) * (edges.size // 8 + 1)
    return strings(data, edges.ravel(), pa.py_buffer(every_other))


def without_nulls(array: Any, dtype: type[np.generic]) -> Any:
    """What Arrow has made of ``pieces``."""
    return np.frombuffer(array.buffers()[1], dtype, len(array))[::2].copy()


def numbers(data: Integers, begin: Integers, end: Integers, dtype: type[np.generic]) -> Any:
    """Raises ``ValueError`` if one of the pieces is no such number."""
    parsed = pieces(data, begin, end).cast(pa.from_numpy_dtype(dtype))
    return without_nulls(parsed, dtype).reshape(begin.shape)
