"""Feeds ``fit`` from a ``DataLoader`` or a stream, whose batches it cannot describe beforehand."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import data

from tracker import plugin
from tracker.data import DataLoader
from tracker.data._fetching import Loaded, worker_options
from tracker.errors import UsageError
from tracker.training._data import Batches, CountingLoader, MicroBatch, check_dataset
from tracker.training._distributed import gathered
from tracker.training._labels import check_labels
from tracker.training._recipe import Recipe


def check_data(name: str, given: Any) -> None:
    if isinstance(given, data.DataLoader):
        kind = type(given)
        if kind.__iter__.__module__.partition(".")[0] not in ("torch", "torchdata", "tracker"):
            raise UsageError(
                f"{name} is a {kind.__name__}, whose own __iter__ fit would bypass; move that code "
                "into collate_fn or the step function, or write the loop with run.steps"
            )
        given = given.dataset
    if not isinstance(given, data.IterableDataset):
        check_dataset(name, given)


def batches_of(given: Any, recipe: Recipe, rank: int = 0, world_size: int = 1) -> "AnyBatches":
    if isinstance(given, data.DataLoader | data.IterableDataset):
        return LoaderBatches(given, recipe, rank, world_size)
    return Batches(given, recipe, rank, world_size)


def check_all_labels(logits: torch.Size, batch: Any, **splits: "AnyBatches | None") -> None:
    """``batch`` is the first one of ``train``."""
    for name, batches in splits.items():
        if batches is not None:
            batches.check_labels(name, logits, batch if name == "train" else None)


class _PaddedLoader(CountingLoader):
    """Gives a dummy batch to a rank that the others would otherwise wait for."""

    _pad = True
    #: With more than one, a rank whose stream has ended goes on with dummies until all have.
    ranks_in_step = 1

    def _loaded(self) -> Iterator[Loaded]:
        loaded = super()._loaded()
        if not self._auto_collation:
            loaded = ((batch, samples and (_length(batch) or 1)) for batch, samples in loaded)
        return _padded(loaded, self.ranks_in_step) if self.ranks_in_step > 1 else loaded


def _length(batch: Any) -> int | None:
    """Returns the length of the first tensor in a batch that the dataset has made itself."""
    if isinstance(batch, Mapping | list | tuple):
        items = batch.values() if isinstance(batch, Mapping) else batch
        return next(filter(None, map(_length, items)), None)
    return len(batch) if isinstance(batch, torch.Tensor) and batch.ndim else None


def _padded(loaded: Iterator[Loaded], world_size: int) -> Iterator[Loaded]:
    dummy: Loaded = (None, 0)
    while True:
        own = next(loaded, None)
        have = gathered(own is not None, world_size)
        if not any(have):
            return
        if dummy[0] is None and not all(have):
            dummy = next(each for each in gathered(own, world_size) if each)[0], 0
        yield own or dummy


def _rebuilt(loader: data.DataLoader[Any], seed: int) -> _PaddedLoader:
    options: dict[str, Any] = worker_options(loader) | {
        "collate_fn": loader.collate_fn,
        "generator": loader.generator,
        "seed": seed,
    }
    if isinstance(loader, DataLoader):
        options |= {"seed": loader._seed, "split": loader._split}
    if isinstance(loader.dataset, data.IterableDataset):
        options |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    elif loader.batch_sampler is None:
        options |= {"sampler": loader.sampler}
    else:
        options |= {"batch_size": 1, "batch_sampler": loader.batch_sampler}
    return _PaddedLoader(loader.dataset, **options)


class LoaderBatches:
    """Owns one rank's loader. An update takes ``accumulate`` of its batches from each rank."""

    def __init__(self, given: Any, recipe: Recipe, rank: int, world_size: int) -> None:
        self.accumulate, parts = recipe.accumulate, recipe.accumulate * world_size
        if isinstance(given, data.DataLoader):
            self._loader = _rebuilt(given, recipe.seed)
        else:
            self._loader = _PaddedLoader(
                given,
                -(-recipe.batch_size // parts),
                num_workers=recipe.workers,
                collate_fn=recipe.collate,
                drop_last=recipe.drop_last,
                pin_memory=recipe.workers > 0 and torch.cuda.is_initialized(),
                seed=recipe.seed,
            )
        loader = self._loader
        sampler = getattr(getattr(given, "batch_sampler", None), "sampler", None)
        #: The dataset, if an evaluation gives its samples in order.
        self.ordered_dataset = given.dataset if type(sampler) is data.SequentialSampler else None
        self._usual = parts * (getattr(loader.batch_sampler, "batch_size", None) or 1)
        rounded = not isinstance(given, data.DataLoader) and self._usual != recipe.batch_size
        self._rounded_from = recipe.batch_size if rounded and rank == 0 else None
        #: The updates in an epoch, which a stream does not tell.
        self.updates: int | None = None
        if not loader._is_stream:
            self.updates = -(-len(loader) // self.accumulate)
        self._ranks_in_step = world_size if recipe.shard and loader._is_stream else 1

    def check_updates(self) -> None:
        if self.updates == 0:
            raise UsageError(
                "the train loader has no batch; lower its batch_size, or its drop_last"
            )
        if self._rounded_from:
            plugin.warn(
                f"a stream's batches are cut into equal parts, so batch_size is {self._usual} and "
                f"not {self._rounded_from}; make it a multiple of the ranks times accumulate"
            )

    def check_labels(self, name: str, logits: torch.Size, batch: Any = None) -> None:
        if batch is not None:
            check_labels(name, batch[1], logits)

    def training(self, epoch: int) -> Iterable[Any]:
        """The run numbers the passes of a loader, so ``epoch`` is not needed."""
        return self._loader

    def micro_batch(self, index: int, batch: Any) -> MicroBatch:
        update, turn = divmod(index, self.accumulate)
        samples, last = self._loader.samples_in(batch), turn == self.accumulate - 1
        return MicroBatch(update, 0, samples, self._usual, last, estimated=True)

    def evaluation(self) -> CountingLoader:
        self._loader.ranks_in_step = self._ranks_in_step
        return self._loader


AnyBatches = Batches | LoaderBatches
