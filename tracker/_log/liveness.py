"""Who has a run open: a lock, and a heartbeat for hosts that cannot see each other's locks."""

import os
import time
from contextlib import suppress
from pathlib import Path

from tracker._shared.files import FileLock, inside, read_small, write_atomically
from tracker._shared.resume_policy import refusal
from tracker.errors import LogError
from tracker.events import Model

BEAT_SECONDS = 5.0
_STALE_SECONDS = 60.0
_LOCK = ".lock"
_HEARTBEAT = ".heartbeat"


class _Beat(Model):
    host: str
    pid: int
    time: float


def hostname() -> str:
    return os.uname().nodename


def _last_beat(run_dir: Path) -> _Beat | None:
    try:
        return _Beat.model_validate_json(read_small(inside(run_dir, _HEARTBEAT), 4096))
    except (OSError, ValueError, LogError):
        return None


def _beats_elsewhere(beat: _Beat | None) -> bool:
    return bool(beat and beat.host != hostname() and abs(time.time() - beat.time) < _STALE_SECONDS)


def is_open(run_dir: Path) -> bool:
    return FileLock(run_dir / _LOCK).is_held() or _beats_elsewhere(_last_beat(run_dir))


class RunLock:
    """Holds a run for this process, or raises an error that names the holder."""

    def __init__(self, run_dir: Path) -> None:
        self._dir = run_dir
        self._lock = FileLock(inside(run_dir, _LOCK))
        try:
            # Readers take the lock for an instant to see whether the run is alive.
            free = self._lock.acquire(patience=0.5)
        except OSError as error:
            raise LogError(
                f"cannot write to {run_dir}: {error.strerror}; give a folder that can be written to"
            ) from None
        if not free or self._still_beats_elsewhere():
            self._lock.release()
            beat = _last_beat(run_dir)
            holder = f"process {beat.pid} on {beat.host}" if beat else "another process"
            raise refusal(run_dir, "in_use", holder=holder)
        self.beat()

    def _still_beats_elsewhere(self) -> bool:
        # A job that was just moved to this host leaves a fresh heartbeat too, so wait for the next.
        first = _last_beat(self._dir)
        if not _beats_elsewhere(first):
            return False
        time.sleep(BEAT_SECONDS * 1.5)
        return _last_beat(self._dir) not in (first, None)

    def beat(self) -> None:
        beat = _Beat(host=hostname(), pid=os.getpid(), time=time.time())
        with suppress(OSError):
            write_atomically(self._dir / _HEARTBEAT, beat.model_dump_json().encode())

    def release(self) -> None:
        with suppress(OSError):
            (self._dir / _HEARTBEAT).unlink()
        self._lock.release()
