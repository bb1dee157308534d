"""Reads the files that a run's events name. Each function yields ever smaller forms of one."""

import base64
import io
import json
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import PIL.Image

from tracker._remote.fetching import fetch_file
from tracker._report.parts import Content, as_json
from tracker._report.plain import line, lines_of
from tracker._shared.files import inside
from tracker.errors import LogError

#: Up to this many bytes a picture stays exact. Beyond it, WebP is several times smaller.
_EXACT_BYTES = 24_000
_SIDES = (2048, 640, 256)
_MOST_ROWS = 10_000
_LARGEST_FILE = 2**28
#: A browser saves this type, and never shows or runs it.
DOWNLOAD = "application/octet-stream"
#: A browser plays these types and runs none of them.
_CLIPS = {
    ".wav": "audio/wav",
    ".mp3": "audio/mpeg",
    ".flac": "audio/flac",
    ".ogg": "audio/ogg",
    ".gif": "image/gif",
    ".mp4": "video/mp4",
    ".webm": "video/webm",
}


def is_gif(relative: str) -> bool:
    return relative.lower().endswith(".gif")


def picture(run_dir: Path, relative: str) -> Iterator[Content]:
    """Decodes a picture and encodes it again, so that nothing but pixels reaches the page."""
    image = _decoded(io.BytesIO(_read(run_dir, relative)), relative)
    for side in _SIDES:
        if side == _SIDES[0] or max(image.size) > side:
            image.thumbnail((side, side))
            yield _encoded(image)


def clip(run_dir: Path, relative: str) -> Iterator[Content]:
    if not (kind := _CLIPS.get(PurePosixPath(relative).suffix.lower())):
        raise LogError(f"cannot play {relative}: it is none of {', '.join(_CLIPS)}")
    yield Content(kind, _read(run_dir, relative))


def table(run_dir: Path, relative: str) -> Iterator[Content]:
    try:
        logged = json.loads(_read(run_dir, relative))
        columns, rows = [line(name) for name in logged["columns"]], logged["data"]
        cells = [[_cell(value, relative) for value in row] for row in rows[:_MOST_ROWS]]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise LogError(f"cannot show the table {relative}: the file is damaged") from None
    for halvings in range(len(cells).bit_length() or 1):
        yield as_json(columns=columns, rows=cells[: len(cells) >> halvings], total=len(rows))


def stored(run_dir: Path, relative: str) -> Path:
    """Returns the path of a file that is in the run."""
    path = inside(run_dir, relative)
    fetch_file(run_dir, relative)
    if not path.is_file():
        raise LogError(f"cannot show {relative}: the run has no such file")
    return path


def data_url(content: Content) -> str:
    return f"data:{content.media_type};base64,{base64.b64encode(content.data).decode()}"


def _cell(value: Any, relative: str) -> Any:
    if isinstance(value, dict) and "png" in value:
        image = _decoded(io.BytesIO(base64.b64decode(value["png"])), relative)
        return {"url": data_url(_encoded(image))}
    # JavaScript would round a whole number beyond 53 bits, so that travels as text.
    if value is None or isinstance(value, float) or (type(value) is int and abs(value) < 2**53):
        return value
    return lines_of(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _read(run_dir: Path, relative: str) -> bytes:
    path = stored(run_dir, relative)
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise LogError(f"cannot show {relative}: it is over 256 MiB; open the file itself")
        return path.read_bytes()
    except OSError as error:
        raise LogError(f"cannot show {relative}: {error.strerror}") from None


def _decoded(file: BinaryIO, relative: str) -> PIL.Image.Image:
    try:
        with warnings.catch_warnings(action="error", category=PIL.Image.DecompressionBombWarning):
            source = PIL.Image.open(file, formats=["PNG"])
        with source:
            image = source.convert("RGBA" if source.has_transparency_data else "RGB")
    except Exception:  # Pillow has no one type for a damaged file
        raise LogError(f"cannot show {relative}: it is not a PNG of a usable size") from None
    image.info.clear()
    return image


def _encoded(image: PIL.Image.Image) -> Content:
    image.save(encoded := io.BytesIO(), "PNG")
    if encoded.tell() <= _EXACT_BYTES:
        return Content("image/png", encoded.getvalue())
    image.save(encoded := io.BytesIO(), "WEBP", quality=85)
    return Content("image/webp", encoded.getvalue())
