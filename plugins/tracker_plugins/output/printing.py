"""Hearing what this process prints through ``sys.stdout`` and ``sys.stderr``.

Each stream keeps its identity and gets another ``write``. So logging handlers that hold it already
are heard, a terminal stays a terminal, and no crash can strand text in a pipe of ours.
"""

import os
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

Stream = Literal["stdout", "stderr"]

STREAMS: tuple[Stream, ...] = ("stdout", "stderr")
_MOST_WAITING = 2**26


class Listener:
    """Owns the text that was printed and not taken yet. It listens until ``close``."""

    def __init__(self) -> None:
        self._pieces: deque[tuple[Stream, str]] = deque()
        self._size = 0
        _listeners.append(self)
        if not _undo:  # the script's own wrapper of a tapped stream would be heard twice
            for name in STREAMS:
                _tap(name)

    def hear(self, name: Stream, text: str) -> None:
        if self._size < _MOST_WAITING:
            self._size += len(text) + 100  # a piece takes memory even if it is short
            self._pieces.append((name, text))

    def take(self) -> list[tuple[Stream, str]]:
        pieces = [self._pieces.popleft() for _ in range(len(self._pieces))]
        if self._size >= _MOST_WAITING:
            pieces.append(("stderr", "\n[tracker: some output was not kept here]\n"))
        self._size = 0
        return pieces

    def close(self) -> None:
        if self in _listeners:
            _listeners.remove(self)
        while _undo and not _listeners:
            _undo.pop()()


_listeners: list[Listener] = []
_undo: list[Callable[[], None]] = []
#: ``tracker run`` listens before any run is open, and leaves its listener here for the next one.
early: list[Listener] = []


def _tap(name: Stream) -> None:
    stream = getattr(sys, name)
    with suppress(AttributeError, TypeError):  # there is no stream, or it takes no attributes
        original, own = stream.write, vars(stream).get("write")
        if getattr(own, "__module__", None) == __name__:
            return  # both names are one stream
        on = True

        def write(text: str) -> Any:
            written = original(text)
            if on and isinstance(text, str):
                for listener in _listeners:
                    listener.hear(name, text)
            return written

        def undo() -> None:
            nonlocal on
            on = False
            if vars(stream).get("write") is write:  # else another wrapper still calls ours
                del stream.write
                if own:
                    stream.write = own

        stream.write = write
        _undo.append(undo)


def _forget_in_child() -> None:
    early.clear()
    for listener in list(_listeners):
        listener.close()


os.register_at_fork(after_in_child=_forget_in_child)
