"""A run's status, config, tags and goal, as its persistent events add up to them.

The writer keeps the result in a cache file, so that opening a long run reads only the log's tail. The
cache may be deleted at any time.
"""

import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from tracker._log.format import LOG_DIR, file_name
from tracker._log.history import BEGINNING, History
from tracker._log.reader import read_events
from tracker._shared.files import inside, read_small, write_atomically
from tracker.errors import LogError
from tracker.events import (
    Alert,
    Config,
    End,
    Event,
    Failure,
    Goal,
    Horizon,
    Note,
    Parameters,
    Parent,
    Position,
    Start,
    Status,
    Tags,
)

_CACHE = ".cache/metadata.json"


class RunMetadata(BaseModel):
    """Owns the current value of everything that persistent events set."""

    model_config = ConfigDict(ser_json_inf_nan="strings", defer_build=True)

    #: How far the log has been read.
    position: Position = BEGINNING
    #: A checksum of the bytes just before that, to notice a log that was edited or replaced.
    tail: int = 0
    started: float | None = None
    parent: Parent | None = None
    #: The first and last events of the latest attempt that was not an edit.
    start: Start | None = None
    end: End | None = None
    #: What the launcher saw of the latest failure, unless an attempt has begun since.
    failure: Failure | None = None
    config: dict[str, Any] = {}
    later_config: list[str] = []
    has_config: bool = False
    tags: dict[str, str] = {}
    notes: list[str] = []
    goal: Goal | None = None
    parameters: Parameters | None = None
    #: Whether any attempt has made a training pass.
    used_loops: bool = False
    #: Whether the run has made one since it was forked.
    has_trained: bool = True
    #: The latest resume that was not exact: its attempt, and what was wrong.
    inexact: tuple[int, str] | None = None
    #: Where the latest attempt that finished came to its end.
    finished_at: Position | None = None

    def apply(self, event: Event, after: Position) -> None:
        match event:
            case Start() if not (event.edit and self.start):
                self.start, self.end, self.failure = event, None, None
                self.parent = event.parent or self.parent
                if self.started is None or event.parent:
                    self.started, self.has_trained = event.time, False
                if self.finished_at and (event.from_position or after) < self.finished_at:
                    self.finished_at = None  # rewound to before it
                if not event.deferred:
                    self._forget_abandoned_resume()
            case End():
                self.end = event
                if event.status == "finished":
                    self.finished_at = after
            case Failure():
                self.failure = event
            case Config():
                self.config, self.later_config = event.values, event.later
                self.has_config = True
            case Tags():
                kept = {key: text for key, text in self.tags.items() if key not in event.removed}
                self.tags = kept | event.tags
            case Note():
                self.notes.append(event.text)
            case Goal():
                self.goal = event
            case Horizon():
                self.used_loops = self.has_trained = True
                self._forget_abandoned_resume()
            case Alert(kind="inexact_resume"):
                self.inexact = after.attempt, event.message
            case Parameters():
                self.parameters = event
        self.position = after

    def _forget_abandoned_resume(self) -> None:
        origin = self.start and self.start.from_position
        if (
            origin
            and self.start
            and self.inexact
            and origin.attempt < self.inexact[0] < self.start.attempt
        ):
            self.inexact = None

    def status(self, alive: bool) -> Status:
        """Find out ``alive`` before reading the log, or a run that ends in between seems killed."""
        return self.end.status if self.end else "running" if alive else "killed"

    def save(self, run_dir: Path) -> None:
        with suppress(OSError, LogError):
            self.tail = _tail(run_dir / LOG_DIR / file_name(self.position.attempt), self.position)
            write_atomically(inside(run_dir, _CACHE), self.model_dump_json().encode())


def read_metadata(history: History) -> RunMetadata:
    metadata = _cached(history) or RunMetadata()
    known = metadata.position
    for attempt in history.attempts.values():
        if attempt.number >= known.attempt:
            begin = known.offset if attempt.number == known.attempt else 0
            lines = read_events(attempt.path, begin, attempt.size, history.damage, metrics=False)
            for _, end, event in lines:
                metadata.apply(event, Position(attempt.number, end))
    return metadata


def config_at(history: History, position: Position) -> Config | None:
    """Returns the config as it stood at that place. Each attempt begins by recording its own."""
    attempt = history.attempts.get(position.attempt)
    lines = (
        read_events(attempt.path, 0, position.offset, history.damage, metrics=False)
        if attempt
        else ()
    )
    return next((event for _, _, event in reversed(list(lines)) if isinstance(event, Config)), None)


def has_cached_metadata(history: History) -> bool:
    return _cached(history) is not None


def _cached(history: History) -> RunMetadata | None:
    try:
        metadata = RunMetadata.model_validate_json(read_small(inside(history.dir, _CACHE)))
    except (OSError, ValueError, LogError):
        return None
    attempt = history.attempts.get(metadata.position.attempt)
    if (
        attempt
        and (attempt.start == metadata.start or attempt.is_edit)
        and 0 <= metadata.position.offset <= attempt.size
    ):
        return metadata if metadata.tail == _tail(attempt.path, metadata.position) else None
    return None


def _tail(path: Path, position: Position) -> int:
    with path.open("rb", buffering=0) as file:
        begin = file.seek(max(0, position.offset - 256))
        return zlib.crc32(file.read(position.offset - begin))
