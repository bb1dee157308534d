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
#: In a folder that a run links to, this file has the path of that run.
BACK_LINK = ".run"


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
        if stat.S_ISLNK(mode) and points_back(current):
            continue
        if part in ("..", "/", "//") or "\0" in part or stat.S_IFMT(mode) not in _PLAIN:
            raise LogError(
                f"{relative!r} is not a plain file or folder inside {folder}; "
                "links are not followed, so put the real thing there"
            )
    return path


def points_back(link: Path) -> bool:
    """Whether the link leads to a folder that ``tracker.start`` has marked as this run's."""
    marker = link / BACK_LINK
    try:
        plain = stat.S_ISREG(os.lstat(marker).st_mode) and link.name == "checkpoints"
        return plain and read_small(marker, 4096) == os.fsencode(link.parent.resolve())
    except OSError:
        return False


def is_same_file(descriptor: int, path: Path) -> bool:
    """Whether an open file still has that name. If the file system cannot tell, it has."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError)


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
        self.is_supported = True
        self._descriptor: int | None = None

    def acquire(self, timeout: float = 0.0) -> bool:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        _locks.add(self)
        deadline = time.monotonic() + timeout
        while (taken := _try_flock(self._descriptor, fcntl.LOCK_EX)) is False:
            if time.monotonic() >= deadline:
                self.release()
                return False
            time.sleep(0.02)
        self.is_supported = taken is not None
        return True

    def release(self) -> None:
        _locks.discard(self)
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def fileno(self) -> int:
        assert self._descriptor is not None
        return self._descriptor

    @property
    def is_in_place(self) -> bool:
        """Whether it is held, and its folder has not been moved or deleted since."""
        return self._descriptor is not None and is_same_file(self._descriptor, self.path)

    def is_held(self) -> bool | None:
        """Whether any process holds it, or None if the file system has no locks."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return False
        try:
            free = _try_flock(descriptor, fcntl.LOCK_SH)
            return None if free is None else not free
        finally:
            os.close(descriptor)


def _try_flock(descriptor: int, kind: int) -> bool | None:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None  # the file system has no locks, as with Lustre and some NFS
    return True


_locks: set[FileLock] = set()


def _drop_inherited_locks() -> None:
    # A DataLoader worker that kept its copy would make a dead trainer look alive.
    for lock in list(_locks):
        lock.release()


os.register_at_fork(after_in_child=_drop_inherited_locks)
