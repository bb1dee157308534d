"""Notices that a plain run folder has turned slow, by timing a write that training never waits for."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tracker._shared.text import warn
from tracker._shared.urls import url_of

_HUNG_SECONDS = 3.0
_SLOW_SECONDS = 0.25
#: A busy machine makes one write slow now and then.
_SLOW_IN_A_ROW = 3


class SlowDiskWatch:
    """Owns the count of slow writes, and whether the warning has been given."""

    def __init__(self, run_dir: Path) -> None:
        self._dir = run_dir
        self._slow_writes = 0
        self._silent = url_of(run_dir) is not None  # its user has taken the advice already

    def time(self, write: Callable[[], None]) -> None:
        # The warning comes from another thread, because this write may never return.
        timer = threading.Timer(_HUNG_SECONDS, self._warn)
        timer.daemon = True
        with suppress(RuntimeError):  # no thread can start while the interpreter exits
            timer.start()
        began = time.monotonic()
        write()
        timer.cancel()
        self._slow_writes = self._slow_writes + 1 if time.monotonic() - began > _SLOW_SECONDS else 0
        if self._slow_writes >= _SLOW_IN_A_ROW:
            self._warn()

    def _warn(self) -> None:
        if not self._silent:
            self._silent = True
            warn(
                f"writes to {self._dir} have turned slow, and training waits for each one. On a "
                "network disk, give runs a file:// URL in place of the folder: they are then "
                "written to the local disk and copied there in the background"
            )
