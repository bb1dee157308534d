"""Cuts a dataset into each rank's batches, with no sample repeated, dropped or loaded needlessly."""

from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from tracker.errors import UsageError
from tracker.training._devices import seed_all, to_device
from tracker.training._labels import check_labels
from tracker.training._recipe import Recipe

#: The indices of one batch, and what seeds its augmentation in a worker.
_Job = tuple[Any, tuple[int, ...]]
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


def check_dataset(name: str, dataset: Any) -> None:
    if isinstance(dataset, DataLoader):
        raise UsageError(f"{name} is a DataLoader; give its .dataset, and the recipe batches it")
    indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset | str | bytes) or not indexed:
        raise UsageError(
            f"{name} is a {type(dataset).__name__}; give a dataset with __len__ and __getitem__, "
            "or read a stream in your own loop with run.steps"
        )
    if isinstance(dataset, tuple) and all(isinstance(x, Tensor | np.ndarray) for x in dataset):
        raise UsageError(f"{name} is a tuple of arrays; give TensorDataset(inputs, targets)")
    if not len(dataset):
        raise UsageError(f"{name} has no samples; check where it is read from")


def _part(total: int, parts: int, index: int) -> tuple[int, int]:
    """Returns the start and size of one of near-equal parts. The first parts are the larger ones."""
    size, remainder = divmod(total, parts)
    return index * size + min(index, remainder), size + (index < remainder)


class _Fetcher(Dataset[Any]):
    """Loads batches by index. A ``TensorDataset`` is sliced directly, without collating samples."""

    def __init__(self, dataset: Any, collate: Callable[..., Any] | None) -> None:
        self._collate = collate or default_collate
        self._dataset, self._rows = dataset, None
        if type(dataset) is Subset and type(dataset.dataset) is TensorDataset:
            self._dataset = dataset.dataset
            self._rows = np.asarray(dataset.indices) % len(dataset.dataset)
        self.sliced = (
            collate is None
            and type(self._dataset) is TensorDataset
            and all(t.layout == torch.strided for t in self._dataset.tensors)
        )

    def labels(self) -> Tensor | None:
        if not self.sliced or len(self._dataset.tensors) != 2:
            return None
        labels: Tensor = self._dataset.tensors[1]
        most = max(1, _MOST_LABELS // max(1, labels[0].numel()))
        return labels[:most] if self._rows is None else labels[self._rows[:most]]

    def stream(self, jobs: Iterable[_Job]) -> Iterator[Any]:
        """Loads the batches in this process."""
        wanted = (indices if self._rows is None else self._rows[indices] for indices, _ in jobs)
        return map(self._slice if self.sliced else self._load, wanted)

    def _slice(self, indices: Any) -> list[Tensor]:
        rows = torch.from_numpy(indices)
        return [
            each.index_select(0, to_device(rows, each.device)) for each in self._dataset.tensors
        ]

    def _load(self, indices: Any) -> Any:
        dataset = self._dataset
        if many := getattr(dataset, "__getitems__", None):
            return self._collate(many(indices.tolist()))
        return self._collate([dataset[index] for index in indices.tolist()])

    def __getitem__(self, job: _Job) -> Any:
        # Only workers come here. A checkpoint cannot hold their generators, so each batch gets its own.
        seed_all(*job[1], devices=False)
        return next(self.stream([job]))


def _unchanged(batch: Any) -> Any:
    return batch


class _Loader(DataLoader[Any]):
    """Holds one pass's jobs. It is a DataLoader so that the run shields its workers from signals."""

    def __init__(
        self, fetcher: _Fetcher, jobs: Iterable[_Job], length: int, skip: int, workers: int
    ) -> None:
        super().__init__(
            fetcher,
            batch_size=None,
            sampler=jobs,
            collate_fn=_unchanged,
            num_workers=0 if fetcher.sliced else min(workers, length - skip),
            pin_memory=workers > 0 and torch.cuda.is_initialized(),
            generator=torch.Generator(),  # or starting the workers would draw from the global one
        )
        self._fetcher, self._jobs, self._length, self._skip = fetcher, jobs, length, skip

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Any:
        loaded = super().__iter__() if self.num_workers else self._fetcher.stream(self._jobs)
        # A resumed pass discards the batches already done, so blanks will do for them.
        return chain(repeat(None, self._skip), loaded)


class Batches:
    """Owns one rank's view of a dataset. The order depends only on the seed, ``stream`` and epoch."""

    def __init__(
        self, dataset: Any, recipe: Recipe, rank: int = 0, world_size: int = 1, *, stream: int = 0
    ) -> None:
        self._fetcher = _Fetcher(dataset, recipe.collate)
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
        if (labels := self._fetcher.labels()) is not None:
            check_labels(name, labels, logits)
        elif batch is not None:
            check_labels(name, batch[1], logits)

    def check_all_labels(self, logits: torch.Size, batch: Any, **others: Any) -> None:
        """Checks the training labels, and then those of the other datasets that are not None."""
        self.check_labels("train", logits, batch)
        for name, dataset in others.items():
            if dataset is not None:
                Batches(dataset, self._recipe).check_labels(name, logits)

    def check_updates(self) -> None:
        if not self.updates:
            raise UsageError(f"drop_last leaves none of {self._size} samples; lower batch_size")

    def _micro_batches_in(self, samples: int) -> int:
        return min(self._recipe.accumulate, -(-samples // self._world_size))

    def micro_batch(self, index: int) -> MicroBatch:
        """Describes the batch that ``training`` gives at ``index``."""
        update, turn = divmod(index, self.accumulate)
        first = update * self._recipe.batch_size
        total = min(self._recipe.batch_size, self._size - first)
        count, world = self._micro_batches_in(total), self._world_size
        start, samples = _part(total, count * world, turn * world + self._rank)
        return MicroBatch(
            update, first + start if samples else first, samples, total, turn == count - 1
        )

    def training(self, epoch: int, skip: int = 0) -> Iterable[Any]:
        """Returns one epoch's batches, to be iterated once. The first ``skip`` of them are None."""
        recipe, skip = self._recipe, min(skip, self._length)
        keys = (recipe.seed, self._stream, epoch)
        order = np.arange(self._size)
        if recipe.shuffle:
            np.random.default_rng(keys).shuffle(order)

        def jobs() -> Iterator[_Job]:
            for index in range(skip, self._length):
                _, start, samples, _, _ = self.micro_batch(index)
                yield order[start : start + (samples or 1)], (*keys, self._rank, index + 1)

        return _Loader(self._fetcher, jobs(), self._length, skip, recipe.workers)

    def evaluation(self) -> tuple[Iterable[Any], list[int]]:
        """Returns this rank's share of the dataset, in order, and the size of each batch."""
        recipe = self._recipe
        first, count = _part(self._size, self._world_size, self._rank)
        size = -(-recipe.batch_size // (self._world_size * self.accumulate))
        keys, end = (recipe.seed, self._stream, 0), first + count
        jobs = [(np.arange(at, min(at + size, end)), (*keys, at)) for at in range(first, end, size)]
        loader = _Loader(self._fetcher, jobs, len(jobs), 0, recipe.workers)
        return loader, [len(indices) for indices, _ in jobs]
