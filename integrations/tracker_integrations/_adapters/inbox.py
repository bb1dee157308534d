"""Carries calls from worker processes to the one that holds the run, through a file.

A file works for forked, spawned and unrelated processes alike, and keeps what a killed worker sent.
Its maker creates it anew, for its own user only, and reads no other file, so pickle is safe here.
"""

import fcntl
import os
import pickle
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tracker_integrations._adapters.unsupported import skip

_INTERVAL = 0.1
_LONGEST_WAIT = 120.0


class Inbox:
    """Owns the file, and a thread that passes each call in it to ``handle``."""

    def __init__(self, path: Path, handle: Callable[..., object]) -> None:
        path.unlink(missing_ok=True)
        self._file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "rb", 0)
        self._path, self._handle = path, handle
        self._lock = threading.RLock()
        self._closed = threading.Event()
        threading.Thread(target=self._work, name="tracker-inbox", daemon=True).start()

    def _work(self) -> None:
        while not self._closed.wait(_INTERVAL):
            with suppress(OSError):
                self.drain()

    def drain(self) -> None:
        with self._lock:
            if self._file.closed or not os.fstat(self._file.fileno()).st_size:
                return
            fcntl.flock(self._file, fcntl.LOCK_EX)
            try:
                size = os.fstat(self._file.fileno()).st_size
                with open(self._file.fileno(), "rb", closefd=False) as calls:
                    calls.seek(0)
                    while calls.tell() < size:
                        self._handle(*pickle.load(calls))
            except Exception as error:
                skip("a worker's call", error)
            finally:
                os.ftruncate(self._file.fileno(), 0)
                fcntl.flock(self._file, fcntl.LOCK_UN)

    def close(self) -> None:
        self._closed.set()
        with self._lock, suppress(OSError):
            self._path.unlink(missing_ok=True)
            self.drain()
            self._file.close()


def send(path: Path, *call: Any, wait: bool = False) -> None:
    """With ``wait``, it returns once the call has been made, so that its files may be deleted."""
    data = pickle.dumps(call)
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW), "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(data)
        file.flush()
        size = file.tell()
        fcntl.flock(file, fcntl.LOCK_UN)
        deadline = time.monotonic() + _LONGEST_WAIT
        while wait and os.fstat(file.fileno()).st_size >= size and time.monotonic() < deadline:
            time.sleep(0.005)
