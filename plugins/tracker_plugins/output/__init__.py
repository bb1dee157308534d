"""Keeps what the script prints in the run's log."""

import threading
from contextlib import suppress

from pydantic import Field

from tracker import Run, TrackerError, events, hookimpl, plugin
from tracker_plugins.output import printing
from tracker_plugins.output._backlog import Backlog
from tracker_plugins.output._lines import Lines
from tracker_plugins.output.forwarding import Forwarder

_INTERVAL = 0.25
_CLOSE_TIMEOUT = 1.0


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
        """A print masks its lines and adds them to a file, and a thread moves them to the log."""
        self._options = options
        self._listener: printing.Listener | None = None
        self._forwarder = Forwarder()

    @hookimpl
    def on_record(self, run: Run, event: events.Event) -> None:
        if isinstance(event, events.Start) and run.rank == 0:
            self._begin(run, event)
        elif isinstance(event, events.Start):
            self._forwarder.begin(run.rank, run.emit)
        elif self._listener and isinstance(event, events.Output):
            with self._lock:
                self._backlog.recorded(event)

    def _begin(self, run: Run, start: events.Start) -> None:
        context = plugin.SinkContext(run.dir, run.id, start.attempt, False)
        path = context.path(f"last-output-{start.attempt:04d}.jsonl")
        self._backlog = Backlog(path, self._options.max_bytes)
        self._lines = {name: Lines() for name in printing.STREAMS}
        # This is never held during `run.emit`: a hook holds the run's lock and then takes this one.
        self._lock = threading.RLock()
        self._busy = False
        self._ended = threading.Event()
        self._listener = printing.early.pop() if printing.early else printing.Listener()
        self._listener.notify = self._collect
        self._collect()
        self._thread = threading.Thread(None, self._work, "tracker-output", (run,), daemon=True)
        self._thread.start()

    @hookimpl(tryfirst=True)
    def on_run_end(self, run: Run) -> None:
        self._forwarder.close()
        if self._listener is None:
            return
        self._ended.set()
        self._thread.join(_CLOSE_TIMEOUT)
        self._listener.close()
        with self._lock:
            self._collect()
            self._listener = None
            self._release()
            for name, lines in self._lines.items():
                self._backlog.add(name, lines.finish())
        for event in self._backlog.due(ending=True):
            run.emit(event)
        self._backlog.close()

    def _work(self, run: Run) -> None:
        with suppress(TrackerError):  # the run has ended
            while not self._ended.wait(_INTERVAL):
                with self._lock:
                    self._release()
                    self._backlog.shrink_file()
                    due = self._backlog.due(ending=False)
                for event in due:
                    if not self._ended.is_set():
                        run.emit(event)

    def _collect(self) -> None:
        with self._lock:
            if self._busy or not self._listener:
                return  # a signal handler is printing, and the loop below will get to that
            try:
                self._busy = True
                for name, text in self._listener.take():
                    if text:
                        self._release(but=name)
                        self._backlog.add(name, self._lines[name].add(text))
                    else:
                        self._backlog.set_unfinished(name, self._lines[name].unfinished)
            finally:
                self._busy = False

    def _release(self, but: printing.Stream | None = None) -> None:
        for name, lines in self._lines.items():
            if name != but:
                self._backlog.add(name, lines.release())
