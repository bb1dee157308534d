"""Hearing what this process prints through ``sys.stdout`` and ``sys.stderr``.

Each stream keeps its identity and gets another ``write``. So logging handlers that hold it already
are heard, a terminal stays a terminal, and no crash can strand text in a pipe of ours.
"""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Literal

Stream = Literal["stdout", "stderr"]

STREAMS: tuple[Stream, ...] = ("stdout", "stderr")
_MOST_WAITING = 2**26
#: A piece takes this much memory even if it is empty.
_PIECE_SIZE = 100


class Listener:
    """Owns the text that was printed and not taken yet. It listens until ``close``."""

    def __init__(self) -> None:
        #: This is called in the printing thread after each piece. An empty piece is a flush.
        self.notify: Callable[[], None] = lambda: None
        self._pieces: deque[tuple[Stream, str]] = deque()
        self._size = 0
        self._dropped = False
        _listeners.append(self)
        if not _undo:  # the script's own wrapper of a tapped stream would be heard twice
            for name in STREAMS:
                _tap(name, "write")
                _tap(name, "flush")

    def hear(self, name: Stream, text: str) -> None:
        if self._size >= _MOST_WAITING and self._pieces:
            self._dropped = True
            self._size -= len(self._pieces.popleft()[1]) + _PIECE_SIZE
        self._size += len(text) + _PIECE_SIZE
        self._pieces.append((name, text))
        self.notify()

    def take(self) -> Iterator[tuple[Stream, str]]:
        self._size = 0
        if self._dropped:
            self._dropped = False
            yield "stderr", "[tracker: some output was not kept here]\n"
        while self._pieces:
            yield self._pieces.popleft()

    def close(self) -> None:
        if self in _listeners:
            _listeners.remove(self)
        while _undo and not _listeners:
            _undo.pop()()


_listeners: list[Listener] = []
_undo: list[Callable[[], None]] = []
#: ``tracker run`` listens before any run is open, and leaves its listener here for the next one.
early: list[Listener] = []


def _tap(name: Stream, method: str) -> None:
    stream = getattr(sys, name)
    with suppress(AttributeError, TypeError):  # there is no stream, or it takes no attributes
        original, own = getattr(stream, method), vars(stream).get(method)
        if getattr(own, "__module__", None) == __name__:
            return  # both names are one stream
        on = True

        def tapped(*arguments: Any, **named: Any) -> Any:
            result = original(*arguments, **named)
            if on and isinstance(text := arguments[0] if arguments else "", str):
                for listener in _listeners:
                    listener.hear(name, text)
            return result

        def undo() -> None:
            nonlocal on
            on = False
            if vars(stream).get(method) is tapped:  # else another wrapper still calls ours
                delattr(stream, method)
                if own:
                    setattr(stream, method, own)

        setattr(stream, method, tapped)
        _undo.append(undo)


def _forget_in_child() -> None:
    early.clear()
    for listener in list(_listeners):
        listener.close()


os.register_at_fork(after_in_child=_forget_in_child)
