"""Loads many runs as pandas DataFrames."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from tracker._shared.text import encodable, warn
from tracker._view.discover import require_runs, require_summaries, short_labels
from tracker._view.fields import ABSENT, TIME_FIELDS, all_fields, readable_rows
from tracker._view.points import COLUMNS, check_patterns, read_points
from tracker.errors import LogError

_Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def _listed(paths: _Paths) -> list[str | os.PathLike[str]]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def load_runs(paths: _Paths = "runs") -> pd.DataFrame:
    """One row for each run at or under the paths, indexed by ``run``.

    The columns are the fields of ``tracker ls``, such as ``status``, ``best``, ``config.lr``,
    ``tag.dataset`` and ``last.loss``, and ``dir``. A run that cannot be read is named and left out.
    """
    rows = readable_rows(require_summaries(_listed(paths)), warn, short_labels)
    columns = {
        field: [None if (value := row.get(field)) is ABSENT else value for row in rows]
        for field in all_fields(rows)
    }
    frame = pd.DataFrame(columns | {"dir": [encodable(str(row.summary.dir)) for row in rows]})
    frame = frame.astype({"best": "float64", "best_step": "Int64"})
    for field in TIME_FIELDS:
        frame[field] = pd.to_datetime(frame[field], unit="s", utc=True, errors="coerce")
    return frame.set_index("run")


def load_metrics(paths: _Paths = "runs", names: str | Iterable[str] = ()) -> pd.DataFrame:
    """One row for each point of those runs: ``run``, ``name``, ``step``, ``time`` and ``value``.

    ``names`` chooses metrics, in full or with ``*``; ``system/*`` gives the ``system`` plugin's
    samples. ``time`` is in seconds since the Unix epoch. A run that cannot be read is named and
    left out.
    """
    runs = require_runs(_listed(paths))
    patterns = [names] if isinstance(names, str) else list(names)
    check_patterns(runs, patterns)
    name_codes: dict[str, int] = {}
    dtypes = np.int32, np.int32, np.int64, np.float64, np.float64
    parts = {column: [np.empty(0, dtype)] for column, dtype in zip(COLUMNS, dtypes, strict=True)}
    labels: list[str] = []
    for label, run in zip(short_labels(runs), runs, strict=True):
        try:
            blocks = list(read_points(run, patterns))
        except LogError as error:
            warn(str(error))
            continue
        for points in blocks:
            codes = [name_codes.setdefault(name, len(name_codes)) for name in points.names]
            own = np.full(len(points.steps), len(labels), np.int32)
            arrays: list[Any] = [own, np.array(codes, np.int32)[points.name_ids], *points[2:]]
            for column, array in zip(COLUMNS, arrays, strict=True):
                parts[column].append(array)
        labels += [label] if blocks else []
    columns = {column: np.concatenate(parts.pop(column)) for column in COLUMNS}
    columns["run"] = pd.Categorical.from_codes(columns["run"], labels)
    columns["name"] = pd.Categorical.from_codes(columns["name"], list(name_codes))
    return pd.DataFrame(columns, copy=False)
