"""Runs' points as rows of run, name, step, time and value, written a stretch of log at a time."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from pydantic_core import to_json

from tracker._core.text import printable, spreadsheet_safe
from tracker._log.columns import read_blocks
from tracker._log.columns_table import Floats, Integers
from tracker._log.history import History
from tracker._view.fields import matches
from tracker._view.terminal import strict_json

COLUMNS = ("run", "name", "step", "time", "value")
_BESIDE_LINE_BREAKS = re.compile(r"[^\t\r\n]+")
_ROW_GROUP = 2**19


class Rows(NamedTuple):
    """Points in the order of the log. ``name_ids`` index ``names``."""

    names: list[str]
    name_ids: Integers
    steps: Integers
    times: Floats
    values: Floats


Writer = Callable[[str, Rows], None]


def read_rows(run_dir: Path, patterns: Sequence[str] = ()) -> Iterator[Rows]:
    for _, _, table in read_blocks(History(run_dir)):
        name_ids, lines, values = table.in_log_order()
        names = table.names
        if patterns:
            wanted = np.array([matches(name, patterns) for name in names], bool)
            names = [name for name, kept in zip(names, wanted, strict=True) if kept]
            keep = wanted[name_ids]
            name_ids, lines, values = (
                (wanted.cumsum() - 1)[name_ids[keep]],
                lines[keep],
                values[keep],
            )
        if len(values):
            yield Rows(names, name_ids, table.steps[lines], table.times[lines], values)


def _texts(numbers: Integers | Floats, spelling: dict[bytes, bytes]) -> list[bytes]:
    """The shortest text that reads back as each number, several times faster than ``repr``."""
    texts = to_json(numbers.tolist(), inf_nan_mode="constants")[1:-1].split(b",")
    return texts if np.isfinite(numbers).all() else [spelling.get(text, text) for text in texts]


def _write_text(
    file: BinaryIO, line: bytes, starts: list[bytes], rows: Rows, spelling: dict[bytes, bytes]
) -> None:
    numbers = (_texts(column, spelling) for column in (rows.steps, rows.times, rows.values))
    fields = zip(map(starts.__getitem__, rows.name_ids.tolist()), *numbers, strict=True)
    file.write(b"".join(map(line.__mod__, fields)))


@contextmanager
def csv_writer(file: BinaryIO) -> Iterator[Writer]:
    """Names cannot run as formulas, nor steer the terminal that the file is shown on."""
    on_screen = file.isatty()
    spelling = {b"NaN": b"nan", b"Infinity": b"inf", b"-Infinity": b"-inf"}

    def cell(text: str) -> str:
        text = printable(text) if on_screen else text
        text = spreadsheet_safe(_BESIDE_LINE_BREAKS.sub(lambda match: printable(match[0]), text))
        return '"' + text.replace('"', '""') + '"' if re.search('[",;\t\r\n]', text) else text

    def write(run: str, rows: Rows) -> None:
        label = cell(run)
        starts = [f"{label},{cell(name)}".encode() for name in rows.names]
        _write_text(file, b"%b,%b,%b,%b\n", starts, rows, spelling)

    file.write(",".join(COLUMNS).encode() + b"\n")
    yield write


@contextmanager
def jsonl_writer(file: BinaryIO) -> Iterator[Writer]:
    spelling = {word: b'"%b"' % word for word in (b"NaN", b"Infinity", b"-Infinity")}

    def write(run: str, rows: Rows) -> None:
        starts = [strict_json({"run": run, "name": name})[:-1].encode() for name in rows.names]
        _write_text(file, b'%b,"step":%b,"time":%b,"value":%b}\n', starts, rows, spelling)

    yield write


@contextmanager
def parquet_writer(file: BinaryIO) -> Iterator[Writer]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = pa.string(), pa.string(), pa.int64(), pa.float64(), pa.float64()
    schema = pa.schema(zip(COLUMNS, types, strict=True))
    held: list[Any] = []
    count = 0

    def write(run: str, rows: Rows) -> None:
        nonlocal count
        names = pa.array(rows.names, pa.string()).take(rows.name_ids)
        columns = [pa.repeat(run, len(names)), names, rows.steps, rows.times, rows.values]
        held.append(pa.record_batch(columns, schema=schema))
        if (count := count + len(names)) >= _ROW_GROUP:
            flush()

    def flush() -> None:
        nonlocal count
        if held:
            writer.write_table(pa.Table.from_batches(held))
        held.clear()
        count = 0

    with pq.ParquetWriter(file, schema, use_dictionary=["run", "name"]) as writer:
        yield write
        flush()


WRITERS = {"csv": csv_writer, "jsonl": jsonl_writer, "parquet": parquet_writer}
