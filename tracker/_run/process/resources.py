"""The lock, follower process and background thread that an open run keeps."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from tracker._delivery.follower import Follower
from tracker._log.liveness import HEARTBEAT_SECONDS, RunLock
from tracker._record.summary import leave_summary
from tracker._run.process.slow_disk import SlowDiskWatch
from tracker._shared.plugins import Plugin
from tracker.events import Position

_TICK_SECONDS = 0.25


class Resources:
    """Owns the run's lock, its follower and its background thread. Only rank 0 has the first two."""

    def __init__(self, run_dir: Path, lock: RunLock | None, sinks: Sequence[Plugin]) -> None:
        self._dir, self._lock, self._sinks = run_dir, lock, sinks
        self._follower: Follower | None = None
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()

    def start(self, tasks: Sequence[Callable[[], None]]) -> None:
        """The thread runs ``tasks`` four times a second, and keeps up the heartbeat."""
        if self._lock:
            self._follower = Follower(self._dir, self._sinks)
            tasks = [*tasks, self._follower.revive]
        thread = threading.Thread(None, self._run, "tracker-housekeeping", (tasks,), daemon=True)
        thread.start()
        self._thread = thread

    def _run(self, tasks: Sequence[Callable[[], None]]) -> None:
        next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
        disk = SlowDiskWatch(self._dir)
        while not self._stop.wait(_TICK_SECONDS):
            for task in tasks:
                with suppress(Exception):  # whatever goes wrong, the heartbeat must go on
                    task()
            if self._lock and time.monotonic() >= next_heartbeat:
                next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
                disk.time(self._lock.write_heartbeat)

    def stop_thread(self) -> None:
        self._stop.set()
        if self._thread:
            self._thread.join()

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()

    def wait_for_sinks(self, end: Position, seconds: float) -> None:
        if self._follower:
            if seconds:
                leave_summary(self._dir)  # which makes the first `tracker ls` quick
            self._follower.finish(end, seconds)
