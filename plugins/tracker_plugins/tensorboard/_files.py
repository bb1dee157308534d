"""Writes a run's event files: a main one that grows, and a small one with the hyperparameters.

The main file is cut back to its last flushed size after a crash, so each record is in it once.
Whenever it is truncated, it gets a new name, which makes a running TensorBoard read it anew.
"""

import os
import re
import time
from pathlib import Path

from tracker.plugin import SinkContext, write_atomically
from tracker_plugins.tensorboard._protos import Record
from tracker_plugins.tensorboard._records import framed

_FOLDER = "tensorboard"
# The first number changes when the file is written from the start, and the second when it is cut.
_MAIN_FILE = re.compile(r"events\.out\.tfevents\.(\d+)\.(\d+)\.tracker")
# TensorBoard keeps the first hyperparameters it reads, so a changed config must replace a file.
_HYPERPARAMETERS = "events.out.tfevents.0.tracker-hparams"
_MAX_BUFFERED = 2**20
# Without this version, the Python readers take a step that goes back as a reason to drop points.
_VERSION_RECORD = framed(Record(file_version="brain.Event:2").SerializeToString())


class EventFiles:
    """Owns the main file's name, size and buffer. A call that fails on a full disk can be repeated."""

    def __init__(self, context: SinkContext) -> None:
        self._context = context
        self._generation = self._truncations = self._size = 0
        self._buffer = bytearray()
        self._synced = True
        self._hyperparameters: bytes | None = None

    def state(self) -> tuple[int, int]:
        return self._generation, self._size

    def restore(self, state: object) -> bool:
        """Goes back to a flushed state. Returns False if the file no longer holds that much."""
        found = {
            int(m[1]): int(m[2]) for name in self._names() if (m := _MAIN_FILE.fullmatch(name))
        }
        match state:
            case [int(build), int(size)] if build in found and size > 0:
                self._generation, self._truncations, self._size = build, found[build], size
            case _:
                return False
        path = self._main_file()
        excess = path.stat().st_size - size
        if excess > 0:
            self._truncations += 1
            os.truncate(path, size)
            path.rename(self._main_file())
        return excess >= 0

    def reset(self) -> None:
        """Removes this sink's files. Any that the user's own writer put in the folder stay."""
        for name in self._names():
            if _MAIN_FILE.fullmatch(name) or name == _HYPERPARAMETERS:
                (self._context.path(_FOLDER) / name).unlink(missing_ok=True)
        self._generation, self._truncations, self._size = time.time_ns(), 0, 0
        self._buffer = bytearray(_VERSION_RECORD)
        self._hyperparameters = None

    def append(self, record: bytes) -> None:
        self._buffer += framed(record)

    def set_hyperparameters(self, record: bytes) -> None:
        self._hyperparameters = _VERSION_RECORD + framed(record)

    def write_if_full(self) -> None:
        if len(self._buffer) > _MAX_BUFFERED:
            self._write(sync=False)

    def flush(self) -> None:
        if self._hyperparameters:
            write_atomically(self._path(_HYPERPARAMETERS), self._hyperparameters, durable=True)
            self._hyperparameters = None
        if self._buffer or not self._synced:
            self._write(sync=True)

    def _write(self, *, sync: bool) -> None:
        path = self._main_file()
        if not self._size:
            path.parent.mkdir(exist_ok=True)
            path.touch()
        with path.open("r+b") as file:
            file.seek(self._size)  # over whatever a failed write left
            file.write(self._buffer)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        self._size += len(self._buffer)
        self._buffer.clear()
        self._synced = sync

    def _path(self, name: str) -> Path:
        return self._context.path(f"{_FOLDER}/{name}")

    def _main_file(self) -> Path:
        return self._path(f"events.out.tfevents.{self._generation}.{self._truncations}.tracker")

    def _names(self) -> list[str]:
        return [path.name for path in self._context.path(_FOLDER).glob("events.out.tfevents.*")]
