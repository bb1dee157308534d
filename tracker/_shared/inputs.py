"""Tells the runs that are open in this process what it reads of other runs."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tracker._shared.urls import location_of
from tracker.errors import UsageError
from tracker.events import Event, Input

#: For the folder of each open run, the function that records an event in it.
listeners: dict[Path, Callable[[Event], None]] = {}


def announce(source: Path, used: Input) -> None:
    """A run that reads its own files has no input."""
    for run_dir, emit in list(listeners.items()):
        if location_of(run_dir.resolve()) != location_of(source.resolve()):
            with suppress(UsageError):  # the run is ending
                emit(used)
