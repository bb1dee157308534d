"""Feeds ``fit`` with each rank's batches of a dataset, a ``DataLoader`` or a stream."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import data

from tracker import plugin
from tracker._shared.resumable import PlannedPass
from tracker.data import DataLoader
from tracker.data._fetching import Loaded, worker_options
from tracker.errors import UsageError
from tracker.training._data import Cut, MicroBatch, check_dataset
from tracker.training._distributed import gathered
from tracker.training._labels import check_labels
from tracker.training._recipe import Recipe

_MOST_LABELS = 2**22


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


def check_all_labels(logits: torch.Size, batch: Any, **splits: "Batches | None") -> None:
    """``batch`` is the first one of ``train``."""
    for name, batches in splits.items():
        if batches is not None:
            batches.check_labels(name, logits, batch if name == "train" else None)


class _Loader(DataLoader[Any]):
    """Owns the sample counts of its latest batches, since a batch itself can be anything.

    It gives a dummy batch to a rank that the others would otherwise wait for.
    """

    _pad = True
    #: With more than one, a rank whose stream has ended goes on with dummies until all have.
    ranks_in_step = 1
    #: With these, a pass is that epoch of the cut.
    cut: tuple[Cut, int] | None = None

    def __len__(self) -> int:
        return self.cut[0].length if self.cut else super().__len__()

    def __iter__(self) -> Any:
        self._latest: deque[Loaded] = deque(maxlen=2)  # run.steps may be one batch ahead
        return map(self._note, self._loaded())

    def _note(self, loaded: Loaded) -> Any:
        self._latest.append(loaded)
        return loaded[0]

    def samples_in(self, batch: Any) -> int:
        """This is 0 for a dummy."""
        return next(samples for each, samples in reversed(self._latest) if each is batch)

    def _pass(
        self, numbers: tuple[int, int], alone: bool, done: int = 0, saved: Any = None
    ) -> PlannedPass:
        if self.cut:
            return self.cut[0].plan(self.cut[1], done)
        return super()._pass(numbers, alone, done, saved)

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


def _rebuilt(loader: data.DataLoader[Any], seed: int) -> _Loader:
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
    return _Loader(loader.dataset, **options)


class Batches:
    """Owns one rank's loader. An update takes ``accumulate`` of its batches from each rank."""

    def __init__(
        self, given: Any, recipe: Recipe, rank: int = 0, world_size: int = 1, *, stream: int = 0
    ) -> None:
        self._given, self._recipe, self._world_size = given, recipe, world_size
        indexed = not isinstance(given, data.DataLoader | data.IterableDataset)
        self._cut = cut = Cut(len(given), recipe, rank, world_size, stream) if indexed else None
        self.accumulate = cut.accumulate if cut else recipe.accumulate
        own = isinstance(given, data.DataLoader)
        self._loader = loader = _rebuilt(given, recipe.seed) if own else self._new_loader()
        sampler = getattr(getattr(given, "batch_sampler", None), "sampler", None)
        #: The dataset, if an evaluation gives its samples in order.
        self.ordered_dataset = (
            loader.dataset if cut or type(sampler) is data.SequentialSampler else None
        )
        size = getattr(loader.batch_sampler, "batch_size", None) or 1
        self._usual = self.accumulate * world_size * size
        self._rounded = not (own or cut) and self._usual != recipe.batch_size and rank == 0
        #: The updates in an epoch, which a stream does not tell.
        self.updates: int | None = None
        if not loader._is_stream:
            self.updates = cut.updates if cut else -(-len(loader) // self.accumulate)

    def _new_loader(self) -> _Loader:
        recipe, cut = self._recipe, self._cut
        size = -(-recipe.batch_size // (self.accumulate * self._world_size))
        loader = _Loader(
            self._given,
            size,
            num_workers=min(recipe.workers, -(-len(self._given) // size))
            if cut
            else recipe.workers,
            collate_fn=recipe.collate,
            drop_last=recipe.drop_last and not cut,
            seed=recipe.seed,
        )
        sliced = cut is not None and loader._fetcher.sliced
        loader.pin_memory = recipe.workers > 0 and not sliced and torch.cuda.is_initialized()
        return loader

    def check_updates(self) -> None:
        if self.updates == 0:
            raise UsageError(
                f"drop_last leaves none of {len(self._given)} samples; lower batch_size"
                if self._cut
                else "the train loader has no batch; lower its batch_size, or its drop_last"
            )
        if self._rounded:
            plugin.warn(
                f"a stream's batches are cut into equal parts, so batch_size is {self._usual} and "
                f"not {self._recipe.batch_size}; make it a multiple of the ranks times accumulate"
            )

    def check_labels(self, name: str, logits: torch.Size, batch: Any = None) -> None:
        """Checks the labels that can be had without loading samples, or else those of ``batch``."""
        if self._cut and len((fetcher := self._loader._fetcher).tensors) == 2:
            labels, rows = fetcher.tensors[1], fetcher.rows
            most = max(1, _MOST_LABELS // max(1, labels[0].numel()))
            check_labels(name, labels[:most] if rows is None else labels[rows[:most]], logits)
        elif batch is not None:
            check_labels(name, batch[1], logits)

    def training(self, epoch: int) -> Iterable[Any]:
        """Returns one epoch's batches. The run itself numbers the passes of a loader or a stream."""
        if self._cut is None:
            return self._loader
        loader = self._new_loader()
        loader.cut = self._cut, epoch
        return loader

    def micro_batch(self, index: int, batch: Any = None) -> MicroBatch:
        """Describes the batch that ``training`` has given at ``index``."""
        if self._cut:
            return self._cut.micro_batch(index)
        update, turn = divmod(index, self.accumulate)
        samples, last = self._loader.samples_in(batch), turn == self.accumulate - 1
        return MicroBatch(update, 0, samples, self._usual, last, estimated=True)

    def evaluation(self) -> _Loader:
        """Returns this rank's batches. Each rank of a sharded model must call it equally often."""
        if self._recipe.shard and self._loader._is_stream:
            self._loader.ranks_in_step = self._world_size
        return self._loader
