"""Decodes image files of any size and colour mode, and reports those that cannot be decoded."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from torch.utils.data import Dataset

from tracker.errors import UsageError
from tracker.training._config._folder_scan import Picture

_MOST_NAMED = 5
_PAGES = "only the first page is used; save each page as a file of its own"
_DARK = "16-bit values stay below 4096 and come out nearly black; for 12 bits set range: [0, 4095]"
_CLIPPED = "most values are outside the range, and are cut to it"

#: The values of a 16-bit, 32-bit or float image that become 0 and 1.
Range = tuple[float, float] | None


class ImageFiles(Dataset[tuple[torch.Tensor, int]]):
    """A dataset of image files, which it decodes on demand to squares with values from 0 to 1."""

    def __init__(self, pictures: list[Picture], size: int, channels: int, span: Range) -> None:
        self.paths = self.source_files = [picture.path for picture in pictures]
        self.targets = [picture.label for picture in pictures]
        self._size, self._channels, self._span = size, channels, span

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path = self.paths[index]
        try:
            pixels, _ = _decode(path, self._size, self._channels, self._span)
        except Exception as error:  # decoders raise all sorts
            raise UsageError(f"{_unreadable(path, error)}; {_advice(error, 'it')}") from None
        return pixels, self.targets[index]


class _OutOfRangeError(ValueError):
    pass


def check_images(paths: Sequence[str], span: Range) -> list[str]:
    """Decodes every file, so that a bad one stops the run at once, and returns any warnings."""

    def examine(path: str) -> list[str] | Exception:
        try:
            return _decode(path, 1, 1, span)[1]
        except Exception as error:
            return error.with_traceback(None)  # which would keep the pixels alive

    faults: list[tuple[str, Exception]] = []
    paths_by_warning: dict[str, list[str]] = {}
    with ThreadPoolExecutor() as pool:
        for path, found in zip(paths, pool.map(examine, paths), strict=True):
            if isinstance(found, Exception):
                faults.append((path, found))
            else:
                for warning in found:
                    paths_by_warning.setdefault(warning, []).append(path)
    if faults:
        named = [_unreadable(*fault) for fault in faults[:_MOST_NAMED]]
        more = f"; and {len(faults) - _MOST_NAMED} more" if len(faults) > _MOST_NAMED else ""
        them = "it" if len(faults) == 1 else "them"
        advice = dict.fromkeys(_advice(error, them) for _, error in faults)
        raise UsageError(f"{'; '.join(named)}{more}; {', or '.join(advice)}")
    return [
        f"in {first}{f' and {len(others)} more' if others else ''}, {warning}"
        for warning, (first, *others) in paths_by_warning.items()
    ]


def _advice(error: Exception, them: str) -> str:
    if isinstance(error, _OutOfRangeError):
        return "set range: [low, high] to the values that should be black and white"
    return f"replace or remove {them}"


def _unreadable(path: str, error: Exception) -> str:
    cause = "it is not in a known format" if isinstance(error, UnidentifiedImageError) else error
    return f"cannot read the image {path} ({cause})"


def _decode(path: str, size: int, channels: int, span: Range) -> tuple[torch.Tensor, list[str]]:
    """Returns the pixels, and warnings if they may not show all that the file holds."""
    with Image.open(path) as opened:
        # A camera's MPO file is one photo with its previews.
        paged = opened.format != "MPO" and getattr(opened, "is_animated", False)
        opened.draft(None, (2 * size, 2 * size))  # a JPEG decodes much faster at a lower scale
        image = ImageOps.exif_transpose(opened)
    warnings = [_PAGES] if paged else []
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion to 8 bits clips rather than scales.
        full, values = 1, np.asarray(image, np.float32)
        low, high = span or (0, 1 if image.mode == "F" else 65535)
        warnings += _check_values(values, low, high, chosen=span is not None)
        image = Image.fromarray(((values - low) / (high - low)).clip(0, 1))
    else:
        full = 255
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB").convert("RGB" if channels == 3 else "L")
    image = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
    pixels = torch.from_numpy(np.atleast_3d(np.asarray(image, np.float32)) / np.float32(full))
    return pixels.clamp_(0, 1).permute(2, 0, 1).expand(channels, -1, -1).contiguous(), warnings


def _check_values(
    values: NDArray[np.float32], low: float, high: float, *, chosen: bool
) -> list[str]:
    if not np.isfinite(values).all():
        raise ValueError("it has NaN or inf pixels")
    outside = np.mean((values < low) | (values > high))
    # A chosen range may be a window, which in a CT slice rightly leaves out all the air.
    if outside == 1 or (outside > 0.5 and not chosen):
        raise _OutOfRangeError(
            f"its values run from {values.min():g} to {values.max():g}, "
            f"mostly outside {low:g} to {high:g}"
        )
    if outside > 0.5:
        return [_CLIPPED]
    return [_DARK] if not chosen and high > 1 and 0 < values.max() < 4096 else []
