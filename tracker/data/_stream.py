"""A pass over a stream, on torchdata's ``StatefulDataLoader``, which collects its workers' states."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from tracker._shared.foreign import loaded
from tracker._shared.resumable import PlannedPass
from tracker.data._fetching import Loaded, outlive, worker_options
from tracker.data._reader import Batching, Reader
from tracker.data._shares import Share


class Stream:
    """Owns one rank's reader of a stream, and the loader that runs it."""

    def __init__(
        self, loader: DataLoader[Any], fresh: Any, seed: int, share: Share, *, split: bool
    ) -> None:
        dataset: Any = loader.dataset
        self.ranks, self.stateful = share.size, fresh is not None
        self.forgets_buffer = _is_hugging_face(dataset) and _has_shuffle_buffer(dataset)
        if split and share.size > 1 and _is_hugging_face(dataset):
            if dataset._distributed:
                split = False
            elif dataset.n_shards % share.size == 0:  # then no rank need read another's files
                from datasets.distributed import split_dataset_by_node

                dataset, split = split_dataset_by_node(dataset, *share), False
        #: Whether all ranks read the same samples, and so have the same place in them.
        self.common = split or share.size == 1
        batching = Batching(loader.batch_size, loader.drop_last, loader.collate_fn)
        keys = (seed, 0 if self.common else share.rank)
        self._reader = Reader(dataset, fresh, batching, share if split else Share(), keys)
        self._loader: Any = None

    def open(
        self, outer: DataLoader[Any], numbers: tuple[int, int], state: Any
    ) -> Iterator[Loaded]:
        from torchdata.stateful_dataloader import StatefulDataLoader

        self._reader.set_pass(*numbers, workers=outer.num_workers > 0)
        if (loader := self._loader) is None or state is not None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*set_vital")  # torchdata's own business
                loader = StatefulDataLoader(self._reader, **worker_options(outer))
            if outer.persistent_workers:
                outlive(self, loader)
        if state is not None:
            loader.load_state_dict(state)
        self._loader = loader if outer.persistent_workers else None
        batches: Iterator[Loaded] = iter(loader)
        return batches


class StreamPass(PlannedPass):
    """Owns the iterator of one pass over a stream, whose state is its position."""

    def __init__(
        self,
        stream: Stream,
        outer: DataLoader[Any],
        numbers: tuple[int, int],
        done: int,
        saved: dict[str, Any] | None,
    ) -> None:
        self._stream, self._outer, self._numbers = stream, outer, numbers
        self._layout = {
            "ranks": stream.ranks,
            "workers": outer.num_workers,
            "common": stream.common,
        }
        self._iterator: Any = None
        self._state, self._ended = None, False
        if not done:
            return
        if saved and saved["ended"]:
            self._ended = True
        elif not saved or saved["state"] is None or not stream.stateful:
            self.inexact = "the data is an iterable dataset with no state_dict"
            self.replayed = done * saved["layout"]["ranks"] // stream.ranks if saved else done
        elif not self._fits(before := saved["layout"]):
            self.replayed = done * before["ranks"] // stream.ranks
            self.inexact = (
                f"the stream was read by {before['ranks']} ranks with {before['workers']} workers "
                f"each, and now by {stream.ranks} with {outer.num_workers}. It skips as many "
                "samples as were used, but some may be repeated or left out"
            )
        else:
            self._state = saved["state"]
            if stream.forgets_buffer:
                self.inexact = "a Hugging Face dataset drops the samples in its shuffle buffer"

    def _fits(self, saved: dict[str, Any]) -> bool:
        if saved["common"] and self._stream.common:
            return bool(saved["workers"] == self._layout["workers"])
        return saved == self._layout

    def batches(self) -> Iterator[Loaded]:
        """This starts the workers at once, while the run shields them from signals."""
        if self._ended:
            return iter(())
        self._iterator = self._stream.open(self._outer, self._numbers, self._state)
        return self._until_end()

    def _until_end(self) -> Iterator[Loaded]:
        try:
            yield from self._iterator
            self._ended = True  # torchdata would take a finished pass's state for a new pass
        finally:
            self._state, self._iterator = self._current_state(), None  # which ends the workers

    def _current_state(self) -> Any:
        if self._ended or not self._stream.stateful:
            return None
        return self._state if self._iterator is None else self._iterator.state_dict()

    def position(self, done: int) -> dict[str, Any]:
        return {
            "number": self._numbers[0],
            "layout": self._layout,
            "ended": self._ended,
            "state": self._current_state(),
        }


def fresh_state(dataset: Any) -> Any:
    """Returns the state that puts a dataset back at its beginning, or None if it keeps none."""
    if _is_hugging_face(dataset):
        return {}  # its own would not fit the part of it that a worker reads
    if hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict"):
        return copy.deepcopy(dataset.state_dict())
    return None


def _is_hugging_face(dataset: Any) -> bool:
    return isinstance(dataset, getattr(loaded("datasets"), "IterableDataset", ()))


def _has_shuffle_buffer(stage: Any) -> bool:
    inner = [getattr(stage, name, None) for name in ("_ex_iterable", "ex_iterable")]
    inner += getattr(stage, "ex_iterables", ())
    found = type(stage).__name__.startswith("BufferShuffled")
    return found or any(_has_shuffle_buffer(each) for each in inner if each is not None)
