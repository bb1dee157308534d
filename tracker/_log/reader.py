"""Reads the lines of a log file in bounded memory, however damaged the file is."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from tracker._log.format import (
    ATTEMPT_FILE,
    FORMAT,
    LOG_DIR,
    MAX_LINE,
    METRICS_PREFIX,
    Header,
    decode,
    file_name,
)
from tracker._shared.files import inside
from tracker._shared.text import warn
from tracker.errors import LogError
from tracker.events import Event, Start

CHUNK = 2**18
_PEEK = 2**14
_OTHER_LINE = re.compile(rb"\n(?!" + re.escape(METRICS_PREFIX) + rb")([^\n]+)")
_MOST_REPORTS = 20


class Damage:
    """Collects a message for each unreadable line, with its file and line number, and warns once."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._quiet = quiet
        self._found: dict[tuple[Path, int], str] = {}

    @property
    def messages(self) -> list[str]:
        return list(self._found.values())

    def report_gap(self, path: Path) -> None:
        """Names a file that is shorter than it was when a later attempt went on from it."""
        if (path, -1) not in self._found:
            self._found[path, -1] = f"{path} has lost its end, so the curves have a gap there"
            if not self._quiet:
                warn(self._found[path, -1])

    def report(self, path: Path, offset: int, problem: str) -> None:
        if (path, offset) in self._found or len(self._found) >= _MOST_REPORTS:
            return
        line = 1 + sum(block.count(b"\n") for block in _blocks(path, 0, offset, CHUNK))
        message = f"{path}, line {line}: {problem}; the line is skipped and the rest is read"
        if len(self._found) == _MOST_REPORTS - 1:
            message += "; further damage is not listed"
        self._found[path, offset] = message
        if not self._quiet:
            warn(message)


def attempt_numbers(run_dir: Path) -> list[int]:
    """Returns the attempts that have a log file, in order, or none if the folder holds no run."""
    folder = inside(run_dir, LOG_DIR)
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise LogError(f"cannot read {folder}: {error.strerror}; check its permissions") from None
    return sorted(int(match[1]) for match in map(ATTEMPT_FILE.fullmatch, names) if match)


def attempt_files(run_dir: Path) -> dict[int, Path]:
    return {n: inside(run_dir / LOG_DIR, file_name(n)) for n in attempt_numbers(run_dir)}


def unreadable(path: Path, error: OSError) -> LogError:
    return LogError(f"cannot read {path}: {error.strerror}; check the file")


def _blocks(path: Path, start: int, end: int, size: int) -> Iterator[bytes]:
    try:
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            while start < end:
                wanted = min(size, end - start)
                if wanted > CHUNK:  # end it with a line, or it would have to be copied
                    tail = os.pread(file.fileno(), _PEEK, start + wanted - _PEEK)
                    wanted -= len(tail.rpartition(b"\n")[2])
                if not (block := file.read(wanted)):
                    return
                start += len(block)
                yield block
    except OSError as error:
        raise unreadable(path, error) from None


def read_chunks(
    path: Path, start: int, end: int, damage: Damage, size: int = CHUNK
) -> Iterator[tuple[int, bytes]]:
    """Yields chunks of complete lines with their offsets. An unfinished last line is left out."""
    partial_line = bytearray()
    offset = read = start
    overlong = False
    for block in _blocks(path, start, end, size):
        read += len(block)
        first = block.find(b"\n")
        if not overlong and len(partial_line) + (len(block) if first < 0 else first) > MAX_LINE:
            damage.report(path, offset, "longer than the limit of 16 MiB")
            overlong = True
            partial_line.clear()
        if overlong:
            if first < 0:
                continue
            block, overlong = block[first + 1 :], False
            offset = read - len(block)
        if complete := block.rfind(b"\n") + 1:
            chunk = bytes(partial_line) + block[:complete]
            partial_line = bytearray(block[complete:])
            yield offset, chunk
            offset += len(chunk)
        else:
            partial_line += block


def parse_chunk(
    path: Path, offset: int, chunk: bytes, damage: Damage, *, metrics: bool = True
) -> Iterator[tuple[int, int, Event]]:
    """Yields each event with the offsets where its line starts and ends.

    ``metrics=False`` passes over the lines that ``run.log`` wrote, at the speed of a text search.
    """
    for start, line in _all_lines(chunk) if metrics else _other_lines(chunk):
        start += offset
        try:
            event = decode(line)
        except ValueError:
            if line.strip():
                damage.report(path, start, "not a valid event")
            continue
        if event.type != "header":
            yield start, start + len(line) + 1, event


def _all_lines(chunk: bytes) -> Iterator[tuple[int, bytes]]:
    start = 0
    for line in chunk.split(b"\n")[:-1]:
        yield start, line
        start += len(line) + 1


def _other_lines(chunk: bytes) -> Iterator[tuple[int, bytes]]:
    return ((match.start(), match[1]) for match in _OTHER_LINE.finditer(b"\n" + chunk))


def read_events(
    path: Path, start: int, end: int, damage: Damage, *, metrics: bool = True
) -> Iterator[tuple[int, int, Event]]:
    for offset, chunk in read_chunks(path, start, end, damage):
        yield from parse_chunk(path, offset, chunk, damage, metrics=metrics)


def read_start(path: Path, damage: Damage) -> Start | None:
    """Checks a file's header and returns its ``Start``, or None if that is damaged or missing."""
    seen = 0
    for offset, chunk in read_chunks(path, 0, 2 * MAX_LINE, damage, size=4096):
        if offset == 0:
            _check_format(path, chunk[: chunk.index(b"\n")])
        for _, _, event in parse_chunk(path, offset, chunk, damage):
            return event if isinstance(event, Start) else None
        if (seen := seen + chunk.count(b"\n")) > 2:
            break
    return None


def _check_format(path: Path, line: bytes) -> None:
    try:
        version = Header.model_validate(decode(line).model_dump()).format
    except ValueError:
        return  # reported as damage, like any other line
    if version > FORMAT:
        raise LogError(
            f"{path} has log format {version} and this release reads up to format {FORMAT}; "
            "upgrade tracker to open it"
        )
