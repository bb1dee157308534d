"""How the other ranks find rank 0's watchdog when only rank 0 opens a run, as under the adapters.

The address goes through the job's own store, once the script has imported torch by itself.
"""

import atexit
import json
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from tracker._shared.foreign import loaded
from tracker._watchdog.client import Address

_KEY = "tracker/watchdog"
_LONGEST_PAUSE = 2.0


def place_in_job() -> tuple[int, int]:
    """Returns this process's rank and the number of ranks, by its process group or by torchrun."""
    dist = loaded("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdigit() and size.isdigit() else (0, 1)


class Search:
    """Owns a thread that tries ``attempt`` on the job's store, until that returns True."""

    def __init__(self, attempt: Callable[[Any], bool]) -> None:
        self._attempt, self._store = attempt, None
        self._is_done, self._stopped = False, threading.Event()
        self._thread = threading.Thread(target=self._run, name="tracker-search", daemon=True)
        self._thread.start()
        _searches.append(self)

    def _run(self) -> None:
        pause = 0.02
        while not self.try_once() and not self._stopped.wait(pause):
            pause = min(pause * 1.2, _LONGEST_PAUSE)

    def try_once(self) -> bool:
        with suppress(Exception):
            if not self._is_done:
                self._store = self._store or _store()
                self._is_done = self._store is not None and self._attempt(self._store)
        return self._is_done

    def stop(self) -> bool:
        """Returns whether it had not been stopped before."""
        was_on = not self._stopped.is_set()
        self._stopped.set()
        self._thread.join(_LONGEST_PAUSE)
        return was_on


_searches: list[Search] = []


def call_off() -> None:
    """The ranks are opening a run together, and need no search."""
    while _searches:
        _searches.pop().stop()


atexit.register(call_off)  # a thread that is inside torch at the exit aborts the process


def _store() -> Any:
    if not loaded("torch") or not (dist := loaded("torch.distributed")):
        return None
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return dist.TCPStore(host, port, timeout=timedelta(seconds=2), wait_for_workers=False)
    return dist.distributed_c10d._get_default_store() if dist.is_initialized() else None


def publish(address: Address) -> Search:
    return Search(lambda store: store.set(_KEY, json.dumps(address)) or True)


def look_up(on_found: Callable[[Address], None]) -> Search:
    def attempt(store: Any) -> bool:
        if not store.check([_KEY]):
            return False
        address = Address(*json.loads(store.get(_KEY)))
        # torchrun's store outlives a restart, so this may be an earlier attempt's address.
        socket.create_connection(address[:2], _LONGEST_PAUSE).close()
        on_found(address)
        return True

    return Search(attempt)
