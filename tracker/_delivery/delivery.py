"""Feeds one sink from the log, in order and at least once, and retries while it is unavailable."""

import errno
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tracker._bus import hooks_of
from tracker._delivery.cursor import cursor_path, read_cursor
from tracker._log.history import BEGINNING, History
from tracker._log.liveness import is_open
from tracker._log.metadata import read_metadata
from tracker._log.reader import CHUNK
from tracker._remote.fetching import with_file
from tracker._shared.files import FileLock
from tracker._shared.plugins import Plugin
from tracker._shared.secrets import mask_text
from tracker._shared.text import describe, locate, warn
from tracker._shared.urls import url_of
from tracker.errors import TrackerError
from tracker.events import Event, Position
from tracker.plugin import Retry, SinkContext

POLL_SECONDS = 0.5
_MOST_CHUNKS = 32
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 15.0
_LONGEST_PAUSE_AT_END = 1.0
_FAILURES_BEFORE_WARNING = 4


class DeliveryError(TrackerError):
    """A sink could not be brought up to date."""


def _is_transient(error: Exception) -> bool:
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return full or isinstance(error, Retry | ConnectionError | TimeoutError)


class Delivery:
    """Owns one sink's cursor, its lock, its view of the log and the timing of its retries."""

    def __init__(self, run_dir: Path, plugin: Plugin) -> None:
        self.name = plugin.name
        self._dir = run_dir
        self._sink = plugin.instance
        self._hooks = hooks_of(plugin)
        self._info = plugin.sink_info()
        self._ending = False
        self._give_up_at = float("inf")
        self._timeout = float("inf")
        self._wake = threading.Event()
        self._warned = False
        self._cursor_bytes = 0
        self._jitter = random.Random()  # the global generator may belong to training

    def follow(self) -> None:
        """Keeps up with a live run until ``finish`` is called. It runs on a thread, and never raises."""
        try:
            self._deliver(from_start=False, progress=None)
        except DeliveryError:
            pass  # out of time: whoever called `finish` says how to send the rest
        except BaseException as error:
            warn(f"plugin {self.name!r} raised and is switched off: {mask_text(locate(error))}")

    def finish(self, seconds: float) -> None:
        """Tells ``follow`` to deliver what is left and return, within ``seconds``."""
        self._ending = True
        self._give_up_at = time.monotonic() + seconds
        self._wake.set()

    def catch_up(
        self, *, from_start: bool, timeout: float, progress: Callable[[float], None] | None = None
    ) -> None:
        """Delivers the log as it stands. Gives up if the sink is unavailable for ``timeout`` seconds."""
        self._ending, self._timeout = True, timeout
        self._deliver(from_start, progress)

    def _deliver(self, from_start: bool, progress: Callable[[float], None] | None) -> None:
        self._path = cursor_path(self._dir, self._info)
        lock = FileLock(self._path.with_suffix(".lock"))
        with suppress(OSError):  # a read-only folder can still be replayed to somewhere else
            self._with_retries(self._acquire, lock)
        try:
            self._open(from_start)
            while True:
                ending, alive = self._ending, not self._ending or is_open(self._dir)
                self._advance(progress)
                if ending:
                    break
                self._wake.wait(POLL_SECONDS)
                self._wake.clear()
            if not alive:
                self._send_missing_end()
            self._call("on_close")
        finally:
            lock.release()

    def _acquire(self, lock: FileLock) -> None:
        if not lock.acquire(6.0):  # the follower of a killed attempt may be finishing
            raise Retry("another process is feeding it this run")

    def _open(self, from_start: bool) -> None:
        self._history = history = History(self._dir)
        self._cursor = cursor = read_cursor(self._path)
        cursor.name, cursor.destination = self.name, self._info.destination
        if cursor.state is not None and hasattr(self._sink, "load_state_dict"):
            self._sink.load_state_dict(cursor.state)
        if from_start:
            cursor.restart()
        starts = [attempt.start for attempt in history.attempts.values() if attempt.start]
        run_id = starts[-1].run_id if starts else ""
        context = SinkContext(self._dir, run_id, history.end.attempt, cursor.done == BEGINNING)
        if self._call("on_open", context) is True:
            cursor.restart()

    def _advance(self, progress: Callable[[float], None] | None) -> None:
        history, cursor = self._history, self._cursor
        history.refresh()
        if cursor.done == history.end == cursor.view:
            return
        if history.changed(cursor.offered, cursor.view):
            if "on_reset" in self._hooks and self._call("on_reset") is not False:
                cursor.restart()
                self._record_sink_state()
            cursor.offered = cursor.done = min(cursor.done, history.end)
        if history.attempts[history.end.attempt].start:  # else its rewind is still to be read
            cursor.view = history.end
        for position, events in self._batches():
            if time.monotonic() > self._give_up_at:
                raise DeliveryError(f"{self.name} ran out of time")
            if events:
                cursor.offered = max(cursor.offered, position)
                self._save()
                self._send(events)
            cursor.done = position
            if progress:
                progress(_fraction(history, position))
        self._save()

    def _batches(self) -> Iterator[tuple[Position, list[Event]]]:
        """Yields larger batches to a sink with a large state, which is saved once for each batch."""
        waiting: list[Event] = []
        chunks, position = 0, self._cursor.done
        for position, events in self._history.batches(self._cursor.done):
            waiting += events
            chunks += 1
            if chunks >= min(_MOST_CHUNKS, 8 * self._cursor_bytes // CHUNK):
                yield position, waiting
                waiting, chunks = [], 0
        if chunks:
            yield position, waiting

    def _send(self, events: Sequence[Event]) -> None:
        for event in events if url_of(self._dir) else ():
            self._with_retries(with_file, self._dir, event)
        self._call("on_events", events)
        if "on_event" in self._hooks:
            for event in events:
                self._call("on_event", event)
        self._call("on_flush")
        self._record_sink_state()

    def _record_sink_state(self) -> None:
        if hasattr(self._sink, "state_dict"):
            self._cursor.state = self._sink.state_dict()

    def _send_missing_end(self) -> None:
        """Supplies the ``End`` that a killed process could not write."""
        last = self._history.attempts[self._history.end.attempt]
        if self._cursor.killed_attempt == last.number or read_metadata(self._history).end:
            return
        if end := last.missing_end():
            self._send([end])
        self._cursor.killed_attempt = last.number
        self._save()

    def _save(self) -> None:
        with suppress(OSError):  # without a cursor, the next delivery only repeats more
            self._cursor_bytes = self._cursor.save(self._path)

    def _call(self, hook: str, *arguments: object) -> Any:
        """Calls each implementation, and returns the first result that is not None."""
        result = None
        for each in self._hooks.get(hook, ()):
            returned = self._with_retries(each.function, *arguments)
            result = returned if result is None else result
        return result

    def _with_retries(self, function: Callable[..., Any], *arguments: object) -> Any:
        failures, since = 0, time.monotonic()
        while True:
            try:
                return function(*arguments)
            except Exception as error:
                if not _is_transient(error):
                    raise
                if failures == 0 or getattr(error, "progressed", False):
                    failures, since = 0, time.monotonic()
                failures += 1
                self._back_off(error, failures, min(self._give_up_at, since + self._timeout))

    def _back_off(self, error: Exception, failures: int, limit: float) -> None:
        cause = mask_text(str(error) or describe(error))
        left = limit - time.monotonic()
        if left <= 0:
            raise DeliveryError(f"{self.name} is not available: {cause}")
        if failures == _FAILURES_BEFORE_WARNING and not self._warned:
            self._warned = True
            warn(f"{self.name} is not available ({cause}); the log keeps everything, retrying")
        longest = _LONGEST_PAUSE_AT_END if self._ending else _LONGEST_PAUSE
        pause = min(longest, _FIRST_PAUSE * 2 ** min(failures, 10)) * self._jitter.uniform(0.5, 1)
        self._wake.wait(min(left, max(pause, getattr(error, "after", 0.0))))
        self._wake.clear()


def _fraction(history: History, position: Position) -> float:
    before = sum(each.size for each in history.attempts.values() if each.number < position.attempt)
    return (before + position.offset) / max(1, history.size)


class DeliveryThreads:
    """Owns a delivery and a thread for each sink of a live run."""

    def __init__(self, run_dir: Path, plugins: Sequence[Plugin]) -> None:
        self.deliveries = [Delivery(run_dir, plugin) for plugin in plugins]
        self._threads = [
            threading.Thread(target=d.follow, name=f"tracker-{d.name}", daemon=True)
            for d in self.deliveries
        ]
        for thread in self._threads:
            thread.start()

    def finish(self, seconds: float) -> list[str]:
        """Waits for the deliveries, and names those that were still at work when time ran out."""
        deadline = time.monotonic() + seconds
        for delivery in self.deliveries:
            delivery.finish(seconds)
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        pairs = zip(self.deliveries, self._threads, strict=True)
        return [delivery.name for delivery, thread in pairs if thread.is_alive()]
