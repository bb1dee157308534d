"""The displays that write the console's text to a pipe or a notebook, and a thread to run one."""

import os
import sys
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol, TextIO

from tracker_plugins.console._text import Row

_MAX_UNWRITTEN_LINES = 1000
_ORDERING_TIMEOUT = 0.05
_CLOSE_TIMEOUT = 2.0


class Display(Protocol):
    def show(self, rows: Sequence[Row]) -> None:
        """Replaces the progress that is shown. The outermost pass comes first."""

    def print_line(self, line: str) -> None:
        """Prints a permanent line, and hides the progress until the next ``show``."""

    def close(self) -> None: ...


def write(stream: TextIO, text: str) -> None:
    """Writes without buffering, and escapes the characters that the stream's encoding lacks."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    data = text.encode(encoding, "backslashreplace")
    # Flower mirrors output by replacing the stream's `write`, which then must not be bypassed.
    if (stream is sys.__stdout__ or stream is sys.__stderr__) and "write" not in vars(stream):
        # Text left in the buffer of a closed pipe would make Python's exit status 120.
        stream.flush()
        while data:
            data = data[os.write(stream.fileno(), data) :]
    else:
        stream.write(data.decode(encoding))
        stream.flush()


class Lines:
    """Writes plain lines to a pipe or a file."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def show(self, rows: Sequence[Row]) -> None:
        self.print_line(str(rows[-1]))

    def print_line(self, line: str) -> None:
        write(self._stream, line + "\n")

    def close(self) -> None:
        pass


class Background:
    """Owns a queue and a thread that feed a display, so a slow reader never holds up training."""

    def __init__(self, display: Display, *, live: bool) -> None:
        self._display = display
        self._live = live
        self._queue: deque[str | Sequence[Row]] = deque(maxlen=_MAX_UNWRITTEN_LINES)
        self._changed = threading.Condition()
        self._busy = self._closed = self._stuck = False
        self._thread = threading.Thread(target=self._work, name="tracker-console", daemon=True)
        self._thread.start()

    def show(self, rows: Sequence[Row]) -> None:
        with self._changed:
            if self._live and self._queue and not isinstance(self._queue[-1], str):
                self._queue.pop()
            self._queue.append(rows)
            self._changed.notify_all()

    def print_line(self, line: str) -> None:
        with self._changed:
            self._queue.append(line)
            self._changed.notify_all()
            if not self._stuck:  # a moment's wait keeps the line in order with the user's own
                self._stuck = not self._changed.wait_for(self._is_idle, _ORDERING_TIMEOUT)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join(_CLOSE_TIMEOUT)

    def _is_idle(self) -> bool:
        return not (self._queue or self._busy)

    def _next(self) -> str | Sequence[Row] | None:
        with self._changed:
            self._busy = False
            if not self._queue:
                self._stuck = False
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._queue or self._closed)
            self._busy = bool(self._queue)
            return self._queue.popleft() if self._queue else None

    def _work(self) -> None:
        while (item := self._next()) is not None:
            try:
                if isinstance(item, str):
                    self._display.print_line(item)
                else:
                    self._display.show(item)
            except (OSError, ValueError):
                continue  # the reader has gone, the disk is full or the stream was closed
        self._display.close()


class Notebook:
    """Owns one output that is updated in place. It uses the calling thread, which picks the cell."""

    _BAR_WIDTH = 20

    def __init__(self) -> None:
        self._display = sys.modules["IPython.display"].display
        self._handle: Any = None

    def show(self, rows: Sequence[Row]) -> None:
        lines = []
        for row in rows:
            filled = round((row.done or 0) * self._BAR_WIDTH)
            bar = [] if row.done is None else [("█" * filled).ljust(self._BAR_WIDTH, "░")]
            lines += ["  ".join([row.title, *bar, *row.times]), "  " + "  ".join(row.values)]
        content = {"text/plain": "\n".join(lines)}
        if self._handle is None:
            self._handle = self._display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)

    def print_line(self, line: str) -> None:
        if self._handle is None:
            sys.stdout.write(line + "\n")
        else:
            self._handle.update({"text/plain": line}, raw=True)
            self._handle = None

    def close(self) -> None:
        pass


def is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
    except (AttributeError, ValueError):
        return False
