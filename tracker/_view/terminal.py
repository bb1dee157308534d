"""Formats numbers, tables and JSON for a terminal or a pipe, with control characters escaped."""

import io
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Container, Iterable, Sequence
from typing import Any

import click
from pydantic_core import to_json

from tracker._record.summary import Summary
from tracker._shared.text import encodable, printable

_STATUS_COLOURS = {"running": "cyan", "finished": "green", "failed": "red", "killed": "yellow"}
_BEYOND_ASCII = re.compile(r"[^\x00-\x7e]+")
GAP = 2


def screen_width() -> int | None:
    """Returns the terminal's width, or None for a pipe, where nothing is cut to fit."""
    return max(20, shutil.get_terminal_size().columns) if sys.stdout.isatty() else None


def has_unicode() -> bool:
    return (sys.stdout.encoding or "").lower().startswith("utf")


def emit(lines: Iterable[str]) -> None:
    """Prints lines that are already safe. Styles are dropped for a pipe and under ``NO_COLOR``."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    click.echo("\n".join(lines), file=sys.stdout, color=False if plain else None)


def strict_json(data: Any, indent: int | None = None) -> str:
    """Writes JSON in ASCII, with NaN and the infinities as the strings that the log uses."""
    text = to_json(data, indent=indent, inf_nan_mode="strings").decode()
    if text.isascii() and "\x7f" not in text:
        return text
    return _BEYOND_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text)


def summary_data(label: str, summary: Summary) -> dict[str, Any]:
    """Returns a run's data for ``--json``."""
    return {"run": label} | dict(summary) | {"dir": encodable(str(summary.dir))}


def number(value: float) -> str:
    return f"{value:.5g}"


def duration(seconds: float) -> str:
    if not 0 <= seconds < 1e12:
        return "-"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def date_and_time(seconds: float | None) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)) if seconds else "-"
    except (ValueError, OverflowError, OSError):
        return "-"


def tag_list(tags: dict[str, str]) -> str:
    return ", ".join(f"{tag}={value}" if value else tag for tag, value in tags.items())


def heading(text: str) -> str:
    return click.style(printable(text), bold=True)


def cells(text: str) -> int:
    """Returns the width of the text on a screen."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def fit(text: str, width: int | None) -> str:
    """Escapes control characters, and cuts out the middle of a text that is too wide."""
    text = text if text.isprintable() else printable(text)
    if width is None or cells(text) <= width:
        return text
    mark = "…" if has_unicode() else "~"
    kept = min(len(text), max(0, width - 1))
    while kept and cells(cut := text[: kept - kept // 2] + text[len(text) - kept // 2 :]) >= width:
        kept -= 1
    return cut[: kept - kept // 2] + mark + cut[kept - kept // 2 :] if kept else mark


def table(
    rows: Sequence[Sequence[str]],
    *,
    right: Container[int] = (),
    header: bool = True,
    status: int | None = None,
    optional: int = 0,
) -> list[str]:
    """Aligns rows, with the columns in ``right`` flush right and the column ``status`` coloured.

    On a narrow screen the last ``optional`` columns are dropped, and then the widest text is cut.
    """
    # Rich's tables take half a second for each thousand rows.
    columns = [[fit(text, None) for text in column] for column in zip(*rows, strict=True)]
    widths = [max(map(cells, column)) for column in columns]
    if screen := screen_width():
        widths = _narrowed(widths, screen, optional, right)
    padded = []
    for index, (column, width) in enumerate(zip(columns, widths, strict=False)):
        texts = [fit(text, width) for text in column] if screen else column
        pads = [" " * (width - cells(text)) for text in texts]
        if index == status and screen:
            texts = [click.style(t, fg=_STATUS_COLOURS.get(t), reset=True) for t in texts[1:]]
            texts.insert(0, column[0][:width])
        pairs = zip(pads, texts, strict=True) if index in right else zip(texts, pads, strict=True)
        padded.append([left + rest for left, rest in pairs])
    lines = [(" " * GAP).join(line).rstrip() for line in zip(*padded, strict=True)]
    if header and lines:
        lines[0] = click.style(lines[0], bold=True)
    return lines


def _narrowed(widths: list[int], screen: int, optional: int, numeric: Container[int]) -> list[int]:
    def excess() -> int:
        return sum(widths) + GAP * (len(widths) - 1) - screen

    needed = len(widths) - optional
    widths = [min(width, screen if i < needed else 24) for i, width in enumerate(widths)]
    while excess() > 0 and len(widths) > needed:
        widths.pop()
    texts = [index for index in range(len(widths)) if index not in numeric]
    while excess() > 0 and texts and widths[widest := max(texts, key=widths.__getitem__)] > 8:
        widths[widest] -= 1
    return widths
