"""Streams the tables ``metrics`` and ``events`` from the logs, so that neither has to fit in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from tracker._log.columns import read_blocks
from tracker._log.columns.block import Thresholds
from tracker._log.history import UNLIMITED, History
from tracker._log.reader import Damage
from tracker._remote.store import in_parallel
from tracker._remote.views import fetch_view
from tracker._shared.urls import url_of
from tracker._view.fields import Row
from tracker.errors import LogError

_LABEL = pa.dictionary(pa.int32(), pa.string())
_PLACE = [("step", pa.int64()), ("time", pa.float64())]
METRICS = pa.schema([("run", _LABEL), ("name", _LABEL), *_PLACE, ("value", pa.float64())])
EVENTS = pa.schema([("run", pa.string()), ("type", pa.string()), *_PLACE, ("data", pa.string())])
_BATCH_POINTS = 2**18
#: A query reads many short logs, so it caches even those, once they have stopped growing.
_ENDED, _LIVE = Thresholds(cache_bytes=2**12), Thresholds()
_Item = TypeVar("_Item")

#: The runs to read, and for each the names that are wanted.
Chosen = dict[Row, list[str]]


class _Piece(NamedTuple):
    run: str
    name: str
    #: The steps, times and values.
    columns: tuple[Any, Any, Any]


class _Stream:
    """An Arrow table that is read afresh each time that DuckDB scans it."""

    def __init__(self, schema: pa.Schema, read: Callable[[], Iterable[pa.RecordBatch]]) -> None:
        self._schema, self._read = schema, read

    def __arrow_c_schema__(self) -> object:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self._schema, self._read()).__arrow_c_stream__()


class Reader:
    """Owns the list of the runs whose logs it has fetched for one query."""

    def __init__(self, on_problem: Callable[[str], None]) -> None:
        self._on_problem = on_problem
        self._fetched: set[Row] = set()

    def metrics(self, chosen: Chosen) -> _Stream:
        return _Stream(METRICS, lambda: _batches(self._read(chosen, _pieces)))

    def events(self, chosen: Chosen) -> _Stream:
        return _Stream(EVENTS, lambda: self._read(chosen, _events))

    def _read(
        self, chosen: Chosen, read: Callable[[Row, History, list[str]], Iterator[_Item]]
    ) -> Iterator[_Item]:
        new = [row for row in chosen if row not in self._fetched]
        in_parallel(fetch_view, filter(None, (url_of(row.summary.dir, "fetched") for row in new)))
        self._fetched.update(new)
        for row, names in chosen.items():
            try:
                # The summary has named any damaged lines.
                yield from read(row, History(row.summary.dir, Damage(quiet=True)), names)
            except (LogError, OSError) as error:
                self._on_problem(f"{row.label} is left out: {error}")


def _pieces(row: Row, history: History, names: list[str]) -> Iterator[_Piece]:
    wanted = set(names)
    for _, block in read_blocks(history, _LIVE if row.summary.status == "running" else _ENDED):
        table, bounds = block.table, block.table.bounds.tolist()
        for name, start, end in zip(table.names, bounds, bounds[1:], strict=False):
            if name in wanted:
                lines = table.lines[start:end]
                values = table.values[start:end].copy()  # or it would keep the whole block alive
                columns = table.steps.take(lines), table.times.take(lines), values
                yield _Piece(row.label, name, columns)


def _batches(pieces: Iterable[_Piece]) -> Iterator[pa.RecordBatch]:
    held: list[_Piece] = []
    points = 0
    for piece in pieces:
        held.append(piece)
        if (points := points + len(piece.columns[0])) >= _BATCH_POINTS:
            yield _batch(held)
            held, points = [], 0
    if held:
        yield _batch(held)


def _batch(pieces: Sequence[_Piece]) -> pa.RecordBatch:
    runs, names, columns = zip(*pieces, strict=True)
    counts = [len(steps) for steps, _, _ in columns]

    def repeated(texts: Sequence[str]) -> pa.Array:
        coded = pa.array(texts, pa.string()).dictionary_encode()
        codes = coded.indices.to_numpy().repeat(counts)
        return pa.DictionaryArray.from_arrays(codes, coded.dictionary, safe=False)

    numbers = map(np.concatenate, zip(*columns, strict=True))
    return pa.record_batch([repeated(runs), repeated(names), *numbers], schema=METRICS)


def _events(row: Row, history: History, names: list[str]) -> Iterator[pa.RecordBatch]:
    for _, events in history.batches(metrics=False):
        rows = [
            (row.label, each.type, each.step, each.time, each.model_dump_json(warnings=False))
            for each in events
            if each.type != "metrics" and abs(each.step) <= UNLIMITED
        ]
        if rows:
            yield pa.record_batch(list(zip(*rows, strict=True)), schema=EVENTS)
