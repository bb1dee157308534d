"""Holds the printed lines that are not in the log yet, in memory and in a file that outlives a kill.

The log gets the first lines within moments. It cannot take any back, so once those have filled
their share of the size, the latest lines stay here until the run ends.
"""

import json
import os
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from tracker.events import Output
from tracker.plugin import mask_text
from tracker_plugins.output.printing import Stream

_NOTICE = b"[tracker: the output passed max_bytes; only its last lines follow]\n"
_LONGEST_TAIL = 2**16
_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW


class _Piece(NamedTuple):
    #: Each piece has a later time than the one before, which tells a reader what the log has too.
    time: float
    stream: Stream
    data: bytes

    def line(self) -> bytes:
        text = json.dumps(self.data.decode())
        fields = f'"time":{self.time!r},"stream":"{self.stream}","text":{text}'
        return f'{{"type":"output",{fields}}}\n'.encode()


class Backlog:
    """Owns the waiting lines, their file, and the count of bytes that the log may still take."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path = path
        self._tail_size = min(max_bytes // 4, _LONGEST_TAIL)
        self._left = max_bytes - self._tail_size - len(_NOTICE)
        self._first: deque[_Piece] = deque()
        self._tail: deque[_Piece] | None = None
        self._tail_bytes = 0
        self._unfinished: dict[Stream, _Piece] = {}
        self._time = 0.0
        self._descriptor: int | None = None
        #: The bytes in the file that may be needless by now.
        self._needless = 0

    def add(self, stream: Stream, lines: str) -> None:
        if not lines:
            return
        self._unfinished.pop(stream, None)
        data = _masked(lines)
        if self._tail is None:
            cut = data.rfind(b"\n", 0, self._left) + 1
            self._left -= cut
            if cut:
                self._first.append(self._write(stream, data[:cut]))
            if not (data := data[cut:]):
                return
            self._first.append(self._write("stderr", _NOTICE))
            self._tail = deque()
        if len(data) > self._tail_size:
            last = data[-self._tail_size :].decode(errors="ignore").encode()
            data = last.partition(b"\n")[2] or last
        self._tail.append(self._write(stream, data))
        self._tail_bytes += len(data)
        while self._tail_bytes > self._tail_size:
            self._tail_bytes -= len(self._tail.popleft().data)

    def set_unfinished(self, stream: Stream, text: str) -> None:
        """Keeps a line that was flushed without its end, such as a progress bar."""
        known = self._unfinished.get(stream)
        if text and (data := _masked(text).rstrip(b"\n")) != (known and known.data):
            self._unfinished[stream] = self._write(stream, data)

    def due(self, *, ending: bool) -> list[Output]:
        """Returns the events to record now. Each has the time of its last line."""
        pieces = [*self._first, *(self._tail if ending and self._tail else ())]
        groups = (list(group) for _, group in groupby(pieces, lambda piece: piece.stream))
        return [
            Output(time=g[-1].time, stream=g[0].stream, text=b"".join(p.data for p in g).decode())
            for g in groups
        ]

    def recorded(self, event: Output) -> None:
        if any(piece.time == event.time for piece in self._first):
            while self._first and self._first[0].time <= event.time:
                self._first.popleft()

    def shrink_file(self) -> None:
        """Writes the file anew without the lines that the log has, or that later ones pushed out."""
        if self._needless < self._tail_size:
            return
        self._needless = sum(len(piece.data) for piece in self._first)
        draft = self._path.with_name(f".{self._path.name}")
        with suppress(OSError):
            fresh = os.open(draft, _FLAGS, 0o666)
            try:
                pieces = [*self._first, *(self._tail or ()), *self._unfinished.values()]
                _append(fresh, sorted(pieces))
                draft.replace(self._path)
                if self._descriptor is not None:
                    os.dup2(fresh, self._descriptor, inheritable=False)
            finally:
                os.close(fresh)

    def close(self) -> None:
        """Removes the file, once the log has all of it."""
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)
                self._path.unlink()

    def _write(self, stream: Stream, data: bytes) -> _Piece:
        self._time = max(time.time(), self._time + 1e-6)
        piece = _Piece(self._time, stream, data)
        with suppress(OSError):  # a full disk must not fail a print
            if self._descriptor is None:
                self._descriptor = os.open(self._path, _FLAGS, 0o666)
            self._needless += _append(self._descriptor, [piece])
        return piece


def _append(descriptor: int, pieces: Iterable[_Piece]) -> int:
    return os.write(descriptor, b"".join(piece.line() for piece in pieces))


def _masked(text: str) -> bytes:
    return mask_text(text).encode(errors="backslashreplace")
