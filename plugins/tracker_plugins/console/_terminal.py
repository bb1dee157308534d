"""Live progress bars, pinned to the bottom rows of a terminal.

The rows above the bars are made the terminal's scrolling region, so whatever the user's code, a C
library or another process prints scrolls there unchanged, and no stream has to be intercepted.
rich's ``Live`` sees only what passes through ``sys.stdout`` and ``sys.stderr``, and erases the rest.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TextIO

from tracker_plugins.console._display import write
from tracker_plugins.console._text import Row

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_NEXT_LINE = "\x1b[E"
_DOWN = "\x1bD"  # unlike a newline, it keeps the column
#: Makes the full screen scroll again. Changing the region moves the cursor, so it is put back.
_RELEASE = f"{_SAVE_CURSOR}\x1b[r{_RESTORE_CURSOR}"
_ERASE_BELOW = f"{_DOWN}{_SAVE_CURSOR}\r\x1b[J{_RESTORE_CURSOR}\x1b[A"
_BAR_WIDTH = 24
_GAP = "  "
_DEFAULT_WIDTH = 120


class Terminal:
    """Owns the bottom rows of the screen, from a call of ``show`` until the next ``print_line``."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._showing = False

    def show(self, rows: Sequence[Row]) -> None:
        width, height = self._size()
        lines = _render(rows, self._stream, width - 1)[: max(height - 2, 1) if height else None]
        make_room = f"{_DOWN * len(lines)}\x1b[{len(lines)}A"
        free = height - len(lines)
        bars = f"\x1b[{free + 1};1H{_NEXT_LINE.join(lines)}\x1b[1;{free}r"
        if free < 2:  # the height is unknown or tiny, so the bars go right under the cursor
            bars = _NEXT_LINE + _NEXT_LINE.join(lines)
        self._replace_bars(make_room + _SAVE_CURSOR + bars + _RESTORE_CURSOR, showing=True)

    def print_line(self, line: str) -> None:
        self._replace_bars(_wrapped(line, self._size()[0]) + "\n")

    def close(self) -> None:
        self._replace_bars("")

    def _replace_bars(self, text: str, *, showing: bool = False) -> None:
        """Makes a single write, so that no other output can land while the cursor is away."""
        removal, self._showing = _RELEASE + _ERASE_BELOW if self._showing else "", showing
        with suppress(OSError, ValueError):  # the terminal was closed
            write(self._stream, removal + text)

    def _size(self) -> tuple[int, int]:
        with suppress(OSError, ValueError):
            width, height = os.get_terminal_size(self._stream.fileno())
            return width or _DEFAULT_WIDTH, height
        return _DEFAULT_WIDTH, 0


def _render(rows: Sequence[Row], stream: TextIO, width: int) -> list[str]:
    from rich.console import Console

    console = Console(file=stream, force_terminal=True, force_jupyter=False, width=width)
    with console.capture() as capture:
        for row in rows:
            for line in _lay_out(row, console, width):
                console.print(line, no_wrap=True, overflow="ellipsis")
    return capture.get().splitlines()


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
    """Breaks a line between its fields, rather than in the middle of a number."""
    first, *fields = line.split(_GAP)
    lines = [first]
    for field in fields:
        if len(lines[-1] + _GAP + field) >= width:
            lines.append("")
        lines[-1] += _GAP + field
    return "\n".join(lines)
