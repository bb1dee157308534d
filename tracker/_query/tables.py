"""Builds the tables ``runs`` and ``params`` from summaries."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from tracker._record.summary import Summary
from tracker._shared.text import encodable
from tracker._shared.urls import location_of
from tracker._view.fields import Row
from tracker._view.groups import diverged

_TEXT, _INTEGER, _FLOAT = pa.string(), pa.int64(), pa.float64()
_TIME = pa.timestamp("us", "UTC")
_json = json.JSONEncoder(ensure_ascii=False).encode


def _microseconds(seconds: float | None) -> int | None:
    return round(seconds * 1e6) if seconds is not None and 0 <= seconds < 1e11 else None


_FIELDS: dict[str, tuple[pa.DataType, Callable[[Summary], Any]]] = {
    "status": (_TEXT, lambda run: run.status),
    "step": (_INTEGER, lambda run: run.step),
    "epoch": (_INTEGER, lambda run: run.epoch),
    "goal": (_TEXT, lambda run: run.goal and run.goal.name),
    "best": (_FLOAT, lambda run: run.best and run.best.value),
    "best_step": (_INTEGER, lambda run: run.best and run.best.step),
    "diverged": (pa.bool_(), diverged),
    "state": (_TEXT, lambda run: run.state),
    "reason": (_TEXT, lambda run: run.reason or None),
    "started": (_TIME, lambda run: _microseconds(run.started)),
    "updated": (_TIME, lambda run: _microseconds(run.updated)),
    "seconds": (_FLOAT, lambda run: run.seconds),
    "attempts": (_INTEGER, lambda run: run.attempts),
    "parent": (_TEXT, lambda run: run.parent and run.parent.name),
    "id": (_TEXT, lambda run: run.id),
}
RUN_COLUMNS = ["run", *_FIELDS, "dir"]
#: These are structs, so that a field is spelt as in ``tracker ls``: ``config.lr``, ``last.loss``.
NESTED: dict[str, Callable[[Summary], Mapping[str, Any]]] = {
    "config": lambda run: run.config,
    "tag": lambda run: run.tags,
    "last": lambda run: {name: stat.last for name, stat in run.metrics.items()},
    "min": lambda run: {name: stat.min for name, stat in run.metrics.items()},
    "max": lambda run: {name: stat.max for name, stat in run.metrics.items()},
}


def runs(rows: Sequence[Row], is_wanted: Callable[[str], bool]) -> pa.Table:
    """The columns that take long to build are there only if they are wanted."""
    summaries = [row.summary for row in rows]
    columns = {"run": pa.array([row.label for row in rows], _TEXT)}
    for name, (kind, read) in _FIELDS.items():
        columns[name] = pa.array(list(map(read, summaries)), kind)
    if is_wanted("dir"):
        columns["dir"] = pa.array([encodable(location_of(run.dir)) for run in summaries], _TEXT)
    for name, read in NESTED.items():
        if is_wanted(name):
            columns[name] = _column(list(map(read, summaries)))
    return pa.table(columns)


def params(keys: Mapping[Row, Sequence[str]], *, as_they_are: bool) -> tuple[pa.Table, bool]:
    """Returns the table of these runs' keys, and whether its values are JSON.

    They are if they have several types and are wanted ``as_they_are``. DuckDB has a type for that,
    but it computes with it wrongly and in silence: 0.001 is not below 0.01, and twice it is 0.
    """
    values = [row.config[key] for row, own in keys.items() for key in own]
    kinds = set(map(type, values)) - {type(None)}
    is_json = as_they_are and (len(kinds) > 1 or bool(kinds & {list, dict}))
    columns = {
        "run": pa.array([row.label for row, own in keys.items() for _ in own], _TEXT),
        "key": pa.array([key for own in keys.values() for key in own], _TEXT),
        "value": pa.array(map(_json, values), _TEXT) if is_json else _column(values),
    }
    return pa.table(columns), is_json


def _column(values: Sequence[Any]) -> pa.Array:
    """Gives values the type that they share. If they share none, they become text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {dict} and (keys := dict.fromkeys(key for each in values for key in each or ())):
        fields = [_column([each.get(key) if each else None for each in values]) for key in keys]
        return pa.StructArray.from_arrays(fields, _distinct(list(keys)))
    if kinds == {list}:
        kinds = {type(item) for each in values for item in each or ()}
    if kinds in ({str}, {bool}, {int}, {float}, {int, float}):
        with suppress(OverflowError, pa.ArrowException):  # an integer may be too large
            return pa.array(values)
    texts = [each if each is None or type(each) is str else _json(each) for each in values]
    return pa.array(texts, _TEXT)


def _distinct(keys: list[str]) -> list[str]:
    """SQL ignores case, so of ``T`` and ``t`` the second gets a ``'``."""
    taken = {"": ""}
    for key in keys:
        while key.lower() in taken:
            key += "'"
        taken[key.lower()] = key
    return list(taken.values())[1:]
