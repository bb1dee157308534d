"""Writes points as CSV, JSON Lines or Parquet, one block of the log at a time."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO

import numpy as np
from pydantic_core import to_json

from tracker._log.columns.table import Floats, Integers
from tracker._shared.text import printable, spreadsheet_safe
from tracker._view.points import COLUMNS, Points
from tracker._view.terminal import strict_json

_BESIDE_LINE_BREAKS = re.compile(r"[^\t\r\n]+")

#: A writer takes a run's label and some of its points.
Writer = Callable[[str, Points], None]


def _texts(numbers: Integers | Floats, spelling: dict[bytes, bytes]) -> list[bytes]:
    """Formats each number as the shortest text that reads back, several times faster than ``repr``."""
    texts = to_json(numbers.tolist(), inf_nan_mode="constants")[1:-1].split(b",")
    return texts if np.isfinite(numbers).all() else [spelling.get(text, text) for text in texts]


def _write_text(
    file: BinaryIO, line: bytes, starts: list[bytes], points: Points, spelling: dict[bytes, bytes]
) -> None:
    numbers = (_texts(column, spelling) for column in (points.steps, points.times, points.values))
    fields = zip(map(starts.__getitem__, points.name_ids.tolist()), *numbers, strict=True)
    file.write(b"".join(map(line.__mod__, fields)))


def csv_cell(text: str, on_screen: bool) -> str:
    """Escapes text, so that it cannot run as a formula or send control codes to a terminal."""
    text = printable(text) if on_screen else text
    text = spreadsheet_safe(_BESIDE_LINE_BREAKS.sub(lambda match: printable(match[0]), text))
    return '"' + text.replace('"', '""') + '"' if re.search('[",;\t\r\n]', text) else text


@contextmanager
def csv_writer(file: BinaryIO) -> Iterator[Writer]:
    cell = partial(csv_cell, on_screen=file.isatty())
    spelling = {b"NaN": b"nan", b"Infinity": b"inf", b"-Infinity": b"-inf"}

    def write(run: str, points: Points) -> None:
        label = cell(run)
        starts = [f"{label},{cell(name)}".encode() for name in points.names]
        _write_text(file, b"%b,%b,%b,%b\n", starts, points, spelling)

    file.write(",".join(COLUMNS).encode() + b"\n")
    yield write


@contextmanager
def jsonl_writer(file: BinaryIO) -> Iterator[Writer]:
    spelling = {word: b'"%b"' % word for word in (b"NaN", b"Infinity", b"-Infinity")}

    def write(run: str, points: Points) -> None:
        starts = [strict_json({"run": run, "name": name})[:-1].encode() for name in points.names]
        _write_text(file, b'%b,"step":%b,"time":%b,"value":%b}\n', starts, points, spelling)

    yield write


@contextmanager
def parquet_writer(file: BinaryIO) -> Iterator[Writer]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = pa.string(), pa.string(), pa.int64(), pa.float64(), pa.float64()
    schema = pa.schema(zip(COLUMNS, types, strict=True))

    def write(run: str, points: Points) -> None:
        names = pa.array(points.names, pa.string()).take(points.name_ids)
        columns = [pa.repeat(run, len(names)), names, points.steps, points.times, points.values]
        writer.write_batch(pa.record_batch(columns, schema=schema))

    with pq.ParquetWriter(file, schema, use_dictionary=["run", "name"]) as writer:
        yield write


WRITERS = {"csv": csv_writer, "jsonl": jsonl_writer, "parquet": parquet_writer}
