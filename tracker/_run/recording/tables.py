"""Turning rows into a table's file."""

import base64
import io
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sized
from itertools import islice
from pathlib import Path
from typing import Any

from tracker._run.recording import media
from tracker._shared.foreign import is_missing, is_picture
from tracker._shared.text import encodable
from tracker.errors import UsageError
from tracker.events import Table

_MOST_ROWS = 200_000
_MOST_BYTES = 2**26
_THUMBNAIL = (256, 256)
_NON_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def table(run_dir: Path, name: str, rows: Any, warn: Callable[[str], object]) -> Table:
    def cell(value: Any) -> Any:
        if is_picture(value):
            return {"png": _thumbnail(name, value, warn)}
        value = value.tolist() if hasattr(value, "tolist") else value
        if is_missing(value):
            return None
        if isinstance(value, float):
            return value if math.isfinite(value) else _NON_FINITE[str(value)]
        if isinstance(value, list | tuple):
            return list(map(cell, value))
        return value if isinstance(value, int) else encodable(str(value))

    columns, data = _columns_and_data(name, rows)
    contents = {"columns": [encodable(str(each)) for each in columns], "data": cell(data)}
    text = json.dumps(contents, ensure_ascii=False, separators=(",", ":")).encode()
    if len(text) > _MOST_BYTES:
        raise _too_large(name, "64 MiB")
    path = media.store(run_dir, text, ".json")
    return Table(name=name, path=path, rows=len(data), columns=len(columns))


def _columns_and_data(name: str, rows: Any) -> tuple[list[Any], list[Any]]:
    if hasattr(rows, "itertuples"):
        # An index of its own, such as a confusion matrix's true labels, is data.
        numbered = type(rows.index).__name__ == "RangeIndex" and rows.index.name is None
        labels = [] if numbered else [each or "index" for each in rows.index.names]
        frame = rows if numbered else rows.reset_index(allow_duplicates=True)
        return [*labels, *rows.columns], _limited(name, frame.itertuples(index=False, name=None))
    if isinstance(rows, Mapping):
        columns = list(rows.values())
        sequences = all(isinstance(each, Sized) and not isinstance(each, str) for each in columns)
        if sequences and len(set(map(len, columns))) <= 1:
            return list(rows), _limited(name, zip(*columns, strict=True))
    elif isinstance(rows, Iterable):
        listed = _limited(name, rows)
        if all(isinstance(row, Mapping) for row in listed):
            keys = list(dict.fromkeys(key for row in listed for key in row))
            return keys, [[row.get(key) for key in keys] for row in listed]
    raise UsageError(
        f"table {name!r} needs a list of mappings, a mapping of equally long columns, or a DataFrame"
    )


def _limited(name: str, rows: Iterable[Any]) -> list[Any]:
    listed = list(islice(rows, _MOST_ROWS + 1))
    if len(listed) > _MOST_ROWS:
        raise _too_large(name, f"{_MOST_ROWS:,} rows")
    return listed


def _too_large(name: str, limit: str) -> UsageError:
    return UsageError(f"table {name!r} is over {limit}; log a sample, or use run.log_artifact")


def _thumbnail(name: str, picture: Any, warn: Callable[[str], object]) -> str:
    from tracker._run.recording.images import to_pil

    small = to_pil(name, picture, warn).copy()
    small.thumbnail(_THUMBNAIL)
    small.save(png := io.BytesIO(), "PNG")
    return base64.b64encode(png.getvalue()).decode()
