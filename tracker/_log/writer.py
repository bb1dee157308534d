"""Writing one attempt's file: one ``write`` call an event, with no buffer for a kill to lose."""

import errno
import os
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from tracker._log.format import LOG_DIR, Header, encode, file_name
from tracker._log.metadata import RunMetadata
from tracker._shared.files import fsync_path, inside, is_same_file
from tracker._shared.secrets import mask_text
from tracker._shared.text import warn
from tracker.errors import LogError
from tracker.events import Alert, Event, Position, Start

_MOST_BACKLOG = 100_000


def _masked(event: Event) -> Event:
    return event.model_copy(
        update={name: mask_text(getattr(event, name)) for name in event._quotes}
    )


class LogWriter:
    """Owns one attempt's open file, the count of lost events, and the run's current metadata.

    An ordinary write takes no lock. It is one append, so threads cannot mix their lines, but they
    must take turns with persistent events, which change ``metadata``.
    """

    def __init__(
        self, run_dir: Path, start: Start, metadata: RunMetadata | None = None, rank: int = 0
    ) -> None:
        self.metadata = metadata or RunMetadata()
        #: Events that could not be written.
        self.lost = 0
        self._unsynced: deque[str] = deque(maxlen=10_000)
        self._backlog: deque[bytes] = deque()
        self._backlog_lock = threading.Lock()
        self._reported = 0
        self._metadata_offset = 0
        self.dir = run_dir
        self._attempt = start.attempt
        self.rank = rank
        self.path = inside(run_dir, f"{LOG_DIR}/{file_name(start.attempt, rank)}")
        opening = encode(Header(run_id=start.run_id, attempt=start.attempt, rank=rank))
        opening += encode(start)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # Another node may still have its file from an attempt that rank 0 never began.
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_EXCL if rank == 0 else 0)
            self._descriptor = os.open(self.path, flags, 0o666)
            if os.write(self._descriptor, opening) < len(opening):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            raise LogError(
                f"cannot create {self.path}: {error.strerror}; "
                "give a folder that can be written to and has room"
            ) from None
        self.metadata.apply(start, self.position)

    @property
    def position(self) -> Position:
        try:
            return Position(self._attempt, os.fstat(self._descriptor).st_size)
        except OSError as error:
            if error.errno != errno.ESTALE or not self._reopen():
                raise
            return self.position

    @property
    def is_in_place(self) -> bool:
        """Whether the run's folder still has the name that it was opened under."""
        return is_same_file(self._descriptor, self.path)

    def current_dir(self) -> Path:
        """Returns the run's folder. If that has been renamed, the open log tells its new name."""
        if not self.is_in_place:
            with suppress(OSError):
                path = Path(os.readlink(f"/proc/self/fd/{self._descriptor}"))
                if is_same_file(self._descriptor, path) and path.parent.name == LOG_DIR:
                    self.path, self.dir = path, path.parent.parent
                    if self.rank == 0:
                        warn(
                            f"the run's folder is now {self.dir}, and the run goes on there; "
                            "afterwards, `tracker sync` on it feeds the sinks"
                        )
        return self.dir

    def write(self, event: Event) -> bool:
        """Returns False if the disk refused the event, which is then counted as lost."""
        is_written = self.append(encode(_masked(event) if event._quotes else event))
        if is_written and event._persistent:
            with suppress(OSError):
                self.metadata.apply(event, self.position)
        return is_written

    def append(self, line: bytes) -> bool:
        try:
            if self._backlog:
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            if (written := os.write(self._descriptor, line)) < len(line):
                self._undo(written)
        except OSError as error:
            if error.errno != errno.ESTALE or len(self._backlog) >= _MOST_BACKLOG:
                return self._lose(error)
            self._backlog.append(line)
            self.write_backlog()
        return True

    def _undo(self, written: int) -> NoReturn:
        with suppress(OSError):  # or the next line would be glued to this partial one
            os.ftruncate(self._descriptor, self.position.offset - written)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def write_backlog(self) -> None:
        """Writes the lines that met a stale file handle, as NFS gives for a while after a failover."""
        with self._backlog_lock, suppress(OSError):
            if self._backlog and self._reopen():
                while self._backlog:
                    if (written := os.write(self._descriptor, line := self._backlog[0])) < len(
                        line
                    ):
                        self._undo(written)
                    self._backlog.popleft()

    def _reopen(self) -> bool:
        try:
            fresh = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
        except OSError:
            return False
        os.dup2(fresh, self._descriptor, inheritable=False)  # other threads may hold the number
        os.close(fresh)
        return True

    def _lose(self, error: OSError) -> bool:
        self.lost += 1
        if self.lost == 1:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            warn(
                f"cannot write to {self.path}: {error.strerror}. Training goes on, and events are "
                f"lost until {'there is room' if full else 'the disk works'} again."
            )
        return False

    def count_lost(self) -> None:
        """Counts an event that could not even be made, as when its device or its file failed."""
        self.lost += 1

    def report_losses(self, step: int) -> Alert | None:
        """Records the gap in the log itself once the disk takes events again, and returns that."""
        self.write_backlog()
        if not (gap := self.lost - self._reported):
            return None
        message = f"{gap} events could not be written"
        alert = Alert(step=step, time=time.time(), kind="lost_events", message=message)
        if not self.write(alert):
            self.lost -= 1
            return None
        self._reported = self.lost
        return alert

    def sync_later(self, path: str) -> None:
        """Has ``sync`` make a file of the run durable, along with the event that names it."""
        self._unsynced.append(path)

    def save_metadata(self, after_bytes: int = 0) -> None:
        """Updates the cache of metadata, if the log has grown that much since the last time."""
        position = self.position
        due = position.offset - self._metadata_offset >= after_bytes
        if due and self.rank == 0 and self.is_in_place:
            self.metadata.position, self._metadata_offset = position, position.offset
            self.metadata.save(self.dir)

    def sync(self) -> None:
        self.write_backlog()
        if self._backlog:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        while self._unsynced:
            with suppress(OSError):
                fsync_path(self.dir / self._unsynced.popleft())
        os.fsync(self._descriptor)
        with suppress(OSError):  # some network file systems cannot sync a folder
            fsync_path(self.path.parent)

    def close(self) -> None:
        with suppress(OSError):
            self.sync()
        with suppress(OSError):
            self.save_metadata()
        self.lost += len(self._backlog)
        os.close(self._descriptor)
        self._descriptor = -1
