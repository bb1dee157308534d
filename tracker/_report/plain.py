"""Shortens and escapes a run's text and data for the page."""

import base64
import gzip
import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import pydantic_core

from tracker._shared.text import encodable, printable
from tracker._view.configs import setting

_Item = TypeVar("_Item")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")


def to_json(data: object) -> bytes:
    """Writes NaN and the infinities as the strings that JavaScript's ``Number`` reads."""
    return pydantic_core.to_json(data, inf_nan_mode="strings")


def packed(data: object) -> str:
    """Compresses data into text that an HTML file can hold."""
    return base64.b64encode(gzip.compress(to_json(data), compresslevel=5, mtime=0)).decode()


def digest(text: str) -> str:
    return hashlib.sha256(encodable(text).encode()).hexdigest()[:12]


def line(text: str, limit: int = 300) -> str:
    """Makes one line of bounded length. It keeps both ends, since names often differ at the end."""
    return printable(_cut(text, limit))


def paragraph(text: str, limit: int = 2000) -> str:
    return "\n".join(map(printable, encodable(_cut(text, limit)).expandtabs(4).splitlines()))


def lines_of(text: str) -> str:
    """Keeps a text's lines and tabs, drops terminal colours, and escapes other control characters."""
    lines = encodable(_COLOUR_CODE.sub("", text)).replace("\r\n", "\n").split("\n")
    return "\n".join("\t".join(map(printable, each.split("\t"))) for each in lines)


def _cut(text: str, limit: int) -> str:
    """The digest keeps two texts apart that differ only in what is cut out."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} …{digest(text)[:6]}… {text[-limit // 2 :]}"


def settings(values: Iterable[tuple[str, Any]], limit: int = 300) -> dict[str, str]:
    return {line(key): line(setting(value), limit) for key, value in values}


def evenly_spaced(items: Sequence[_Item], limit: int) -> list[_Item]:
    """Picks at most ``limit`` evenly spread items, with the last and, if there is room, the first."""
    if len(items) <= limit:
        return list(items)
    last = len(items) - 1
    return [items[last - i * last // max(1, limit - 1)] for i in reversed(range(limit))]
