"""Detects changes to a log file, for the caches that readers keep."""

import os
import time

from google_crc32c import extend

#: A file's size, inode, mtime and ctime. No tool can set the ctime back.
Stamp = tuple[int, int, int, int]
#: File systems count time in ticks, so a write just after a recent one may leave the same stamp.
SETTLE_SECONDS = 2.0
_PIECE = 2**19


def stamp_of(path: str | os.PathLike[str]) -> Stamp:
    status = os.lstat(path)
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def settled_stamp(path: str | os.PathLike[str], seconds: float = SETTLE_SECONDS) -> Stamp | None:
    """Returns a stamp that any later write will change, or None. Call it before reading."""
    stamp = stamp_of(path)
    return stamp if time.time() - stamp[-1] / 1e9 > seconds else None


def checksum(path: str | os.PathLike[str], start: int, end: int) -> int:
    """Returns the CRC-32C of those bytes of the file."""
    crc = 0
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        while start < end and (piece := os.pread(descriptor, min(_PIECE, end - start), start)):
            crc = extend(crc, piece)
            start += len(piece)
    finally:
        os.close(descriptor)
    return crc
