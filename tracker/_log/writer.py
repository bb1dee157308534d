"""Writing one attempt's file: one ``write`` call an event, with no buffer for a kill to lose."""

import errno
import os
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from tracker._log.format import LOG_DIR, Header, encode, file_name
from tracker._log.metadata import RunMetadata
from tracker._shared.files import fsync_path, inside
from tracker._shared.text import warn
from tracker.errors import LogError
from tracker.events import Alert, Event, Position, Start


class LogWriter:
    """Owns one attempt's open file, the count of lost events, and the run's current metadata.

    It has no lock. Each write is one append, so threads cannot mix their lines, but they must take
    turns with persistent events, which change ``metadata``.
    """

    def __init__(
        self, run_dir: Path, start: Start, metadata: RunMetadata | None = None, rank: int = 0
    ) -> None:
        self.metadata = metadata or RunMetadata()
        #: Events that could not be written.
        self.lost = 0
        self._unsynced: deque[str] = deque(maxlen=10_000)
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
        return Position(self._attempt, os.fstat(self._descriptor).st_size)

    def write(self, event: Event) -> bool:
        """Returns False if the disk refused the event, which is then counted as lost."""
        line = encode(event)
        try:
            written = os.write(self._descriptor, line)
        except OSError as error:
            return self._lose(error.strerror)
        if written < len(line):
            with suppress(OSError):  # or the next line would be glued to this partial one
                os.ftruncate(self._descriptor, self.position.offset - written)
            return self._lose(os.strerror(errno.ENOSPC))
        if event._persistent:
            self.metadata.apply(event, self.position)
        return True

    def _lose(self, cause: str | None) -> bool:
        self.lost += 1
        if self.lost == 1:
            warn(
                f"cannot write to {self.path}: {cause}. Training goes on, and events are lost "
                "until there is room again."
            )
        return False

    def count_lost(self) -> None:
        """Counts an event that could not even be made, as when its device or its file failed."""
        self.lost += 1

    def report_losses(self, step: int) -> Alert | None:
        """Records the gap in the log itself once the disk takes events again, and returns that."""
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
        if self.rank == 0 and position.offset - self._metadata_offset >= after_bytes:
            self.metadata.position, self._metadata_offset = position, position.offset
            self.metadata.save(self.dir)

    def sync(self) -> None:
        while self._unsynced:
            with suppress(OSError):
                fsync_path(self.dir / self._unsynced.popleft())
        os.fsync(self._descriptor)
        with suppress(OSError):  # some network file systems cannot sync a folder
            fsync_path(self.path.parent)

    def close(self) -> None:
        with suppress(OSError):
            self.sync()
        self.save_metadata()
        os.close(self._descriptor)
        self._descriptor = -1
