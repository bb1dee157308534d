"""Arranging arrays as the pictures and frames that ``Run`` takes."""

import io
import math
from typing import Any

import numpy as np
import PIL.Image

_MOST_COLUMNS = 8


def to_array(values: Any) -> Any:
    """Returns a copy on the host, which the script cannot change any more."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
    elif isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        values = [to_array(each) for each in values]
    return np.array(values)


def arranged(values: Any, axes: str, wanted: str) -> Any:
    """Reorders axes, such as from ``CHW`` to ``NHWC``, and adds those that are missing."""
    array, axes = to_array(values), axes.upper()
    if array.ndim != len(axes) or not set(axes) <= set(wanted):
        raise ValueError(f"the shape {array.shape} does not fit the format {axes!r}")
    missing = [axis for axis in wanted if axis not in axes]
    order = [*axes, *missing]
    return array.reshape(*array.shape, *[1] * len(missing)).transpose(
        list(map(order.index, wanted))
    )


def grid(batch: Any) -> Any:
    """Lays an NxHxWxC batch out as one picture, up to eight across, as TensorBoard does."""
    count, height, width, channels = batch.shape
    columns = min(count, _MOST_COLUMNS)
    rows = math.ceil(count / columns)
    cells = np.zeros((rows * columns, height, width, channels), batch.dtype)
    cells[:count] = batch
    laid_out = cells.reshape(rows, columns, height, width, channels).swapaxes(1, 2)
    return laid_out.reshape(rows * height, columns * width, channels)


def frames(values: Any, axes: str) -> list[Any]:
    """Returns a video's frames. A batch of videos plays side by side."""
    return [grid(batch) for batch in arranged(values, axes, "TNHWC")]


def drawn(figure: Any) -> Any:
    """Returns a matplotlib figure's pixels, so that it may be closed or drawn on again."""
    figure.savefig(png := io.BytesIO(), format="png")
    return PIL.Image.open(png).convert("RGB")
