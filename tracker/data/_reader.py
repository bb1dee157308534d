"""Reads a stream in seeded batches, inside a worker or in the main process."""

import copy
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

from tracker.data._fetching import Loaded
from tracker.data._seeding import borrowed_generators, seed_host
from tracker.data._shares import Share, part

_ENDED = {"ended": True}
_Read = Callable[[int], list[Any]]
_Round = tuple[int, list[Any]]


class Batching(NamedTuple):
    #: This is None if the stream gives whole batches.
    size: int | None
    drop_last: bool
    collate: Callable[..., Any]


class Reader(IterableDataset[Loaded]):
    """Owns one process's place in a stream, as the dataset's own state and a count of reads.

    Each read is seeded by that count, so no random state needs saving. All ranks in ``share`` read
    the same samples, under the same seeds, and each keeps its part.
    """

    def __init__(
        self, dataset: Any, fresh: Any, batching: Batching, share: Share, keys: tuple[int, ...]
    ) -> None:
        """``fresh`` is the dataset's state before any pass, or None if it has no state."""
        self._dataset, self._fresh, self._batching = dataset, fresh, batching
        self._share, self._keys = share, keys
        self._pass = torch.zeros(2, dtype=torch.int64)
        self._reads = 0
        self._saved: dict[str, Any] | None = None
        #: The state to report while the dataset itself is not at the place of the last batch.
        self._held: dict[str, Any] | None = None

    def set_pass(self, number: int, repeat: int, *, workers: bool) -> None:
        if workers:  # persistent ones have a copy of this object, and see only shared memory
            self._pass.share_memory_()
        self._pass.copy_(torch.tensor([number, repeat]))
        # Hugging Face keeps the epoch in shared memory, and workers that all changed it would race.
        self._set_epoch(number)

    def _set_epoch(self, number: int) -> None:
        if set_epoch := getattr(self._dataset, "set_epoch", None):
            set_epoch(number - 1)

    def state_dict(self) -> dict[str, Any]:
        return self._held or self._mark()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def _mark(self) -> dict[str, Any]:
        own = None if self._fresh is None else copy.deepcopy(self._dataset.state_dict())
        return {"dataset": own, "reads": self._reads}

    def __iter__(self) -> Iterator[Loaded]:
        start = self._saved or {"dataset": self._fresh, "reads": 0}
        self._saved, self._held = None, start
        return (
            iter(()) if "ended" in start else _isolated(self._batches(start, self._pass.tolist()))
        )

    def _batches(self, start: dict[str, Any], numbers: list[int]) -> Iterator[Loaded]:
        (size, _, collate), (rank, ranks) = self._batching, self._share
        worker = get_worker_info()
        keys = (*self._keys, *numbers, worker.id if worker else 0)
        seed_host(*keys)
        if start["dataset"] is not None:
            self._dataset.load_state_dict(copy.deepcopy(start["dataset"]))
        self._set_epoch(numbers[0])
        samples, self._reads = iter(self._dataset), start["reads"]

        def read(count: int) -> list[Any]:
            self._reads += 1
            seed_host(*keys, self._reads)
            return list(islice(samples, count))

        rounds = self._last_rounds if "given" in start else self._rounds
        for turn, group in rounds(start, read, (size or 1) * ranks):
            first, count = part(len(group), ranks, rank)
            if ranks > 1:
                seed_host(*keys, turn, rank + 1)
            if count:
                yield collate(group[first : first + count] if size else group[first]), count
        self._held = _ENDED

    def _rounds(self, before: dict[str, Any], read: _Read, full: int) -> Iterator[_Round]:
        """Yields the samples of each round of batches, with the number of the read."""
        ranks, drop_last = self._share.size, self._batching.drop_last
        group = read(full)
        while len(group) == full:
            turn, self._held = self._reads, None
            if ranks == 1:
                yield turn, group
                group = read(full)
                continue
            # Reading ahead shows whether the last round has too few samples for all ranks.
            self._held, following = self._mark(), read(full)
            missing = ranks - len(following)
            if following and not drop_last and 0 < missing <= full - ranks:
                group, following = group[:-missing], group[-missing:] + following
                self._held = before | {"full": full, "given": len(group)}
            yield turn, group
            before, group = self._held, following
        if group and not drop_last:
            self._held = _ENDED
            yield self._reads, group

    def _last_rounds(self, start: dict[str, Any], read: _Read, full: int) -> Iterator[_Round]:
        """Goes on after a round that passed samples on to the last one, by reading both again."""
        both = read(start["full"]) + read(start["full"])
        for given in range(start["given"], len(both), full):
            self._held = start | {"given": given + full}
            yield self._reads, both[given : given + full]


def _isolated(batches: Iterator[Loaded]) -> Iterator[Loaded]:
    while True:
        with borrowed_generators():
            batch = next(batches, None)
        if batch is None:
            return
        yield batch
