"""Writes a run's plain-text summary, ``RUN/Stats``.

The file is a body that only grows, then an ending that each flush rewrites. The state holds the
body's size, so whatever a crash or a full disk left beyond it is overwritten.
"""

import os
from collections.abc import Sequence
from typing import Any

from tracker import hookimpl
from tracker.events import Event
from tracker.plugin import SinkContext
from tracker_plugins.stats._report import Report


class StatsSink:
    """Writes each epoch's times and means, the status and the best result to RUN/Stats."""

    def __init__(self) -> None:
        """Owns the report, the size of the body on disk, and the text that is not written yet."""
        self._saved: object = None
        self._size = 0
        self._unwritten: list[str] = []

    def load_state_dict(self, state: object) -> None:
        self._saved = state

    def state_dict(self) -> dict[str, Any]:
        return {"size": self._size, "report": self._report.state()}

    @hookimpl
    def on_open(self, context: SinkContext) -> bool:
        self._context = context
        self.on_reset()
        if context.from_start:
            return False
        path = context.path("Stats")
        match self._saved:
            case {"size": int(size), "report": state} if (
                path.is_file()
                and 0 <= size < path.stat().st_size
                and (report := Report.restored(state))
            ):
                self._size, self._report = size, report
                return False
        return True

    @hookimpl
    def on_events(self, events: Sequence[Event]) -> None:
        self._unwritten.extend(filter(None, map(self._report.add, events)))

    @hookimpl
    def on_flush(self) -> None:
        body = "".join(self._unwritten).encode()
        descriptor = os.open(self._context.path("Stats"), os.O_RDWR | os.O_CREAT, 0o666)
        with open(descriptor, "r+b") as file:
            file.seek(self._size)
            file.write(body + self._report.ending().encode())
            file.truncate()
            if body:  # the ending can always be made again from the state
                os.fsync(descriptor)
        self._size += len(body)
        self._unwritten.clear()

    @hookimpl
    def on_reset(self) -> bool:
        self._size, self._report = 0, Report()
        self._unwritten.clear()
        return True
