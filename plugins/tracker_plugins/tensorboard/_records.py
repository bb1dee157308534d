"""Reads and writes the framing of an event file: a length and a body, each with a checksum."""

import functools
import mmap
import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import google_crc32c
from google.protobuf.message import DecodeError

from tracker_plugins.tensorboard._protos import Record

_HEADER = struct.Struct("<QI")
# A header can only begin with a length that is not 0 and fits in 32 bits.
_MAYBE_HEADER = re.compile(rb"(?s)(?=(?!\0{4}).{4}\0{4}.{4})")


def _with_checksum(data: bytes) -> bytes:
    """Appends the masked CRC-32C. tensorboardX computes it in pure Python, which is slow."""
    crc: int = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.lru_cache(maxsize=1024)
def _header(length: int) -> bytes:
    return _with_checksum(struct.pack("<Q", length))


def framed(record: bytes) -> bytes:
    # tensorboardX's RecordWriter cannot go on with an existing file.
    return _header(len(record)) + _with_checksum(record)


def read_records(path: Path, problems: list[str]) -> Iterator[Any]:
    """Yields the intact records of a file. After a damaged one, it searches for the next."""
    try:
        with path.open("rb") as file:
            if not os.fstat(file.fileno()).st_size:
                return
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        problems.append(f"{path} cannot be read: {error.strerror}")
        return
    offset, damaged = 0, []
    with data:
        while offset < len(data):
            end = _record_end(data, offset)
            if offset + _HEADER.size > len(data) or (end and end > len(data)):
                problems.append(f"{path} is cut short at byte {offset}; what came before is read")
                break
            if end and (record := _parse(data[offset + _HEADER.size : end])) is not None:
                yield record
            else:
                damaged.append(offset)
            offset = end or _next_header(data, offset + 1)
    if damaged:
        more = f" and in {len(damaged) - 1} more places" if damaged[1:] else ""
        problems.append(f"{path} is damaged at byte {damaged[0]}{more}; the rest is read")


def _record_end(data: mmap.mmap, offset: int) -> int | None:
    if offset + _HEADER.size > len(data):
        return None
    header = data[offset : offset + _HEADER.size]
    length: int = _HEADER.unpack(header)[0]
    return offset + _HEADER.size + length + 4 if _with_checksum(header[:-4]) == header else None


def _next_header(data: mmap.mmap, offset: int) -> int:
    while found := _MAYBE_HEADER.search(data, offset):
        if _record_end(data, found.start()):
            return found.start()
        offset = found.start() + 1
    return len(data)


def _parse(body: bytes) -> Any:
    if _with_checksum(body[:-4]) == body:
        with suppress(DecodeError):
            return Record.FromString(body[:-4])
    return None
