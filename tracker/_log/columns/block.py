"""A stretch of one log file, parsed. It knows nothing of rewinds, so no rewind can outdate it."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from google_crc32c import value as crc32c

from tracker._log.columns.table import Table
from tracker._log.digest import WIDE_STEP
from tracker._log.history import WHOLE
from tracker._log.reader import Damage, parse_chunk
from tracker.events import Metrics, Model

#: Lines of these types can be as many as metric lines, and no reader of columns asks for them.
_UNLISTED = frozenset({"system", "histogram", "image", "text", "artifact", "supersede"})
_MOST_DAMAGE = 20
#: The bulk parser is slower than the decoder on less than this.
BULK_BYTES = 2**14
#: Its import takes as long as decoding this much, so a process decodes that much first.
IMPORT_BYTES = 2**21
_THREADS = min(4, os.cpu_count() or 1)
_bytes_parsed = 0

_Bulk = tuple[Table | None, list[tuple[int, int]]]


class Outline(Model):
    """What a block holds besides its points."""

    start: int
    end: int
    #: Of the log's bytes from ``start`` to ``end``.
    checksum: int
    #: The latest time of any event.
    latest: float
    #: The start, end and type of the other events' lines.
    others: list[tuple[int, int, str]]
    damage: list[tuple[int, str]]


@dataclass(frozen=True)
class Block:
    outline: Outline
    table: Table


class _Noted(Damage):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[int, str]] = []

    def report(self, path: Path, offset: int, problem: str) -> None:
        if len(self.found) < _MOST_DAMAGE:
            self.found.append((offset, problem))


def parse_blocks(path: Path, chunks: Iterable[tuple[int, bytes]], size: int) -> Iterator[Block]:
    """A block for each chunk. ``size`` is their length in all."""
    global _bytes_parsed
    _bytes_parsed += size
    if size < BULK_BYTES or _bytes_parsed < IMPORT_BYTES:
        for start, chunk in chunks:
            yield _block(path, start, chunk, (None, [(0, len(chunk))]))
        return

    from tracker._log.columns.bulk import parse_bulk

    # NumPy and Arrow release the interpreter's lock, so threads parse ahead side by side.
    ahead: deque[tuple[int, bytes, Future[_Bulk]]] = deque()

    def oldest() -> Block:
        start, chunk, parsed = ahead.popleft()
        return _block(path, start, chunk, parsed.result())

    with ThreadPoolExecutor(_THREADS, "tracker-columns") as pool:
        for start, chunk in chunks:
            ahead.append((start, chunk, pool.submit(parse_bulk, chunk)))
            if len(ahead) > _THREADS:
                yield oldest()
        while ahead:
            yield oldest()


def _block(path: Path, start: int, chunk: bytes, bulk: _Bulk) -> Block:
    table, left = bulk
    noted = _Noted()
    others: list[tuple[int, int, str]] = []
    times = [0.0]

    def metrics() -> Iterator[tuple[int, Metrics]]:
        for begin, end in left:
            for at, after, event in parse_chunk(path, start + begin, chunk[begin:end], noted):
                times.append(event.time)
                if not isinstance(event, Metrics):
                    if event.type not in _UNLISTED:
                        others.append((at, after, event.type))
                elif -WHOLE <= event.step <= WHOLE:
                    yield at - start, event
                else:
                    noted.report(path, at, WIDE_STEP)

    decoded = Table.of_events(metrics())
    if table is None:
        table = decoded
    else:
        times.append(float(table.times.max()))
        if decoded.names:
            table = Table.joined([table, decoded]).by_offset()
    outline = Outline(
        start=start,
        end=start + len(chunk),
        checksum=crc32c(chunk),
        latest=max(times),
        others=others,
        damage=noted.found,
    )
    return Block(outline, table)
