"""A pass over a map-style dataset: the order of its samples, and which of them a rank loads when."""

from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils import data

from tracker._shared.resumable import PlannedPass
from tracker.data._fetching import Job
from tracker.data._seeding import borrowed_generators, seed_host
from tracker.data._shares import Share, batch_sizes, evened
from tracker.errors import UsageError


def shuffled(size: int, keys: tuple[int, ...] | None) -> NDArray[np.int64]:
    """Returns the indices of a dataset, in their own order if there are no ``keys``."""
    order = np.arange(size)
    if keys is not None:
        np.random.default_rng(keys).shuffle(order)
    return order


class Sampling:
    """Holds a loader's sampler. torch's plain ones are not run, since an array does the same faster."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        batches: Any = loader.batch_sampler
        self._dataset: Any = loader.dataset
        self._sampler: Any = loader.sampler
        #: This is None if the sampler gives whole batches.
        self.batch_size: int | None = 1
        self._drop_last = False
        if type(batches) is data.BatchSampler:
            self._sampler, self.batch_size = batches.sampler, batches.batch_size
            self._drop_last = batches.drop_last
        elif batches is not None:
            self._sampler, self.batch_size = batches, None
        if not isinstance(self._sampler, Sized):
            raise UsageError(
                f"the sampler is a {type(self._sampler).__name__} with no length; give it __len__ "
                "and make several passes, or draw the samples in an IterableDataset"
            )
        self._shuffle = self._plain_shuffle() if self.batch_size else None
        #: Whether the sampler gives only this rank's indices.
        self.is_split = self._shuffle is None and any(
            isinstance(each, data.DistributedSampler)
            for each in (self._sampler, getattr(self._sampler, "sampler", None))
        )

    def _plain_shuffle(self) -> bool | None:
        """Returns whether a sampler that gives each sample once shuffles, or None for any other."""
        sampler, kind = self._sampler, type(self._sampler)
        if kind is data.DistributedSampler and sampler.dataset is self._dataset:
            everyone = sampler.num_replicas in (1, Share.of_process().size)
            return bool(sampler.shuffle) if everyone else None  # which also drops its padding
        if getattr(sampler, "data_source", None) is not self._dataset:
            return None
        if kind is data.RandomSampler and not sampler.replacement:
            return True if len(sampler) == len(sampler.data_source) else None
        return False if kind is data.SequentialSampler else None

    def draw(self, keys: tuple[int, ...], number: int) -> tuple[Any, NDArray[np.int64] | None]:
        """Returns a pass's indices, the same on all ranks, and a batch sampler's batch sizes."""
        if self._shuffle is not None:
            return shuffled(len(self._dataset), keys if self._shuffle else None), None
        for each in (self._sampler, getattr(self._sampler, "sampler", None)):
            if set_epoch := getattr(each, "set_epoch", None):
                set_epoch(number - 1)
        with borrowed_generators():
            seed_host(*keys)
            if self.batch_size:
                return list(self._sampler), None
            batches = [list(batch) for batch in self._sampler]
        sizes = np.array([len(batch) for batch in batches if batch], np.int64)
        return [index for batch in batches for index in batch], sizes

    def cut(self, samples: int, ranks: int) -> NDArray[np.int64]:
        return batch_sizes(samples, self.batch_size or 1, ranks, self._drop_last)

    def length(self, share: Share) -> int:
        """For a batch sampler, this assumes that its batches can be halved."""
        if self.batch_size is None:
            return -(-len(self._sampler) // share.size)
        samples = len(self._sampler if self._shuffle is None else self._dataset)
        return len(self.cut(samples, share.size)[share.rank :: share.size])


class JobPass(PlannedPass):
    """A pass whose batches can be named by their indices."""

    def jobs(self) -> Iterator[Job]:
        """Yields this rank's jobs, from the first one that is not done."""
        raise NotImplementedError

    def indices(self, number: int) -> Any:
        assert self.length is not None
        jobs = [job[0] for job in self.jobs()]
        return jobs[number - 1 - (self.length - len(jobs))]


class IndexedPass(JobPass):
    """Owns one pass's order, and the bounds of the batches that are dealt to the ranks in turn.

    With ``pad``, a rank that has no batch in the last round loads a dummy that counts as nothing.
    """

    def __init__(
        self,
        sampling: Sampling,
        keys: tuple[int, ...],
        number: int,
        share: Share,
        done: int,
        saved: dict[str, Any] | None,
        *,
        pad: bool,
    ) -> None:
        self._keys, self._number, self._share, self._done = keys, number, share, done
        self._order, sizes = sampling.draw(keys, number)
        self._layout = [share.size, sampling.batch_size, len(self._order)]
        # The dealing began at this sample and round. Both are 0 until the layout changes.
        self._sample: int = saved["origin"][0] if saved else 0
        self._round: int = saved["origin"][1] if saved else 0
        if saved and saved["layout"] != self._layout:
            self._sample, self._round = min(saved["used"], len(self._order)), done
            if (before := saved["layout"][2]) != len(self._order):
                self.inexact = f"the data had {before} samples and now has {len(self._order)}"
            elif saved["layout"][0] == share.size:
                self.inexact = "the batch size has changed"
        if sizes is None:
            sizes = sampling.cut(len(self._order) - self._sample, share.size)
        else:
            ends = sizes.cumsum()
            sizes = evened(np.diff(ends[ends > self._sample], prepend=self._sample), share.size)
        self._bounds = np.concatenate([[0], sizes.cumsum()]) + self._sample
        if len(sizes) % share.size and not pad:
            self.common_length = self._round + len(sizes) // share.size
        self._rounds = len(sizes[0 if pad else share.rank :: share.size])
        self.length = self._round + self._rounds

    def jobs(self) -> Iterator[Job]:
        (rank, ranks), bounds = self._share, self._bounds
        for turn in range(self._done - self._round, self._rounds):
            at, keys = turn * ranks + rank, (*self._keys, rank, self._round + turn + 1)
            if at + 1 < len(bounds):
                start, end = bounds[at : at + 2].tolist()
                yield self._order[start:end], keys, end - start
            else:
                yield self._order[:1], keys, 0

    def position(self, done: int) -> dict[str, Any]:
        dealt = min((done - self._round) * self._share.size, len(self._bounds) - 1)
        return {
            "number": self._number,
            "layout": self._layout,
            "origin": [self._sample, self._round],
            "used": int(self._bounds[dealt]),
        }
