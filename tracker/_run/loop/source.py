"""The batches of one pass, and getting back to the middle of them after a resume.

There are two ways back. Replay makes the iterator under the random state of the pass's start and
discards the batches already done: exact for any map-style dataset, at the price of loading them.
An iterable with ``state_dict`` is told where it was instead.
"""

import sys
from collections.abc import Iterable, Iterator, Sized
from contextlib import nullcontext
from typing import Any, TypedDict

from tracker._run.loop import rng
from tracker._run.process import signals
from tracker.errors import UsageError

END: Any = object()


class SavedSource(TypedDict):
    #: The name of the data's class.
    kind: str
    length: int | None
    done: int
    exhausted: bool
    #: The random state when the pass began: the global one, and that of the loader's generators.
    start: dict[str, Any] | None
    #: The result of the data's own ``state_dict``.
    own: Any


class Source:
    """Owns the iterator of one pass and the count of batches taken from it."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise UsageError(f"run.steps needs batches to iterate over, not {iterable!r}")
        self._iterable = iterable
        #: What a progress bar wraps, or the iterable itself.
        self.data: Any = _unwrapped(iterable)
        utils = sys.modules.get("torch.utils.data")
        self.is_loader = utils is not None and isinstance(self.data, utils.DataLoader)
        dataset = self.data.dataset if self.is_loader else self.data
        self.is_stream = isinstance(
            dataset, (Iterator, utils.IterableDataset) if utils else Iterator
        )
        self._workers = self.data.num_workers if self.is_loader else 0
        # Workers' random state is not in a stateful loader's state, so those are replayed.
        self._stateful = hasattr(self.data, "state_dict") and hasattr(self.data, "load_state_dict")
        self._stateful &= self.is_stream or not self._workers
        self.length = _length(iterable)
        self.generators = _generators(self.data) if self.is_loader else []
        self.done = 0
        self.exhausted = False
        self._iterator: Iterator[Any] | None = None
        self._ahead: list[Any] = []
        self._start: dict[str, Any] = {}

    def mark_start(self) -> None:
        self._start = {"rng": rng.capture(), "own": [g.get_state() for g in self.generators]}

    def _fetch(self) -> Any:
        if self._iterator is not None:
            return next(self._iterator, END)
        with self._shield():
            self._iterator = iter(self._iterable)
            lazy = self._iterable is not self.data  # a progress bar starts the workers only now
            if lazy:
                return next(self._iterator, END)
        return next(self._iterator, END)

    def _shield(self) -> Any:
        from tracker._run.loop import workers

        return workers.shielded(self.data) if self._workers and signals.active() else nullcontext()

    def next(self) -> Any:
        if self._ahead:
            batch = self._ahead.pop()
        else:
            batch = self._fetch() if self._iterator is None else next(self._iterator, END)
        if batch is END:
            self.exhausted = True
        else:
            self.done += 1
        return batch

    def has_more(self) -> bool:
        """This may fetch a batch early, so it is asked only within a step, where nothing is saved."""
        if self.length is not None and not self.is_stream:
            return self.done < self.length
        if not self._ahead:
            self._ahead.append(self._fetch())
        return self._ahead[0] is not END

    def release(self) -> None:
        self._iterator = None  # ends the loader's workers
        self._ahead.clear()

    def saved(self, *, mid_pass: bool) -> SavedSource:
        """Between passes, only a stream that is not begun afresh has anything to keep."""
        keeps = self._stateful and (mid_pass or not self.is_loader)
        return {
            "kind": type(self.data).__name__,
            "length": self.length,
            "done": self.done if mid_pass else 0,
            "exhausted": self.exhausted,
            "start": self._start if mid_pass else None,
            "own": self.data.state_dict() if keeps else None,
        }

    def seek(self, saved: SavedSource) -> str | None:
        """Goes to the saved batch. If the batches that follow may differ, it returns the reason."""
        reason = self._why_inexact(saved)
        if saved["start"]:
            self._start = saved["start"]
            rng.restore(self._start["rng"])
            for generator, state in zip(self.generators, self._start["own"], strict=False):
                generator.set_state(state)
        if (
            self._stateful
            and saved["own"] is not None
            and saved["kind"] == type(self.data).__name__
        ):
            self.data.load_state_dict(saved["own"])
            self.done = saved["done"]
            if self.done:  # now, since making an iterator draws from the global generator
                with self._shield():
                    self._iterator = iter(self._iterable)
                if self.is_loader and not self.is_stream and self.done == self.length:
                    self._ahead.append(END)  # a finished stateful loader would begin again
        while self.done < saved["done"] and self.next() is not END:
            pass
        return reason

    def _why_inexact(self, saved: SavedSource) -> str | None:
        goes_on = saved["done"] > 0
        if self._workers and self.data.persistent_workers:
            return "persistent workers keep a random state that cannot be saved"
        if goes_on and saved["length"] != self.length:
            return f"the data had {saved['length']} batches and now has {self.length}"
        if self.is_stream and not self._stateful and (goes_on or not saved["exhausted"]):
            return "the data is an iterator or an iterable dataset with no state_dict"
        if self.is_stream and goes_on and self._workers:
            return "a stateful loader does not keep its workers' random state"
        return None


def _unwrapped(iterable: Any) -> Any:
    is_bar = any(cls.__name__ == "tqdm" for cls in type(iterable).__mro__)
    return iterable.iterable if is_bar else iterable


def _length(iterable: object) -> int | None:
    try:
        return len(iterable) if isinstance(iterable, Sized) else None
    except (TypeError, NotImplementedError, OverflowError):
        return None


def _generators(loader: Any) -> list[Any]:
    owners = [loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None)]
    found = [getattr(owner, "generator", None) for owner in owners]
    kind = sys.modules["torch"].Generator
    return list({id(each): each for each in found if isinstance(each, kind)}.values())
