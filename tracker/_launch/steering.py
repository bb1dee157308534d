"""Asking a live run to save or to stop, and waiting until it has."""

import os
import time
from pathlib import Path

from tracker._checkpoints.index import read_index
from tracker._delivery import requests
from tracker._log.history import History
from tracker._log.liveness import is_open
from tracker._log.metadata import read_metadata
from tracker._log.reader import read_events
from tracker._remote.fetching import whole_lines
from tracker._remote.store import open_store
from tracker._remote.views import local_run
from tracker._shared.files import inside, write_atomically
from tracker._shared.urls import location_of, url_of
from tracker.errors import TrackerError, UsageError
from tracker.events import Checkpoint, Position, Request

_POLL_SECONDS, _POLL_SECONDS_AT_A_URL = 0.1, 1.0


def ask(run_dir: Path, action: requests.Action, timeout: float | None) -> Checkpoint | None:
    """Returns the checkpoint that was saved. A run with nothing attached stops without one."""
    name, id, began = location_of(run_dir), os.urandom(8).hex(), time.monotonic()
    history, is_alive = _look(name)
    if not is_alive:
        raise UsageError(f"{name} is not running, so there is nothing to {action}")
    attempt, read, taken = None, 0, None
    while True:
        own = history.attempts[max(history.starts, default=history.end.attempt)]
        if own.number != attempt:  # the job has been started again, or this is the first look
            attempt, read, taken = own.number, whole_lines(own.path), None
            _send(run_dir, requests.key_of(attempt, action, id))
        for _, end, event in read_events(own.path, read, own.size, history.damage, metrics=False):
            read = end
            if isinstance(event, Request) and event.id == id:
                if event.refused:
                    raise UsageError(f"{name} cannot {action}: {event.refused}")
                taken = Position(own.number, end)
        saved = [each for each in read_index(history) if taken and each.position >= taken]
        if saved and action == "save":
            return saved[-1]
        if not is_alive:
            metadata = read_metadata(history)
            if action == "stop" and (taken or metadata.status(alive=False) == "finished"):
                return saved[-1] if saved else None
            reason = metadata.end and (metadata.end.reason or metadata.end.status)
            raise TrackerError(
                f"{name} ended before it could {action} ({reason or 'the process died'}); "
                "if something starts it again, ask again"
            )
        if timeout is not None and time.monotonic() > began + timeout:
            raise TrackerError(
                f"{name} has not done that within {timeout:g} s. The request stands, and takes "
                "effect after a training step; `tracker show --stacks` tells whether the run hangs"
            )
        time.sleep(_POLL_SECONDS_AT_A_URL if url_of(run_dir) else _POLL_SECONDS)
        history, is_alive = _look(name)


def _look(name: str) -> tuple[History, bool]:
    folder = local_run(name)
    is_alive = is_open(folder)  # this comes first, so that the log of an ended run is whole
    return History(folder), is_alive


def _send(run_dir: Path, key: str) -> None:
    if url := url_of(run_dir):
        open_store(url).write(key, b"")
    else:
        write_atomically(inside(run_dir, key), b"")
