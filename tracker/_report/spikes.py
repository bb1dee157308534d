"""Finds the places where a series jumps or stops being a number, which thinning must not blur."""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]
#: A jump is this many times the usual change nearby. Gaussian noise almost never gets there.
_JUMP = 10
_BLOCK = 1024
_SAMPLE_STRIDE = 31
#: Working on this many points at a time keeps them in the processor's cache.
_PIECE = 64 * _BLOCK


class Spikes:
    """Holds each jump as the index of the point before it, with its size."""

    def __init__(self, values: NDArray[np.float64]) -> None:
        places, sizes = [np.empty(0, np.intp)], [np.empty(0)]
        for start in range(0, len(values) - 1, _PIECE):
            found, size = _jumps(values[start : start + _PIECE + 1])
            places.append(found + start)
            sizes.append(size)
        self._places, self._sizes = np.concatenate(places), np.concatenate(sizes)

    def within(self, span: range, limit: int) -> Indices:
        """Returns the points on both sides of the largest jumps, so that a spike stays narrow."""
        first, end = self._places.searchsorted([span.start, span.stop - 1])
        places, sizes, most = self._places[first:end], self._sizes[first:end], limit // 2
        if len(places) > most:
            places = places[np.argpartition(-sizes, most)[:most]]
        return np.union1d(places, places + 1)


def _jumps(values: NDArray[np.float64]) -> tuple[Indices, NDArray[np.float64]]:
    count = len(values) - 1
    with np.errstate(all="ignore"):
        changes = np.abs(np.diff(values))
        if not np.isfinite(changes).all():
            finite = np.isfinite(values)
            changes[~np.isfinite(changes)] = 0
            changes[finite[1:] != finite[:-1]] = np.inf
        # A short last block is filled up with its own changes.
        last = changes[count - count % _BLOCK :]
        filled = (
            np.concatenate([changes, np.resize(last, -count % _BLOCK)]) if len(last) else changes
        )
        blocks = filled.reshape(-1, _BLOCK)
        sample = np.sort(blocks[:, ::_SAMPLE_STRIDE])
        usual = np.minimum(_JUMP * sample[:, [sample.shape[1] // 2]], np.finfo(np.float64).max)
    places = np.flatnonzero((blocks > usual).ravel()[:count])
    return places, changes[places]
