"""The output of a rank other than 0, of which the run keeps only the last lines."""

import threading
import time
from collections.abc import Callable

from tracker.events import Output
from tracker.plugin import mask_text
from tracker_plugins.output import printing
from tracker_plugins.output._lines import Lines


class Forwarder:
    """Owns a listener, and passes each line on as it is printed, so that a kill loses none."""

    def __init__(self) -> None:
        self._listener: printing.Listener | None = None
        self._lines = {name: Lines() for name in printing.STREAMS}
        self._send: Callable[[Output], None] = lambda event: None
        self._rank, self._busy = 0, threading.Lock()

    def begin(self, rank: int, send: Callable[[Output], None]) -> None:
        self._listener = printing.early.pop() if printing.early else printing.Listener()
        self._rank, self._send, self._listener.notify = rank, send, self._collect
        self._collect()

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        self._collect()
        for name, lines in self._lines.items():
            self._pass_on(name, lines.finish())

    def _collect(self) -> None:
        # If the lock is held, its holder will get to this piece.
        if self._listener and self._busy.acquire(blocking=False):
            try:
                for name, text in self._listener.take():
                    self._pass_on(name, self._lines[name].add(text) + self._lines[name].release())
            finally:
                self._busy.release()

    def _pass_on(self, stream: printing.Stream, lines: str) -> None:
        if lines:
            text = mask_text(lines).encode(errors="backslashreplace").decode()
            self._send(Output(time=time.time(), stream=stream, text=text, rank=self._rank))
