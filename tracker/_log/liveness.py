"""Who has a run open: a lock, and a heartbeat for where locks do not work or cannot be seen."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tracker._shared.files import FileLock, inside, read_small, write_atomically
from tracker._shared.resume_policy import refusal
from tracker.errors import LogError
from tracker.events import Model

HEARTBEAT_SECONDS = 5.0
STALE_SECONDS = 60.0
#: The reason that stands in for the last event of an attempt that wrote none.
DIED = "the process died"
_LOCK = ".lock"
_HEARTBEAT = ".heartbeat"


class _Heartbeat(Model):
    host: str
    pid: int
    time: float


def hostname() -> str:
    return os.uname().nodename


def _last_heartbeat(run_dir: Path) -> _Heartbeat | None:
    try:
        return _Heartbeat.model_validate_json(read_small(inside(run_dir, _HEARTBEAT), 4096))
    except (OSError, ValueError, LogError):
        return None


def _may_go_on(beat: _Heartbeat | None, has_locks: bool) -> bool:
    """On this host the lock tells, if the file system has any, and otherwise the process's id."""
    return beat is not None and (
        beat.host != hostname() or (not has_locks and _is_running(beat.pid))
    )


def _is_running(pid: int) -> bool:
    import psutil

    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except (psutil.Error, ValueError, OverflowError):
        return False


def is_open(run_dir: Path) -> bool:
    held = FileLock(run_dir / _LOCK).is_held()
    if held or not (beat := _last_heartbeat(run_dir)):
        return bool(held)
    return abs(time.time() - beat.time) < STALE_SECONDS and _may_go_on(beat, held is not None)


def copy_heartbeat(run_dir: Path, beat_time: float | None) -> None:
    """Makes a copy of a run look as open as its original, whose lock it cannot see on any host."""
    if beat_time is None:
        (run_dir / _HEARTBEAT).unlink(missing_ok=True)
    else:
        beat = _Heartbeat(host="", pid=0, time=beat_time)
        write_atomically(run_dir / _HEARTBEAT, beat.model_dump_json().encode())


#: For each run that this process has open, a function that writes what it still holds back.
before_reading: dict[Path, Callable[[], None]] = {}


class RunLock:
    """Owns the run's lock and heartbeat files. If they are taken, an error names the holder."""

    def __init__(self, run_dir: Path, sleep: Callable[[float], None] = time.sleep) -> None:
        self._dir = run_dir
        self._lock = FileLock(inside(run_dir, _LOCK))
        try:
            # Readers take the lock for an instant to see whether the run is alive.
            free = self._lock.acquire(timeout=0.5)
        except OSError as error:
            raise LogError(
                f"cannot write to {run_dir}: {error.strerror}; give a folder that can be written to"
            ) from None
        if not free or self._heartbeat_goes_on(sleep):
            self._lock.release()
            beat = _last_heartbeat(run_dir)
            holder = f"process {beat.pid} on {beat.host}" if beat else "another process"
            raise refusal(run_dir, "in_use", holder=holder)
        self.write_heartbeat()

    def _heartbeat_goes_on(self, sleep: Callable[[float], None]) -> bool:
        # A heartbeat's age proves nothing: a job may just have moved here, or a clock may be off.
        first = _last_heartbeat(self._dir)
        if not _may_go_on(first, self._lock.is_supported):
            return False
        sleep(HEARTBEAT_SECONDS * 1.5)
        return _last_heartbeat(self._dir) not in (first, None)

    def write_heartbeat(self) -> None:
        if not self._lock.is_in_place:
            return  # it would make a new folder at the old path
        beat = _Heartbeat(host=hostname(), pid=os.getpid(), time=time.time())
        with suppress(OSError):
            write_atomically(self._dir / _HEARTBEAT, beat.model_dump_json().encode())

    def release(self) -> None:
        with suppress(OSError):
            (self._dir / _HEARTBEAT).unlink()
        self._lock.release()
