"""The batches of one pass, and getting back to the middle of them after a resume.

Replay makes the iterator under the random state of the pass's start and discards the batches
already done: exact for any map-style dataset, at the price of loading them. An iterable with
``state_dict`` is told where it was instead, and a ``Resumable`` plans the rest of the pass itself.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import nullcontext
from time import monotonic
from typing import Any, TypedDict

from tracker._run.process import signals
from tracker._shared.foreign import loaded
from tracker._shared.resumable import WAS_STARTED, PlannedPass, Resumable
from tracker._state import rng
from tracker.errors import UsageError

END: Any = object()
_FIRST_REPORT_SECONDS, _REPORT_SECONDS = 3.0, 15.0


class SavedSource(TypedDict):
    #: The name of the data's class.
    kind: str
    length: int | None
    done: int
    exhausted: bool
    #: The random state when the pass began: the global one, and that of the loader's generators.
    start: dict[str, Any] | None
    #: The result of the data's own ``state_dict``, or a ``Resumable``'s position.
    own: Any


class Source:
    """Owns the iterator of one pass and the count of batches taken from it."""

    def __init__(self, iterable: Iterable[Any], *, alone: bool = False) -> None:
        """``alone`` says that no other rank makes this pass."""
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise UsageError(f"run.steps needs batches to iterate over, not {iterable!r}")
        self._iterable = iterable
        #: What a progress bar wraps, or the iterable itself.
        self.data: Any = _unwrapped(iterable)
        utils = loaded("torch.utils.data")
        self.is_loader = utils is not None and isinstance(self.data, utils.DataLoader)
        dataset = self.data.dataset if self.is_loader else self.data
        self.is_stream = isinstance(
            dataset, (Iterator, utils.IterableDataset) if utils else Iterator
        )
        self._workers = self.data.num_workers if self.is_loader else 0
        # Workers' random state is not in a stateful loader's state, so those are replayed.
        self._stateful = hasattr(self.data, "state_dict") and hasattr(self.data, "load_state_dict")
        self._stateful &= self.is_stream or not self._workers
        self.is_resumable = isinstance(self.data, Resumable)
        self._alone = alone
        self._planned: PlannedPass | None = None
        self._all_have: Callable[[bool], bool] | None = None
        self.length = None if self.is_resumable else _length(iterable)
        self.done = 0
        self.exhausted = False
        self._iterator: Iterator[Any] | None = None
        self._ahead: list[Any] = []
        self._start: dict[str, Any] = {}

    def replace(self, data: Any) -> None:
        """Takes the data as a checkpoint had it, if repeated code has made it differently."""
        if data is not None and data is not self.data:
            if self._iterable is self.data:
                self._iterable = data
            else:
                self._iterable.iterable = data  # type: ignore[attr-defined]
            self.data = data
        self.length = None if self.is_resumable else _length(self.data) or self.length

    def mark_start(self) -> None:
        self._start = self._random_state()

    def _random_state(self) -> dict[str, Any]:
        return {"rng": rng.capture(), "own": [g.get_state() for g in self._generators()]}

    def _generators(self) -> list[Any]:
        batch_sampler = getattr(self.data, "batch_sampler", None)
        owners = [
            self.data,
            *(getattr(each, "sampler", None) for each in (self.data, batch_sampler)),
        ]
        found = [getattr(owner, "generator", None) for owner in owners] if self.is_loader else []
        return list({id(each): each for each in found if hasattr(each, "get_state")}.values())

    def _go_back_to(self, start: dict[str, Any]) -> None:
        rng.restore(start["rng"])
        for generator, state in zip(self._generators(), start["own"], strict=False):
            generator.set_state(state)

    def begin(self, numbers: Counter[str], phase: str) -> None:
        """Has a ``Resumable`` plan a new pass, unless ``seek`` has gone back into an old one."""
        if self.is_resumable and self._planned is None:
            numbers[name := f"{phase}/{self.data._identity()}"] += 1
            self._plan(numbers[name])

    def _plan(self, number: int, done: int = 0, position: Any = None) -> PlannedPass:
        planned: PlannedPass = self.data._plan(number, self._alone, done, position)
        self._planned, self.length = planned, planned.length
        if self.is_stream:
            self.length = _length(self.data)
        return planned

    def end_with_others(self, all_have: Callable[[bool], bool]) -> None:
        """Ends a ``Resumable``'s pass at the same batch on all ranks, which else wait for each other.

        A stream's length is not known, so there ``all_have`` is asked about each batch.
        """
        if self._planned and self.is_stream:
            self._all_have = all_have
        elif self._planned and (common := self._planned.common_length) is not None:
            self.length, self._all_have = common, lambda own: own and self.done < common

    def _fetch(self) -> Any:
        batch = self._fetch_own()
        return batch if self._all_have is None or self._all_have(batch is not END) else END

    def _fetch_own(self) -> Any:
        if self._iterator is not None:
            return next(self._iterator, END)
        with self._shield():
            if self._workers and not self.is_resumable and vars(self.data).pop(WAS_STARTED, False):
                # Starting persistent workers draws a seed, which the first run had drawn already.
                now = self._random_state()
                iter(self.data)
                self._go_back_to(now)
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
        elif self._iterator is None or self._all_have:
            batch = self._fetch()
        else:
            batch = next(self._iterator, END)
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
        own = self.data.state_dict() if keeps else None
        if self._planned and mid_pass:
            own = self._planned.position(self.done)
        return {
            "kind": type(self.data).__name__,
            "length": self.length,
            "done": self.done if mid_pass else 0,
            "exhausted": self.exhausted,
            "start": self._start if mid_pass else None,
            "own": own,
        }

    def seek(self, saved: SavedSource, say: Callable[[str], object]) -> None:
        """Goes to the saved batch. ``say`` is told of the progress if that takes long."""
        if saved["start"]:
            self._start = saved["start"]
            self._go_back_to(self._start)
        own = saved["own"] if saved["kind"] == type(self.data).__name__ else None
        if self.is_resumable:
            if saved["start"]:  # between passes it has no place to go back to
                self._discard(self._plan(1, saved["done"], own).replayed, say)
                self.done = saved["done"]
            return
        if self._stateful and own is not None:
            self.data.load_state_dict(own)
            self.done = saved["done"]
            if self.done:  # now, since making an iterator draws from the global generator
                with self._shield():
                    self._iterator = iter(self._iterable)
                if self.is_loader and not self.is_stream and self.done == self.length:
                    self._ahead.append(END)  # a finished stateful loader would begin again
        self._discard(saved["done"] - self.done, say)

    def mismatch(self, saved: SavedSource) -> str | None:
        """After ``seek``, this says why the batches that follow are certain to be others."""
        if self._planned and self._planned.position(self.done) is not None:
            return self._planned.inexact
        if saved["done"] and saved["length"] != self.length:
            return f"the data had {saved['length']} batches and now has {self.length}"
        return None

    def risk(self) -> str | None:
        """Says why the batches after a resume may differ, and what to do."""
        if self._planned and self._planned.position(self.done) is not None:
            return None
        if self._workers and self.data.persistent_workers:
            return "persistent workers keep a random state; use tracker.data.DataLoader"
        if self.is_stream and not self._stateful:
            return (
                "the data is an iterator or a stream with no state_dict; give run.steps the "
                "loader itself, or a stream that has state_dict"
            )
        if self.is_stream and self._workers:
            return "a stateful loader loses its workers' random state; use tracker.data.DataLoader"
        return None

    def _discard(self, batches: int, say: Callable[[str], object]) -> None:
        began = monotonic()
        due = began + _FIRST_REPORT_SECONDS
        cure = "; to resume at once, use tracker.data.DataLoader"
        if self.is_stream:
            cure += " on a stream that has state_dict, with as many ranks and workers each time"
        for count in range(1, batches + 1):
            if self.next() is END:
                return
            if (now := monotonic()) >= due:
                left = (now - began) / count * (batches - count)
                say(
                    f"catching up: {count:,} of {batches:,} finished batches are loaded again, "
                    f"with about {left:,.0f} s to go{cure}"
                )
                due, cure = now + _REPORT_SECONDS, ""


def _unwrapped(iterable: Any) -> Any:
    is_bar = any(cls.__name__ == "tqdm" for cls in type(iterable).__mro__)
    return iterable.iterable if is_bar else iterable


def _length(iterable: object) -> int | None:
    try:
        return len(iterable) if isinstance(iterable, Sized) else None
    except (TypeError, NotImplementedError, OverflowError):
        return None
