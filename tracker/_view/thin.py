"""Choosing few points of a long series that draw the same picture."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray


def thin(
    values: NDArray[np.float64], limit: int, steps: NDArray[np.int64] | None = None
) -> NDArray[np.intp]:
    """The rising indices of at most ``limit`` points (7 or more), the first and last among them.

    The series is cut into equal stretches. Each keeps its least and greatest finite value, and its
    first NaN, first +inf and first -inf. Stretches are equal in ``steps`` if those are given, so
    that a growing series can be thinned again and again without wearing its beginning away.
    """
    count = len(values)
    if count <= limit:
        return np.arange(count)
    finite = bool(np.isfinite(values).all())
    odd = [] if finite else [np.isnan(values), values == np.inf, values == -np.inf]
    odd = [mask for mask in odd if mask.any()]
    stretches = max(1, (limit - 2) // (2 + len(odd)))
    cuts = np.linspace(0, count, stretches + 1)[1:-1].astype(np.intp)
    if steps is not None and steps[0] < steps[-1] and (steps[1:] >= steps[:-1]).all():
        marks = np.linspace(float(steps[0]), float(steps[-1]), stretches + 1)[1:-1]
        cuts = steps.searchsorted(marks)
    kept = [0, count - 1]
    for start, end in pairwise(sorted({0, *cuts.tolist(), count})):
        low = high = stretch = values[start:end]
        if not finite:
            usable = np.isfinite(stretch)
            low, high = np.where(usable, stretch, np.inf), np.where(usable, stretch, -np.inf)
            masks = (mask[start:end] for mask in odd)
            kept += [start + int(mask.argmax()) for mask in masks if mask.any()]
        kept += [start + int(low.argmin()), start + int(high.argmax())]
    return np.array(sorted(set(kept)), dtype=np.intp)
