"""Cuts a dataset's epoch into updates that do not depend on the ranks or on ``accumulate``."""

from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils import data

from tracker._shared.resumable import PlannedPass
from tracker.data._fetching import Job
from tracker.data._indexed import JobPass, shuffled
from tracker.data._shares import part
from tracker.errors import UsageError
from tracker.training._recipe import Recipe


class MicroBatch(NamedTuple):
    """One rank's part of one update's batch, which is what a single forward pass sees."""

    #: The update within the epoch, from 0.
    update: int
    #: Where it begins in the epoch's order.
    start: int
    #: This is 0 if the batch has fewer samples than there are ranks. A dummy sample is loaded then.
    samples: int
    #: The samples of the whole update, over all micro-batches and ranks.
    total: int
    #: Whether the weights are updated after this micro-batch.
    last: bool
    #: Whether ``total`` is only the usual size, so that the ranks have to count their samples.
    estimated: bool = False


def check_dataset(name: str, dataset: Any) -> None:
    if isinstance(dataset, data.DataLoader):
        raise UsageError(f"{name} is a DataLoader; give its .dataset, and the recipe batches it")
    indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if isinstance(dataset, data.IterableDataset | str | bytes) or not indexed:
        raise UsageError(
            f"{name} is a {type(dataset).__name__}; give a dataset with __len__ and __getitem__"
            + ("" if isinstance(dataset, data.IterableDataset) else ", or an IterableDataset")
        )
    if isinstance(dataset, tuple) and all(isinstance(x, Tensor | np.ndarray) for x in dataset):
        raise UsageError(f"{name} is a tuple of arrays; give TensorDataset(inputs, targets)")
    if not len(dataset):
        raise UsageError(f"{name} has no samples; check where it is read from")


class _Pass(JobPass):
    """The batches that ``job`` names, from ``done`` on. Their count is all that a resume needs."""

    def __init__(self, job: Callable[[int], Job], length: int, done: int) -> None:
        self._job, self._indices, self.length = job, range(done, length), length

    def jobs(self) -> Iterator[Job]:
        return map(self._job, self._indices)


class Cut:
    """Owns one rank's part of each update. The order depends only on the seed, ``stream`` and epoch."""

    def __init__(self, size: int, recipe: Recipe, rank: int, world_size: int, stream: int) -> None:
        self._size, self._recipe = size, recipe
        self._rank, self._world_size, self._stream = rank, world_size, stream
        full, rest = divmod(size, recipe.batch_size)
        #: The updates in an epoch, and the micro-batches in each update but perhaps the last.
        self.updates = full + bool(rest and not recipe.drop_last)
        self.accumulate = self._micro_batches_in(recipe.batch_size)
        self.length = full * self.accumulate + (self.updates - full) * self._micro_batches_in(rest)

    def _micro_batches_in(self, samples: int) -> int:
        return min(self._recipe.accumulate, -(-samples // self._world_size))

    def micro_batch(self, index: int) -> MicroBatch:
        update, turn = divmod(index, self.accumulate)
        first = update * self._recipe.batch_size
        total = min(self._recipe.batch_size, self._size - first)
        count, world = self._micro_batches_in(total), self._world_size
        start, samples = part(total, count * world, turn * world + self._rank)
        return MicroBatch(
            update, first + start if samples else first, samples, total, turn == count - 1
        )

    def plan(self, epoch: int, done: int) -> PlannedPass:
        recipe, keys = self._recipe, (self._recipe.seed, self._stream, epoch)
        order = shuffled(self._size, keys if recipe.shuffle else None)

        def job(index: int) -> Job:
            start, samples = self.micro_batch(index)[1:3]
            # A checkpoint holds this process's generators, so only a worker's batches need seeds.
            seeds = (*keys, self._rank, index + 1) if recipe.workers else None
            return order[start : start + (samples or 1)], seeds, samples

        return _Pass(job, self.length, done)
