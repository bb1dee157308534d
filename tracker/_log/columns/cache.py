"""Parsed blocks, kept under ``.cache/columns``. Any of it may be missing, torn or out of date.

A block is used only while the log holds the very bytes it was made from: their checksum says so, or
else the file's stamp is still the one that it had when the checksums were last compared.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from google_crc32c import value as crc32c
from numpy.typing import NDArray

from tracker._log.columns.block import Block, Outline
from tracker._log.columns.table import Table
from tracker._log.history import Attempt
from tracker._log.stamps import Stamp, checksum, settled_stamp
from tracker._shared.files import inside, read_small, write_atomically
from tracker.errors import LogError
from tracker.events import Model

FOLDER = ".cache/columns"
#: Raise it when a block's layout or meaning changes.
_VERSION = 1
_HEAD_SIZE = struct.Struct("<Q")
_LARGEST_BLOCK = 2**28
_ROOM = 2**25
_UNUSABLE = (OSError, ValueError, LogError, struct.error)


class _Entry(Model):
    start: int
    end: int
    #: Of the log's bytes, and of the block's own file.
    checksum: int
    seal: int


class _Index(Model):
    version: int = 0
    stamp: Stamp | None = None
    entries: tuple[_Entry, ...] = ()


class _Head(Model):
    outline: Outline
    names: list[str]
    points: int
    lines: int


class BlockCache:
    """One attempt's blocks, from the start of its file without a gap."""

    def __init__(self, run_dir: Path, attempt: Attempt) -> None:
        self._run_dir, self._attempt = run_dir, attempt
        self._relative = f"{FOLDER}/{attempt.number:04d}"
        self._stamp = settled_stamp(attempt.path)
        self._entries: list[_Entry] = []
        self._writable = True
        self._room = np.empty(0, np.uint8)
        try:
            self._found = _Index.model_validate_json(read_small(self._path("index.json")))
        except _UNUSABLE:
            self._found = _Index()

    def _path(self, name: str) -> Path:
        return inside(self._run_dir, f"{self._relative}/{name}")

    @property
    def _end(self) -> int:
        return self._entries[-1].end if self._entries else 0

    def blocks(self) -> Iterator[Block]:
        """The blocks that still hold, up to the first that does not."""
        untouched = self._stamp is not None and self._stamp == self._found.stamp
        for entry in self._found.entries if self._found.version == _VERSION else []:
            if not self._end == entry.start < entry.end <= self._attempt.size:
                return
            try:
                path = self._attempt.path
                if not untouched and checksum(path, entry.start, entry.end) != entry.checksum:
                    return
                block = _unpack(self._read(self._path(f"{entry.start}.bin")), entry)
            except _UNUSABLE:
                return
            self._entries.append(entry)
            yield block

    def _read(self, path: Path) -> NDArray[np.uint8]:
        """Blocks share large arrays, which get huge pages: small ones cost more than the reading."""
        with path.open("rb") as file:
            size = min(_LARGEST_BLOCK, os.fstat(file.fileno()).st_size)
            if size > len(self._room):
                self._room = np.empty(max(size, min(_ROOM, self._attempt.size // 4)), np.uint8)
            data, self._room = self._room[:size], self._room[size + -size % 8 :]
            return data[: file.readinto(data.data)]

    def add(self, block: Block) -> None:
        start, end = block.outline.start, block.outline.end
        if not self._writable or start != self._end:
            return
        data = _pack(block)
        try:
            write_atomically(self._path(f"{start}.bin"), data)
        except _UNUSABLE:
            self._writable = False
        else:
            entry = _Entry(start=start, end=end, checksum=block.outline.checksum, seal=crc32c(data))
            self._entries.append(entry)

    def save(self) -> None:
        """Lists the blocks that were used or added, and removes the rest."""
        index = _Index(version=_VERSION, stamp=self._stamp, entries=tuple(self._entries))
        if index == self._found or not (self._entries or self._found.entries):
            return
        with suppress(*_UNUSABLE):
            path = self._path("index.json")
            write_atomically(path, index.model_dump_json().encode())
            listed = {f"{entry.start}.bin" for entry in self._entries}
            for name in os.listdir(path.parent):
                if name.endswith(".bin") and name not in listed:
                    os.unlink(path.parent / name)


_LAYOUT = (
    ("bounds", "<i8"),
    ("values", "<f8"),
    ("steps", "<i8"),
    ("times", "<f8"),
    ("lines", "<u4"),
    ("offsets", "<u4"),
)


def _pack(block: Block) -> bytes:
    table = block.table
    head = _Head(
        outline=block.outline, names=table.names, points=len(table.values), lines=len(table.steps)
    )
    text = head.model_dump_json().encode()
    text += b" " * (-len(text) % 8)  # so that the arrays are aligned
    arrays = [np.ascontiguousarray(getattr(table, name), dtype).data for name, dtype in _LAYOUT]
    return b"".join([_HEAD_SIZE.pack(len(text)), text, *arrays])


def _unpack(data: Any, entry: _Entry) -> Block:
    """Raises ``ValueError`` unless the file is whole and its parts fit each other."""
    if crc32c(data) != entry.seal:
        raise ValueError("not the listed block")
    at = _HEAD_SIZE.size + _HEAD_SIZE.unpack_from(data)[0]
    head = _Head.model_validate_json(data[_HEAD_SIZE.size : at].tobytes())
    counts = {"bounds": len(head.names) + 1, "values": head.points, "lines": head.points}
    if not (0 <= head.points <= len(data) and 0 <= head.lines <= len(data)):
        raise ValueError("impossible sizes")
    arrays = {}
    for name, dtype in _LAYOUT:
        arrays[name] = np.frombuffer(data, dtype, counts.get(name, head.lines), at)
        at += arrays[name].nbytes
    table = Table(head.names, **arrays)
    if not (
        (head.outline.start, head.outline.end) == (entry.start, entry.end)
        and (table.bounds[0], table.bounds[-1]) == (0, head.points)
        and (np.diff(table.bounds) > 0).all()
        and (not head.points or table.lines.max() < head.lines)
        and all(entry.start <= a < b <= entry.end for a, b, _ in head.outline.others)
    ):
        raise ValueError("its parts do not fit")
    return Block(head.outline, table)
