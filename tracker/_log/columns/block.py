"""Parses a log file in blocks. A block keeps its abandoned points, so no rewind can outdate it."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from google_crc32c import value as crc32c

from tracker._log.columns.table import Table
from tracker._log.digest import WIDE_STEP
from tracker._log.history import UNLIMITED
from tracker._log.reader import Damage, parse_chunk
from tracker._log.stamps import SETTLE_SECONDS
from tracker.events import Metrics, Model

_MOST_DAMAGE = 20
_THREADS = min(4, os.cpu_count() or 1)
_bytes_parsed = 0

_Bulk = tuple[Table | None, list[tuple[int, int]]]


@dataclass(frozen=True)
class Thresholds:
    """The sizes at which the column reader changes its method. None of them changes the result."""

    block_bytes: int = 2**21
    #: A shorter log gets no cache, and neither does a shorter end of a file that may still grow.
    cache_bytes: int = 2**18
    #: The bulk parser is slower than the decoder on less than this.
    bulk_bytes: int = 2**14
    #: Importing the bulk parser takes as long as decoding this, so a process decodes this first.
    import_bytes: int = 2**21
    #: With fewer points than this for each name in a block, it is quicker to join the blocks.
    join_below_points: int = 256
    settle_seconds: float = SETTLE_SECONDS


class Outline(Model):
    """Describes everything in a block except its metric points."""

    start: int
    end: int
    #: The checksum of the log's bytes from ``start`` to ``end``.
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
    from_cache: bool = False


class _BlockDamage(Damage):
    """Collects one block's unreadable lines, so that they can be cached with it."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[int, str]] = []

    def report(self, path: Path, offset: int, problem: str) -> None:
        if len(self.found) < _MOST_DAMAGE:
            self.found.append((offset, problem))


def parse_blocks(
    path: Path, chunks: Iterable[tuple[int, bytes]], size: int, thresholds: Thresholds
) -> Iterator[Block]:
    """Yields a block for each chunk. ``size`` is the chunks' total length."""
    global _bytes_parsed
    _bytes_parsed += size
    if size < thresholds.bulk_bytes or _bytes_parsed < thresholds.import_bytes:
        for start, chunk in chunks:
            yield _block(path, start, chunk, (None, [(0, len(chunk))]))
        return

    from tracker._log.columns.bulk import parse_bulk, release_memory

    # NumPy and Arrow release the interpreter's lock, so threads parse ahead side by side.
    pending: deque[tuple[int, bytes, Future[_Bulk]]] = deque()

    def oldest() -> Block:
        start, chunk, parsed = pending.popleft()
        return _block(path, start, chunk, parsed.result())

    with ThreadPoolExecutor(_THREADS, "tracker-columns") as pool:
        for start, chunk in chunks:
            pending.append((start, chunk, pool.submit(parse_bulk, chunk)))
            if len(pending) > _THREADS:
                yield oldest()
        while pending:
            yield oldest()
    release_memory()


def _block(path: Path, start: int, chunk: bytes, bulk: _Bulk) -> Block:
    table, unparsed = bulk
    damage = _BlockDamage()
    others: list[tuple[int, int, str]] = []
    times = [0.0]

    def metrics() -> Iterator[tuple[int, Metrics]]:
        for begin, end in unparsed:
            for at, after, event in parse_chunk(path, start + begin, chunk[begin:end], damage):
                times.append(event.time)
                if not isinstance(event, Metrics):
                    if not event._frequent:
                        others.append((at, after, event.type))
                elif -UNLIMITED <= event.step <= UNLIMITED:
                    yield at - start, event
                else:
                    damage.report(path, at, WIDE_STEP)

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
        damage=damage.found,
    )
    return Block(outline, table)
