"""A rank's own shards, on their way to the run's URL from a node with a disk of its own."""

import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tracker._checkpoints.storage import PARTS
from tracker._remote.store import Store, open_store
from tracker._shared.files import inside
from tracker._shared.text import describe, warn
from tracker._shared.urls import Url

_RETRY_SECONDS = 2.0


class ShardSender:
    """Owns a thread, and the files that it is still to send.

    If the store is slow, ranks that each took their newest file might never complete one checkpoint.
    So they agree on the next one only when all are idle, and hold its files open until they are sent.
    """

    def __init__(self, url: Url, run_dir: Path) -> None:
        self._url, self._dir = url, run_dir
        self._held: dict[str, BinaryIO] = {}
        self._wanted: list[str] = []
        self._sent: set[str] | None = None
        self._wake, self._closed, self._has_warned = threading.Event(), False, False
        threading.Thread(target=self._work, name="tracker-shards", daemon=True).start()

    @property
    def is_idle(self) -> bool:
        return not self._held

    def add(self, paths: Sequence[str], *, is_agreed: bool) -> None:
        if is_agreed:
            self._held = {path: inside(self._dir, path).open("rb") for path in paths}
        self._wanted = [*paths, *self._wanted]
        self._wake.set()

    def keep_only(self, needed: Iterable[str]) -> None:
        """These are sent too, in this order, when there is time."""
        self._wanted = [*needed]

    def close(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._next() and time.monotonic() < deadline:
            self._wake.set()
            time.sleep(0.02)
        if path := self._next():
            warn(f"{self._url} did not get {path} from this node; the next start here sends it")
        self._closed = True
        self._wake.set()

    def _next(self) -> str | None:
        unsent = (path for path in [*self._held, *self._wanted] if path not in (self._sent or ()))
        return next((p for p in unsent if p in self._held or (self._dir / p).exists()), None)

    def _work(self) -> None:
        while not self._closed:
            self._wake.wait(_RETRY_SECONDS)
            self._wake.clear()
            try:
                if self._held or self._next():
                    self._send_all(open_store(self._url))
            except Exception as error:
                if not self._has_warned:
                    self._has_warned = True
                    warn(f"{describe(error)}. Training goes on; retrying")
        for file in self._held.values():
            file.close()

    def _send_all(self, store: Store) -> None:
        self._sent = set(store.sizes(PARTS)) if self._sent is None else self._sent
        while not self._closed and (path := self._next()):
            with suppress(FileNotFoundError), self._open(path) as file:
                store.upload(path, file)
                self._sent.add(path)
        if self._sent.issuperset(held := self._held):
            for file in held.values():
                file.close()
            held.clear()

    def _open(self, path: str) -> BinaryIO:
        if held := self._held.get(path):
            held.seek(0)
            return open(held.fileno(), "rb", closefd=False)
        return inside(self._dir, path).open("rb")
