"""What ``tracker check`` finds out about a run folder. It changes nothing."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tracker._checkpoints import index, storage
from tracker._delivery.cursor import FOLDER, Cursor, cursor_path, read_cursor, sinks_of
from tracker._log.format import file_of
from tracker._log.history import BEGINNING, History
from tracker._log.liveness import is_open
from tracker._log.metadata import read_metadata
from tracker._log.reader import Damage, read_chunks, read_events
from tracker._remote.fetching import fetch_file
from tracker._shared.files import inside
from tracker._shared.plugins import installed
from tracker.errors import LogError
from tracker.events import Position

#: A file that the run stored is named after its checksum. A user's event may name any other.
_STORED_FILE = re.compile(r"media/[0-9a-f]{64}(\.\w+)?")


class Finding(NamedTuple):
    part: str
    summary: str
    problems: Sequence[str] = ()


def inspect_run(run_dir: Path) -> list[Finding]:
    alive = is_open(run_dir)
    history = History(run_dir, Damage(quiet=True))
    status = read_metadata(history).status(alive)
    return [
        Finding("status", status),
        _log(history),
        _media(history),
        _checkpoints(history),
        *_sinks(history),
    ]


def _finding(part: str, count: str, problems: Sequence[str]) -> Finding:
    return Finding(part, f"{'DAMAGED' if problems else 'whole'}, {count}", problems)


def _log(history: History) -> Finding:
    events = torn = 0
    for attempt in history.attempts.values():
        events += sum(1 for _ in read_events(attempt.path, 0, attempt.size, history.damage))
        chunks = read_chunks(attempt.path, 0, attempt.size, history.damage)
        torn += max((at + len(chunk) for at, chunk in chunks), default=0) < attempt.size
    count = f"{events:,} events in {len(history.attempts)} attempt(s)"
    if torn:
        count += f"; {torn} ended in mid-line, as a crash can leave it"
    return _finding("log", count, history.damage.messages)


def _media(history: History) -> Finding:
    events = history.events(metrics=False)
    paths = sorted(filter(_STORED_FILE.fullmatch, {file_of(event) or "" for event in events}))
    problems = []
    for path in paths:
        fetch_file(history.dir, path)
        try:
            with inside(history.dir, path).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != Path(path).stem:
                    problems.append(f"{path} does not match its checksum")
        except OSError as error:
            problems.append(f"{path}: {error.strerror}")
        except LogError as error:
            problems.append(str(error))
    return _finding("media", f"{len(paths)} file(s)", problems)


def _checkpoints(history: History) -> Finding:
    try:
        problems = [f"{path} is missing" for path in index.missing_files(history)]
    except (OSError, ValueError):
        problems = [f"{index.INDEX} is unreadable; the log stands in for it until the next save"]
    listed = index.read_index(history)
    files = {file.path: (each, file) for each in listed for file in storage.files_of(each)}
    damaged = [path for path, pair in files.items() if not storage.obtain(history.dir, *pair)]
    broken = [each for each in listed if any(f.path in damaged for f in storage.files_of(each))]
    kept = history.surviving(listed)
    for path in damaged:
        users = [each for each in broken if path in {f.path for f in storage.files_of(each)}]
        there = (history.dir / path).exists()
        problem = f"{path} {'does not match its checksum' if there else 'is missing'}"
        if others := [each.path for each in users if each.path != path]:
            problem += f"; it is needed by {', '.join(others)}"
        if not any(each in kept for each in users):
            problem += "; a resume or rewind has abandoned that, so the run does not need it"
        elif storage.INITIAL in path:
            problem += "; a resume makes it again, if the script builds the same frozen weights"
        problems.append(problem)
    steps = [
        f"step {each.step} ({', '.join(each.roles) if each in kept else 'abandoned'})"
        for each in listed
        if each not in broken
    ]
    intact = "; ".join(steps) or "none"
    return _finding(
        "checkpoints", f"and these are intact: {intact}" if problems else intact, problems
    )


def _is_between_lines(history: History, position: Position) -> bool:
    """A cursor is always between two lines, unless the bytes before it have changed."""
    attempt = history.attempts.get(position.attempt)
    if attempt is None:
        return position == BEGINNING
    if not 0 < position.offset < attempt.size:
        return position.offset in (0, attempt.size)
    with attempt.path.open("rb") as file:
        file.seek(position.offset - 1)
        return file.read(1) == b"\n"


def _sinks(history: History) -> Iterator[Finding]:
    cursors = {
        path: read_cursor(path) for path in sorted(inside(history.dir, FOLDER).glob("*.json"))
    }
    synced = {cursor_path(history.dir, sink) for sink in sinks_of(history)}
    for sink in sinks_of(history):
        unstarted = Cursor(name=sink.name, destination=sink.destination)
        cursors.setdefault(cursor_path(history.dir, sink), unstarted)
    for path, cursor in cursors.items():
        waiting = sum(len(batch) for _, batch in history.batches(cursor.done))
        # `sync` feeds the sinks that the run enabled by name, and not one that was only replayed to.
        command = "`tracker sync`" if path in synced else f"`tracker replay --to {cursor.name}`"
        if not _is_between_lines(history, max(cursor.done, cursor.offered)):
            summary = f"the log was cut or edited after it was fed; {command} sends what is left"
        elif history.changed(cursor.offered, cursor.view):
            summary = f"holds events that were abandoned since; {command} puts that right"
        elif waiting:
            summary = f"{waiting:,} events behind; {command} sends them"
        else:
            summary = "up to date"
        if path not in synced and cursor.name not in installed() and summary != "up to date":
            summary = (
                f"{summary.partition(';')[0]}; pass the sink to tracker.start again to feed it"
            )
        where = f" ({cursor.destination})" if cursor.destination else ""
        yield Finding(f"sink {cursor.name or path.stem}{where}", summary)
