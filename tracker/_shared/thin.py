"""Downsamples a long series to a few points that draw the same picture."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray


def thin(
    values: NDArray[np.float64], limit: int, steps: NDArray[np.int64] | None = None
) -> NDArray[np.intp]:
    """Returns the sorted indices of at most ``limit`` (7 or more) points, with the first and last.

    The series is cut into equal buckets. Each keeps its lowest and highest finite value, and its
    first NaN, +inf and -inf. If ``steps`` are given, the buckets are equal in steps, so that
    thinning a growing series repeatedly does not thin its beginning more than its end.
    """
    count = len(values)
    if count <= limit:
        return np.arange(count)
    finite = bool(np.isfinite(values).all())
    non_finite = [] if finite else [np.isnan(values), values == np.inf, values == -np.inf]
    non_finite = [mask for mask in non_finite if mask.any()]
    buckets = max(1, (limit - 2) // (2 + len(non_finite)))
    cuts = np.linspace(0, count, buckets + 1)[1:-1].astype(np.intp)
    if steps is not None and steps[0] < steps[-1] and (steps[1:] >= steps[:-1]).all():
        marks = np.linspace(float(steps[0]), float(steps[-1]), buckets + 1)[1:-1]
        cuts = steps.searchsorted(marks)
    kept = [0, count - 1]
    for start, end in pairwise(sorted({0, *cuts.tolist(), count})):
        low = high = bucket = values[start:end]
        if not finite:
            usable = np.isfinite(bucket)
            low, high = np.where(usable, bucket, np.inf), np.where(usable, bucket, -np.inf)
            masks = (mask[start:end] for mask in non_finite)
            kept += [start + int(mask.argmax()) for mask in masks if mask.any()]
        kept += [start + int(low.argmin()), start + int(high.argmax())]
    return np.array(sorted(set(kept)), dtype=np.intp)
