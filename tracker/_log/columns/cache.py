"""Caches parsed blocks under ``.cache/columns``. Any file there may be missing, torn or out of date.

A block is used only while the log still holds the bytes that it was made from. Their checksum shows
that, unless the file's stamp has not changed since the checksums were last compared.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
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
_HEADER_SIZE = struct.Struct("<Q")
_LARGEST_BLOCK = 2**28
_BUFFER_BYTES = 2**25
_UNUSABLE = (OSError, ValueError, LogError, struct.error)


class _Entry(Model):
    start: int
    end: int
    #: ``checksum`` covers the log's bytes, and ``seal`` the block's own file.
    checksum: int
    seal: int


class _Index(Model):
    version: int = 0
    stamp: Stamp | None = None
    entries: tuple[_Entry, ...] = ()


class _Header(Model):
    outline: Outline
    names: list[str]
    points: int
    lines: int


class BlockCache:
    """Owns the cached blocks of one attempt, which cover its file from the start with no gap."""

    def __init__(self, run_dir: Path, attempt: Attempt, settle_seconds: float) -> None:
        self._run_dir, self._attempt = run_dir, attempt
        self._stamp = settled_stamp(attempt.path, settle_seconds)
        self._entries: list[_Entry] = []
        self._writable = True
        self._buffer = np.empty(0, np.uint8)
        try:
            self._stored = _Index.model_validate_json(read_small(self._path("index.json")))
        except _UNUSABLE:
            self._stored = _Index()

    @cached_property
    def _folder(self) -> Path:
        return inside(self._run_dir, f"{FOLDER}/{self._attempt.number:04d}")

    def _path(self, name: str) -> Path:
        return inside(self._folder, name)

    @property
    def _end(self) -> int:
        return self._entries[-1].end if self._entries else 0

    def blocks(self) -> Iterator[Block]:
        """Yields the cached blocks, up to the first one that is no longer valid."""
        untouched = self._stamp is not None and self._stamp == self._stored.stamp
        for entry in self._stored.entries if self._stored.version == _VERSION else []:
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
        """Reads into a large shared buffer, since allocating small ones costs more than reading."""
        with path.open("rb") as file:
            size = min(_LARGEST_BLOCK, os.fstat(file.fileno()).st_size)
            if size > len(self._buffer):
                self._buffer = np.empty(
                    max(size, min(_BUFFER_BYTES, self._attempt.size // 4)), np.uint8
                )
            data, self._buffer = self._buffer[:size], self._buffer[size + -size % 8 :]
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
        if index == self._stored or not (self._entries or self._stored.entries):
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
    header = _Header(
        outline=block.outline, names=table.names, points=len(table.values), lines=len(table.steps)
    )
    text = header.model_dump_json().encode()
    text += b" " * (-len(text) % 8)  # so that the arrays are aligned
    arrays = [np.ascontiguousarray(getattr(table, name), dtype).data for name, dtype in _LAYOUT]
    return b"".join([_HEADER_SIZE.pack(len(text)), text, *arrays])


def _unpack(data: Any, entry: _Entry) -> Block:
    """Raises ``ValueError`` unless the file is complete and its parts fit each other."""
    if crc32c(data) != entry.seal:
        raise ValueError("not the listed block")
    at = _HEADER_SIZE.size + _HEADER_SIZE.unpack_from(data)[0]
    header = _Header.model_validate_json(data[_HEADER_SIZE.size : at].tobytes())
    counts = {"bounds": len(header.names) + 1, "values": header.points, "lines": header.points}
    if not (0 <= header.points <= len(data) and 0 <= header.lines <= len(data)):
        raise ValueError("impossible sizes")
    arrays = {}
    for name, dtype in _LAYOUT:
        arrays[name] = np.frombuffer(data, dtype, counts.get(name, header.lines), at)
        at += arrays[name].nbytes
    table = Table(header.names, **arrays)
    if not (
        (header.outline.start, header.outline.end) == (entry.start, entry.end)
        and (table.bounds[0], table.bounds[-1]) == (0, header.points)
        and (np.diff(table.bounds) > 0).all()
        and (not header.points or table.lines.max() < header.lines)
        and all(entry.start <= a < b <= entry.end for a, b, _ in header.outline.others)
    ):
        raise ValueError("its parts do not fit")
    return Block(header.outline, table, from_cache=True)
