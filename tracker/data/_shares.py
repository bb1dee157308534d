"""Cuts samples into batches, so that the ranks get equally many and no sample is repeated."""

import os
from typing import NamedTuple

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray


class Share(NamedTuple):
    """Which of how many parts of the data a process takes."""

    rank: int = 0
    size: int = 1

    @classmethod
    def of_process(cls) -> "Share":
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        if "RANK" in os.environ:
            return cls(int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1)))
        return cls()


def part(total: int, parts: int, index: int) -> tuple[int, int]:
    """Returns the start and size of one of near-equal parts. The first parts are the larger ones."""
    size, remainder = divmod(total, parts)
    return index * size + min(index, remainder), size + (index < remainder)


def batch_sizes(samples: int, batch_size: int, ranks: int, drop_last: bool) -> NDArray[np.int64]:
    """Returns the size of each batch, in the order in which they are dealt to the ranks."""
    rounds, rest = divmod(samples, batch_size * ranks)
    last = [] if drop_last else [part(rest, ranks, rank)[1] for rank in range(min(rest, ranks))]
    sizes = np.concatenate([np.full(rounds * ranks, batch_size), np.array(last, np.int64)])
    return evened(sizes, ranks)


def evened(sizes: NDArray[np.int64], ranks: int) -> NDArray[np.int64]:
    """Halves late, large batches until each rank has as many, if there are enough samples."""
    missing = -len(sizes) % ranks
    if sizes.sum() < len(sizes) + missing:
        return sizes
    for _ in range(missing):
        at = len(sizes) - 1 - int(sizes[::-1].argmax())
        half = sizes[at] // 2
        sizes = np.concatenate([sizes[:at], [sizes[at] - half, half], sizes[at + 1 :]])
    return sizes
