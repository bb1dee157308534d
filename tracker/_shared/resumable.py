"""What ``run.steps`` and a loader that can find its own place tell each other."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

#: A resume sets this attribute on a loader whose persistent workers had been started.
WAS_STARTED = "_tracker_was_started"

_epoch = ContextVar("epoch", default=0)


class PlannedPass:
    """One pass of a ``Resumable``, from its beginning or from where it was left."""

    #: This rank's batches in the whole pass, if that is known.
    length: int | None = None
    #: If some ranks have a batch more than others, this is the number that all of them have.
    common_length: int | None = None
    #: How many finished batches it gives again, which the caller must discard.
    replayed = 0
    #: Why the batches may differ from those of an uninterrupted pass.
    inexact: str | None = None

    def position(self, done: int) -> Any:
        """Returns plain data from which the pass can go on, now that ``done`` batches are used."""
        return None

    def indices(self, number: int) -> Any:
        """Returns the indices of this rank's batch with that number, from 1, if it has any."""
        return None


class Resumable:
    """A loader whose batches depend only on its settings and on the number of the pass."""

    def _identity(self) -> str:
        """Returns a name that is the same for a loader that is built again in the same way."""
        raise NotImplementedError

    def _plan(self, number: int, alone: bool, done: int = 0, position: Any = None) -> PlannedPass:
        """Decides what the next ``iter`` gives. A rank that is ``alone`` gets all of the data."""
        raise NotImplementedError


def current_epoch() -> int:
    """Returns the epoch of ``run.epochs`` that the caller is in, or else 0."""
    return _epoch.get()


@contextmanager
def within_epoch(epoch: int) -> Iterator[None]:
    _epoch.set(epoch)
    try:
        yield
    finally:
        _epoch.set(0)
