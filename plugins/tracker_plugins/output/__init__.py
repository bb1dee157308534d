"""Keeps what the script prints in the run's log."""

import threading
from collections import deque
from contextlib import suppress
from itertools import groupby

from pydantic import Field

from tracker import Run, TrackerError, events, hookimpl, plugin
from tracker_plugins.output import printing
from tracker_plugins.output._budget import Budget
from tracker_plugins.output._lines import Lines
from tracker_plugins.output._masking import Masker

_INTERVAL = 0.25


class OutputKeeper:
    """Keeps what the script prints, with secrets masked and progress bars collapsed."""

    class Options(plugin.Options):
        max_bytes: int = Field(
            default=2**22,
            ge=1024,
            le=2**30,
            description="The most that an attempt keeps: its first lines, and its last.",
        )

    def __init__(self, options: Options) -> None:
        """Owns a thread that does all the work, so that a print only appends to a queue."""
        self._options = options
        self._listener: printing.Listener | None = None

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        if run.rank != 0:
            return
        self._listener = printing.early.pop() if printing.early else printing.Listener()
        self._lines = {name: Lines() for name in printing.STREAMS}
        self._masker = Masker()
        self._budget = Budget(self._options.max_bytes, self._masker.mask)
        self._ready: deque[events.Output] = deque()
        # This is never held during `run.emit`: a hook holds the run's lock and then takes this one.
        self._lock = threading.RLock()
        self._ended = threading.Event()
        threading.Thread(None, self._work, "tracker-output", (run,), daemon=True).start()

    @hookimpl
    def on_record(self, event: events.Event) -> None:
        if self._listener and isinstance(event, events.Config):
            self._masker.learn(event.values)
        elif self._listener and isinstance(event, events.Output):
            with self._lock:
                if self._ready and self._ready[0].text is event.text:
                    self._ready.popleft()

    @hookimpl(tryfirst=True)
    def on_run_end(self, run: Run) -> None:
        if self._listener is None:
            return
        self._ended.set()
        self._listener.close()
        with self._lock:
            self._collect()
            for name, lines in self._lines.items():
                self._ready += self._budget.spend(name, lines.finish())
            rest, self._listener = [*self._ready, *self._budget.finish()], None
        for event in rest:
            run.emit(event)

    def _work(self, run: Run) -> None:
        with suppress(TrackerError):  # the run has ended
            while not self._ended.wait(_INTERVAL):
                with self._lock:
                    self._collect()
                    ready = list(self._ready)
                for event in ready:
                    if not self._ended.is_set():
                        run.emit(event)

    def _collect(self) -> None:
        pieces = self._listener.take() if self._listener else []
        for name, group in groupby(pieces, key=lambda piece: piece[0]):
            text = self._lines[name].add("".join(text for _, text in group))
            self._ready += self._budget.spend(name, text)
