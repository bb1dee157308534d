"""Turning whatever holds a picture, or a batch of them, into 8-bit pixels."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL.Image

from tracker.errors import UsageError

#: Floats may overshoot a range by this share of it, as a model's outputs do, and are then clipped.
_OVERSHOOT = 0.25
_FLOAT_RANGES = ((0, 1), (-1, 1), (0, 255))


def to_pil(name: str, picture: Any, warn: Callable[[str], object]) -> PIL.Image.Image:
    """``warn`` is told if the values had to be scaled by a guess."""
    if batch := _pictures_in(picture):
        return _grid([to_pil(name, each, warn) for each in batch])
    if not hasattr(picture, "savefig") and hasattr(getattr(picture, "figure", None), "savefig"):
        picture = picture.figure  # seaborn and pandas return the axes that they drew on
    if hasattr(picture, "savefig"):
        picture.savefig(png := io.BytesIO(), format="png")
        picture = PIL.Image.open(png)
    if not isinstance(picture, PIL.Image.Image) or picture.mode.startswith(("I", "F")):
        picture = PIL.Image.fromarray(to_bytes(name, pixels(name, picture), warn))
    if picture.mode not in ("L", "RGB", "RGBA"):
        picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    result: PIL.Image.Image = picture
    return result


def _pictures_in(value: Any) -> list[Any]:
    """Returns the pictures of a batch or a list, and nothing for a single picture."""
    if isinstance(value, list | tuple):
        whole = all(isinstance(v, PIL.Image.Image) or getattr(v, "ndim", 0) > 1 for v in value)
        return list(value) if whole else []
    shape = tuple(getattr(value, "shape", ()))
    grey = len(shape) == 3 and not {shape[0], shape[2]} & {1, 3, 4}
    return list(value) if grey or (len(shape) == 4 and shape[0] > 1) else []


def _grid(pictures: list[PIL.Image.Image]) -> PIL.Image.Image:
    """Lays the pictures out in rows of eight, with two pixels between them."""
    columns, gap = min(len(pictures), 8), 2
    width, height = (max(each.size[axis] for each in pictures) + gap for axis in (0, 1))
    size = columns * width - gap, -(-len(pictures) // columns) * height - gap
    grid = PIL.Image.new(max((each.mode for each in pictures), key=len), size)
    for index, each in enumerate(pictures):
        grid.paste(each, (index % columns * width, index // columns * height))
    return grid


def pixels(name: str, picture: Any) -> Any:
    """Returns an array of the shape HxW or HxWxC."""
    if is_tensor := hasattr(picture, "detach"):
        picture = picture.detach().to_dense().cpu()
        picture = (picture.float() if picture.is_floating_point() else picture).numpy()
    try:
        array = np.asarray(picture)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"image {name!r} is not an array ({error}); give one picture") from None
    while array.ndim > 3 and len(array) == 1:
        array = array[0]
    if array.ndim == 3:
        first, last = (array.shape[axis] in (1, 3, 4) for axis in (0, 2))
        if first and (is_tensor or not last):
            array = array.transpose(1, 2, 0)
        if array.shape[2] == 1:
            array = array[..., 0]
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if not shaped or not array.size or array.dtype.kind not in "biuf":
        raise UsageError(
            f"image {name!r} has shape {array.shape} and type {array.dtype}; give one picture as "
            "HxW, CxHxW or HxWxC with 1, 3 or 4 channels, a PIL image or a matplotlib figure"
        )
    return array


def to_bytes(name: str, array: Any, warn: Callable[[str], object]) -> Any:
    values = array.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    if array.dtype.kind in "fb":
        slack = [(a, b, (b - a) * _OVERSHOOT if b == 1 else 0) for a, b in _FLOAT_RANGES]
        fitting = [(a, b) for a, b, more in slack if a - more <= low and high <= b + more]
        usual = (0, 1)
    else:
        usual = (0, 65535) if (array.dtype.kind, array.itemsize) == ("u", 2) else (0, 255)
        fitting = [usual] if usual[0] <= low and high <= usual[1] else []
        if usual[1] > 255 >= high:  # a 16-bit array may hold bytes
            fitting = [usual := (0, 255)]
    black, white = fitting[0] if fitting else (low, high)
    if (black, white) != usual:
        warn(
            f"image {name!r} has values from {low:g} to {high:g}, so {black:g} is shown as black and "
            f"{white:g} as white; to choose the scale, give floats from 0 to 1"
        )
    scaled = np.nan_to_num((values - black) / ((white - black) or 1))
    return np.rint(scaled.clip(0, 1) * 255).astype(np.uint8)
