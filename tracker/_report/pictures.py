"""Decodes a run's pictures and encodes them again, so that nothing but pixels reaches the page."""

import io
import warnings
from pathlib import Path

import PIL.Image

from tracker._remote.fetching import fetch_file
from tracker._shared.files import inside
from tracker.errors import LogError

#: Up to this many bytes a picture stays exact. Beyond it, WebP is several times smaller.
_EXACT_BYTES = 24_000


def picture(run_dir: Path, relative: str, side: int) -> tuple[str, bytes]:
    """Returns the media type and bytes of a picture, scaled down to at most ``side`` pixels."""
    path = inside(run_dir, relative)
    fetch_file(run_dir, relative)
    try:
        with warnings.catch_warnings(action="error", category=PIL.Image.DecompressionBombWarning):
            source = PIL.Image.open(path, formats=["PNG"])
        with source:
            image = source.convert("RGBA" if source.has_transparency_data else "RGB")
    except Exception as error:  # Pillow has no one type for a damaged file
        reason = getattr(error, "strerror", None) or "it is not a PNG of a usable size"
        raise LogError(f"cannot show the image {relative}: {reason}") from None
    image.info.clear()
    image.thumbnail((side, side))
    image.save(encoded := io.BytesIO(), "PNG")
    if encoded.tell() <= _EXACT_BYTES:
        return "image/png", encoded.getvalue()
    image.save(encoded := io.BytesIO(), "WEBP", quality=85)
    return "image/webp", encoded.getvalue()
