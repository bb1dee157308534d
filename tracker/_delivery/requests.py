"""Requests to a live run. Each is an empty file, whose name says all that there is to it.

The name holds the attempt that it is for, so a request that nobody took up never stops a later one.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

from tracker._remote.store import Store
from tracker._shared.files import inside, write_atomically
from tracker.errors import LogError
from tracker.events import Request

FOLDER = ".requests"
Action = Literal["save", "stop"]
_NAME = re.compile(r"([0-9]{4,9})-(save|stop)-([0-9a-f]{16})")


def key_of(attempt: int, action: Action, id: str) -> str:
    return f"{FOLDER}/{attempt:04d}-{action}-{id}"


def take(run_dir: Path, attempt: int) -> list[Request]:
    """Removes the folder's requests, and returns those for this attempt."""
    found = []
    with suppress(OSError, LogError):
        for match in map(_NAME.fullmatch, os.listdir(folder := inside(run_dir, FOLDER))):
            if match:
                (folder / match[0]).unlink()
                if int(match[1]) == attempt:
                    found.append(Request.model_validate({"action": match[2], "id": match[3]}))
    return found


def fetch(store: Store, run_dir: Path, attempt: int, known: set[str]) -> None:
    """Moves this attempt's requests from the URL to the folder. A bucket may refuse to delete them."""
    for match in map(_NAME.fullmatch, store.children(FOLDER).keys() - known):
        if match and int(match[1]) == attempt:
            write_atomically(inside(run_dir, f"{FOLDER}/{match[0]}"), b"")
            known.add(match[0])
            store.discard([f"{FOLDER}/{match[0]}"])
