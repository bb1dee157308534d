"""Writes text and tables as the Markdown that TensorBoard renders, so that users' text stays text."""

import re
from typing import Any

_MOST_ROWS, _MOST_COLUMNS, _MOST_CHARACTERS = 200, 50, 2000


def markdown_text(text: str) -> str:
    """An indented block is shown as it is."""
    return "\n".join(f"    {line}" for line in re.split(r"\r\n|\r|\n", text))


def markdown_table(table: Any) -> str:
    try:
        columns, data = table["columns"], table["data"]
        rows = [list(map(_cell, row[:_MOST_COLUMNS])) for row in (columns, *data[:_MOST_ROWS])]
    except (LookupError, TypeError):
        raise ValueError("its file is not a table") from None
    rows.insert(1, ["---"] * len(rows[0]))
    cut = len(data) > _MOST_ROWS or len(columns) > _MOST_COLUMNS
    note = f"\n\nThis is a part of {len(data):,} rows and {len(columns):,} columns." if cut else ""
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) + note


def _cell(value: Any) -> str:
    text = "" if value is None else "(image)" if isinstance(value, dict) else str(value)
    text = text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "…"
    escaped = re.sub(r"[!-+/:-@\[-`{-~]", lambda sign: f"&#{ord(sign[0])};", text)
    return re.sub(r"\r\n|\r|\n", "<br>", escaped)
