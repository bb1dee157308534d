"""Live bars on a terminal.

The bars are drawn below the cursor, which stays on an empty line above them. So we never erase
upwards, and no text is lost, even that of a C library or a child process. rich's ``Live`` would
erase such text, and would reformat the user's own prints.
"""

import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TextIO

from tracker_plugins.console._display import is_terminal, write
from tracker_plugins.console._text import Row

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

_ERASE_BELOW = "\x1b[J"
_BAR_WIDTH = 24
_GAP = "  "


class _Shared:
    """Stands in for ``sys.stdout`` or ``sys.stderr``, to move the bars out of a print's way."""

    def __init__(self, stream: TextIO, terminal: "Terminal") -> None:
        self.wrapped = stream
        self._terminal = terminal

    def write(self, text: str) -> int:
        return self._terminal.pass_through(self.wrapped, text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)


class Terminal:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream.wrapped if isinstance(stream, _Shared) else stream
        self._console: Console | None = None
        self._bars = ""
        self._drawn = False
        self._in_mid_line = False
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._stand_ins = {
            name: _Shared(getattr(sys, name), self)
            for name in ("stdout", "stderr")
            if is_terminal(getattr(sys, name))
        }
        for name, stand_in in self._stand_ins.items():
            setattr(sys, name, stand_in)

    def show(self, rows: Sequence[Row]) -> None:
        bars = self._render(rows)
        with self._lock:
            self._bars = bars
            self._draw()

    def say(self, line: str) -> None:
        with self._lock:
            start = "\n" if self._in_mid_line else _ERASE_BELOW if self._drawn else ""
            self._bars, self._drawn, self._in_mid_line = "", False, False
            write(self._stream, f"{start}{line}\n")

    def close(self) -> None:
        for name, stand_in in self._stand_ins.items():
            if getattr(sys, name) is stand_in:
                setattr(sys, name, stand_in.wrapped)

    def pass_through(self, stream: TextIO, text: str) -> int:
        if not text or os.getpid() != self._pid:  # a forked child may have copied a held lock
            return stream.write(text)
        with self._lock:
            if self._drawn:
                self._drawn = False
                with suppress(OSError):
                    write(self._stream, _ERASE_BELOW)
            written = stream.write(text)
            self._in_mid_line = not text.endswith("\n")
            with suppress(OSError):
                self._draw()
        return written

    def _draw(self) -> None:
        if self._bars and not self._in_mid_line:
            self._drawn = True
            write(self._stream, self._bars)

    def _render(self, rows: Sequence[Row]) -> str:
        from rich.console import Console

        if self._console is None:
            self._console = Console(file=self._stream, force_terminal=True, force_jupyter=False)
        console = self._console
        width, height = console.size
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
