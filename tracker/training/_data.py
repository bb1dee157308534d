"""Cuts a dataset into each rank's batches, with no sample repeated, dropped or loaded needlessly."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from tracker._shared.resumable import PlannedPass
from tracker.data import DataLoader
from tracker.data._fetching import Fetcher, Job, Loaded
from tracker.data._indexed import JobPass, shuffled
from tracker.data._shares import part
from tracker.errors import UsageError
from tracker.training._labels import check_labels
from tracker.training._recipe import Recipe

_MOST_LABELS = 2**22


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


class CountingLoader(DataLoader[Any]):
    """Owns the sample counts of its latest batches, since a batch itself can be anything."""

    def __iter__(self) -> Any:
        self._latest: deque[Loaded] = deque(maxlen=2)  # run.steps may be one batch ahead
        return map(self._note, self._loaded())

    def _note(self, loaded: Loaded) -> Any:
        self._latest.append(loaded)
        return loaded[0]

    def samples_in(self, batch: Any) -> int:
        """This is 0 for a dummy."""
        return next(samples for each, samples in reversed(self._latest) if each is batch)


class _Loader(CountingLoader):
    """Loads one pass that ``Batches`` has cut."""

    def __init__(
        self, dataset: Any, recipe: Recipe, job: Callable[[int], Job], length: int
    ) -> None:
        workers = min(recipe.workers, length)
        super().__init__(dataset, sampler=(), num_workers=workers, collate_fn=recipe.collate)
        self.pin_memory = workers > 0 and not self._fetcher.sliced and torch.cuda.is_initialized()
        self._job, self._length = job, length

    def __len__(self) -> int:
        return self._length

    def _pass(
        self, numbers: tuple[int, int], alone: bool, done: int = 0, saved: Any = None
    ) -> PlannedPass:
        return _Pass(self._job, self._length, done)


class Batches:
    """Owns one rank's view of a dataset. The order depends only on the seed, ``stream`` and epoch."""

    def __init__(
        self, dataset: Any, recipe: Recipe, rank: int = 0, world_size: int = 1, *, stream: int = 0
    ) -> None:
        self._dataset = self.ordered_dataset = dataset
        self._recipe, self._rank, self._world_size, self._stream = recipe, rank, world_size, stream
        self._size = len(dataset)
        full, rest = divmod(self._size, recipe.batch_size)
        #: The updates in an epoch, and the micro-batches in each update but perhaps the last.
        self.updates = full + bool(rest and not recipe.drop_last)
        self.accumulate = self._micro_batches_in(recipe.batch_size)
        self._length = full * self.accumulate + (self.updates - full) * self._micro_batches_in(rest)

    def __len__(self) -> int:
        return self._length

    def check_labels(self, name: str, logits: torch.Size, batch: Any = None) -> None:
        """Checks the labels that can be had without loading samples, or else those of ``batch``."""
        fetcher = Fetcher(self._dataset, self._recipe.collate or data.default_collate)
        if len(fetcher.tensors) == 2:
            labels, rows = fetcher.tensors[1], fetcher.rows
            most = max(1, _MOST_LABELS // max(1, labels[0].numel()))
            check_labels(name, labels[:most] if rows is None else labels[rows[:most]], logits)
        elif batch is not None:
            check_labels(name, batch[1], logits)

    def check_updates(self) -> None:
        if not self.updates:
            raise UsageError(f"drop_last leaves none of {self._size} samples; lower batch_size")

    def _micro_batches_in(self, samples: int) -> int:
        return min(self._recipe.accumulate, -(-samples // self._world_size))

    def micro_batch(self, index: int, batch: Any = None) -> MicroBatch:
        """Describes the batch that ``training`` gives at ``index``, without needing to see it."""
        update, turn = divmod(index, self.accumulate)
        first = update * self._recipe.batch_size
        total = min(self._recipe.batch_size, self._size - first)
        count, world = self._micro_batches_in(total), self._world_size
        start, samples = part(total, count * world, turn * world + self._rank)
        return MicroBatch(
            update, first + start if samples else first, samples, total, turn == count - 1
        )

    def _keys(self, *keys: int) -> tuple[int, ...] | None:
        """A checkpoint holds this process's generators, so only a worker's batches need seeds."""
        return (self._recipe.seed, self._stream, *keys) if self._recipe.workers else None

    def training(self, epoch: int) -> Iterable[Any]:
        """Returns one epoch's batches."""
        recipe = self._recipe
        order = shuffled(self._size, (recipe.seed, self._stream, epoch) if recipe.shuffle else None)

        def job(index: int) -> Job:
            start, samples = self.micro_batch(index)[1:3]
            keys = self._keys(epoch, self._rank, index + 1)
            return order[start : start + (samples or 1)], keys, samples

        return _Loader(self._dataset, recipe, job, self._length)

    def evaluation(self) -> CountingLoader:
        """Returns this rank's share of the dataset, in order.

        Each rank of a sharded model must call it equally often, so some may end with a dummy.
        """
        recipe, ranks = self._recipe, self._world_size
        first, count = part(self._size, ranks, self._rank)
        size = -(-recipe.batch_size // (ranks * self.accumulate))
        most = part(self._size, ranks, 0)[1] if recipe.shard else count

        def job(index: int) -> Job:
            at = first + index * size
            samples = max(0, min(size, first + count - at))
            return np.arange(at, at + samples) if samples else [0], self._keys(0, at), samples

        return _Loader(self._dataset, recipe, job, -(-most // size))
