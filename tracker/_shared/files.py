"""File operations that survive a crash and stay inside the run folder."""

import fcntl
import os
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tracker._shared.urls import parse_url
from tracker.errors import LogError

PARTIAL = ".partial"


def run_path(dir: str | os.PathLike[str]) -> Path:
    """Returns the absolute path of a run folder that the user named, or of a URL's local folder."""
    if url := parse_url(dir):
        return url.folder()
    return Path(dir).expanduser().absolute()


def inside(folder: Path, relative: str) -> Path:
    """Returns ``folder / relative``, unless that leads out of the folder or to a pipe or device."""
    path = folder / relative
    current = folder
    for part in Path(relative).parts:
        current = current / part
        try:
            mode = os.lstat(current).st_mode
        except (OSError, ValueError):
            mode = stat.S_IFREG
        if part in ("..", "/", "//") or "\0" in part or stat.S_IFMT(mode) not in _PLAIN:
            raise LogError(
                f"{relative!r} is not a plain file or folder inside {folder}; "
                "links are not followed, so put the real thing there"
            )
    return path


_PLAIN = (stat.S_IFREG, stat.S_IFDIR)


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Opens a file that takes the place of ``path`` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.getpid()}-{threading.get_native_id()}-{path.name}{PARTIAL}")
    partial.unlink(missing_ok=True)
    try:
        with partial.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise
    if durable:
        with suppress(OSError):  # some network file systems cannot sync a folder
            fsync_path(path.parent)


def write_atomically(path: Path, data: bytes, *, durable: bool = False) -> None:
    """Readers see the old contents or the new, never a part. ``durable`` also syncs to disk."""
    with replacing(path, durable=durable) as file:
        file.write(data)


def read_small(path: Path, limit: int = 64 * 2**20) -> bytes:
    """Reads a bookkeeping file, cut at ``limit`` so that a huge one just fails to parse."""
    with path.open("rb") as file:
        return file.read(min(limit, os.fstat(file.fileno()).st_size))


class FileLock:
    """An exclusive lock that ends with its process, even if that has forked. It owns its file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    def acquire(self, timeout: float = 0.0) -> bool:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        _locks.add(self)
        deadline = time.monotonic() + timeout
        while not _try_flock(self._descriptor, fcntl.LOCK_EX):
            if time.monotonic() >= deadline:
                self.release()
                return False
            time.sleep(0.02)
        return True

    def release(self) -> None:
        _locks.discard(self)
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def is_held(self) -> bool:
        """Whether any process holds it."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return False
        try:
            return not _try_flock(descriptor, fcntl.LOCK_SH)
        finally:
            os.close(descriptor)


def _try_flock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # a file system without locks, as Lustre can be: the heartbeat has to do
    return True


_locks: set[FileLock] = set()


def _drop_inherited_locks() -> None:
    # A DataLoader worker that kept its copy would make a dead trainer look alive.
    for lock in list(_locks):
        lock.release()


os.register_at_fork(after_in_child=_drop_inherited_locks)
