"""Live bars on a terminal.

The bars are drawn below the cursor, which stays on an empty line above them. So we never erase
upwards, and no text is lost, even that of a C library or a child process. rich's ``Live`` would
erase such text, and would reformat the user's own prints.
"""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, TextIO

from tracker_plugins.console._display import is_terminal, write
from tracker_plugins.console._text import Row

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

_ERASE_BELOW = "\x1b[J"
_BAR_WIDTH = 24
_GAP = "  "
_USUAL_SIZE = os.terminal_size((120, 24))


class Terminal:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._console: Console | None = None
        self._bars = ""
        self._drawn = self._in_mid_line = self._writing = False
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._hooks: list[tuple[TextIO, partial[int]]] = []
        # Replacing sys.stdout would miss those who hold the stream already, as log handlers do.
        for shared in filter(is_terminal, {sys.stdout, sys.stderr}):
            with suppress(TypeError):
                hook = vars(shared)["write"] = partial(self._pass_through, shared.write)
                self._hooks.append((shared, hook))

    def show(self, rows: Sequence[Row]) -> None:
        bars = self._render(rows)
        with self._lock:
            self._bars = bars
            self._draw()

    def say(self, line: str) -> None:
        with self._lock:
            start = "\n" if self._in_mid_line else _ERASE_BELOW if self._drawn else ""
            self._bars, self._drawn, self._in_mid_line = "", False, False
            self._write(f"{start}{_wrapped(line, self._size().columns)}\n")

    def close(self) -> None:
        for shared, hook in self._hooks:
            if vars(shared).get("write") is hook:
                vars(shared)["write"] = hook.args[0]

    def _pass_through(self, original: Callable[[str], int], text: str) -> int:
        """Moves the bars out of the way of someone else's text."""
        if not text or os.getpid() != self._pid:  # a forked child may have copied a held lock
            return original(text)
        with self._lock:
            if self._writing:
                return original(text)
            if self._drawn:
                self._drawn = False
                self._write(_ERASE_BELOW)
            written = original(text)
            self._in_mid_line = not text.endswith("\n")
            self._draw()
        return written

    def _draw(self) -> None:
        if self._bars and not self._in_mid_line:
            self._drawn = True
            self._write(self._bars)

    def _write(self, text: str) -> None:
        self._writing = True
        try:
            with suppress(OSError, ValueError):  # the terminal has gone
                write(self._stream, text)
        finally:
            self._writing = False

    def _size(self) -> os.terminal_size:
        with suppress(OSError, ValueError):
            if all(size := os.get_terminal_size(self._stream.fileno())):
                return size
        return _USUAL_SIZE

    def _render(self, rows: Sequence[Row]) -> str:
        from rich.console import Console

        if self._console is None:
            self._console = Console(file=self._stream, force_terminal=True, force_jupyter=False)
        console = self._console
        console.size = width, height = self._size()
        lines = [line for row in rows for line in _lay_out(row, console, width - 1)]
        del lines[max(height - 2, 1) :]
        with console.capture() as capture:
            for line in lines:
                console.print(line, no_wrap=True, overflow="ellipsis", width=width - 1)
        return f"{_ERASE_BELOW}\n{capture.get()[:-1]}\x1b[{len(lines)}A\r"


def _lay_out(row: Row, console: "Console", width: int) -> list["Text"]:
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    head = Text.assemble((row.title, "bold"))
    if row.done is not None:
        bar = ProgressBar(total=1, completed=row.done, width=_BAR_WIDTH)
        drawn = Text.assemble(*((part.text, part.style or "") for part in console.render(bar)))
        drawn.align("left", _BAR_WIDTH)
        head = Text.assemble(head, _GAP, drawn)
    lines = [head]
    for fields, style in ((row.times, ""), (row.values, "cyan")):
        for index, field in enumerate(Text(text, style) for text in fields):
            full = lines[-1].cell_len + len(_GAP) + field.cell_len > width
            if full or (fields is row.values and index == 0):
                lines.append(Text())
            lines[-1].append(_GAP).append(field)
    return lines


def _wrapped(line: str, width: int) -> str:
    """Broken between fields, rather than in the middle of a number."""
    first, *fields = line.split(_GAP)
    lines = [first]
    for field in fields:
        if len(lines[-1] + _GAP + field) >= width:
            lines.append("")
        lines[-1] += _GAP + field
    return "\n".join(lines)
