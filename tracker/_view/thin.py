"""Choosing few points of a long series that draw the same picture."""

import numpy as np
from numpy.typing import NDArray


def thin(values: NDArray[np.float64], limit: int) -> NDArray[np.intp]:
    """The rising indices of at most ``limit`` points (7 or more), the first and last among them.

    The series is cut into equal stretches. Each keeps its least and greatest finite value, and its
    first NaN, first +inf and first -inf.
    """
    count = len(values)
    if count <= limit:
        return np.arange(count)
    finite = bool(np.isfinite(values).all())
    odd = [] if finite else [np.isnan(values), values == np.inf, values == -np.inf]
    odd = [mask for mask in odd if mask.any()]
    stretches = max(1, (limit - 2) // (2 + len(odd)))
    width = -(-count // stretches)
    kept = [0, count - 1]
    for start in range(0, count, width):
        low = high = stretch = values[start : start + width]
        if not finite:
            usable = np.isfinite(stretch)
            low, high = np.where(usable, stretch, np.inf), np.where(usable, stretch, -np.inf)
            masks = (mask[start : start + width] for mask in odd)
            kept += [start + int(mask.argmax()) for mask in masks if mask.any()]
        kept += [start + int(low.argmin()), start + int(high.argmax())]
    return np.array(sorted(set(kept)), dtype=np.intp)
