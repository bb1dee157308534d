"""``DataLoader``: checks its arguments, numbers its passes, and plans each one."""

from collections.abc import Iterator, Sized
from operator import itemgetter
from typing import Any, TypeVar

from torch.utils import data

from tracker._shared.resumable import PlannedPass, Resumable, current_epoch
from tracker._shared.text import warn
from tracker.data._fetching import Fetcher, Loaded, Workers
from tracker.data._indexed import IndexedPass, JobPass, Sampling
from tracker.data._shares import Share
from tracker.data._stream import Stream, StreamPass, fresh_state
from tracker.errors import UsageError

_Sample = TypeVar("_Sample", covariant=True)


class DataLoader(data.DataLoader[_Sample], Resumable):
    """torch's ``DataLoader``, which ``run.steps`` resumes exactly and loading no finished batch.

    The order and the random augmentation depend only on ``seed`` and the number of the pass. Under
    ``torchrun`` each rank gets its share, in batches of ``batch_size`` and with no padding. It owns
    the count of its passes, and any persistent workers.

    Args:
        seed: The same on all ranks. A ``generator`` stands for the seed that it was given.
        split: Turn it off if the dataset or the sampler gives only this rank's share already.
    """

    #: Whether a rank that has no batch in the last round loads a dummy. Only ``fit`` can weigh one.
    _pad = False

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        *args: Any,
        seed: int = 0,
        split: bool = True,
        **kwargs: Any,
    ) -> None:
        if type(seed) is not int or not 0 <= seed < 2**64:
            raise UsageError(f"seed is {seed!r}; give a whole number from 0")
        self._is_stream = isinstance(dataset, data.IterableDataset)
        if not self._is_stream and not hasattr(dataset, "__getitem__"):
            raise UsageError(
                f"the dataset is a {type(dataset).__name__}; give one with __len__ and "
                "__getitem__, or a torch.utils.data.IterableDataset"
            )
        super().__init__(dataset, batch_size, *args, **kwargs)
        self._seed = seed if self.generator is None else self.generator.initial_seed()
        self._split = split
        self._epoch = self._passes = self._repeats = 0
        self._planned: PlannedPass | None = None
        if self._is_stream:
            self._fresh = fresh_state(dataset)
            self._streams: dict[Share, Stream] = {}
        else:
            self._sampling = Sampling(self)
            self._split &= not self._sampling.is_split
            self._fetcher = Fetcher(dataset, self.collate_fn, batched=self._auto_collation)
            self._workers: Workers | None = None
            self._has_warned = False

    def __len__(self) -> int:
        share = Share.of_process() if self._split else Share()
        if self._is_stream:
            return -(-super().__len__() // share.size)
        return self._sampling.length(Share(0, share.size) if self._pad else share)

    def __iter__(self) -> Any:
        return map(itemgetter(0), self._loaded())

    def _loaded(self) -> Iterator[Loaded]:
        planned, self._planned = self._planned or self._pass(self._own_numbers(), False), None
        if isinstance(planned, StreamPass):
            return planned.batches()
        assert isinstance(planned, JobPass)
        if not self.pin_memory and (self._fetcher.sliced or not self.num_workers):
            return map(self._fetcher.__getitem__, planned.jobs())
        workers = self._workers or Workers(self._fetcher, self)
        self._workers = workers if self.persistent_workers else None
        return workers.load(planned.jobs())

    def _own_numbers(self) -> tuple[int, int]:
        """Numbers a pass that ``run.steps`` does not see. An epoch's number outlasts a resume."""
        if epoch := current_epoch():
            self._repeats = self._repeats + 1 if epoch == self._epoch else 0
            self._epoch, self._passes = epoch, max(epoch, self._passes)
            return epoch, self._repeats
        self._passes += 1
        return self._passes, 0

    def _identity(self) -> str:
        size = len(self.dataset) if isinstance(self.dataset, Sized) and not self._is_stream else ""
        return f"{self._seed}/{size}"

    def _plan(self, number: int, alone: bool, done: int = 0, position: Any = None) -> PlannedPass:
        fits = position is not None and ("state" in position) == self._is_stream
        number = self._passes = position["number"] if fits else number
        self._planned = self._pass((number, 0), alone, done, position if fits else None)
        if done and not fits:
            self._planned.inexact = "the pass was begun with another kind of loader"
        return self._planned

    def _pass(
        self, numbers: tuple[int, int], alone: bool, done: int = 0, saved: Any = None
    ) -> PlannedPass:
        share = Share() if alone else Share.of_process()
        if self._is_stream:
            if share not in self._streams:
                self._streams[share] = Stream(
                    self, self._fresh, self._seed, share, split=self._split
                )
            return StreamPass(self._streams[share], self, numbers, done, saved)
        keys: tuple[int, ...] = (self._seed, *numbers)
        if not self._split:
            keys, share = (*keys, share.rank), Share()
        planned = IndexedPass(self._sampling, keys, numbers[0], share, done, saved, pad=self._pad)
        if planned.common_length is not None and not self._has_warned and share.rank == 0:
            self._has_warned = True
            warn(
                f"there are too few samples to give all {share.size} ranks as many batches, and "
                "so a training pass in run.steps leaves out the last ones; to avoid this, raise "
                "batch_size or set drop_last"
            )
        return planned
