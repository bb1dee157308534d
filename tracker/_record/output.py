"""Adds the printed lines that a live or killed attempt has not moved into its log."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from pydantic import ValidationError

from tracker._log.history import History
from tracker._remote.fetching import fetch_file
from tracker._shared.files import inside, read_small
from tracker._shared.urls import url_of
from tracker.errors import TrackerError
from tracker.events import Event, Output, Start


def with_last_output(history: History, events: Iterable[Event]) -> Iterator[Event]:
    """Yields the events, and after each attempt's the output that only its own file has."""
    attempt, logged_until = 0, 0.0
    for event in events:
        if isinstance(event, Start):
            yield from _last_output(history, attempt, logged_until)
            attempt, logged_until = event.attempt, 0.0
        elif isinstance(event, Output) and event.rank == 0:
            logged_until = event.time
        yield event
    yield from _last_output(history, attempt, logged_until)


def _last_output(history: History, attempt: int, logged_until: float) -> Iterator[Output]:
    pieces = []
    for line in _read(history, attempt).split(b"\n"):
        with suppress(ValidationError):  # a kill may have cut the last one short
            pieces.append(Output.model_validate_json(line))
    latest = {piece.stream: piece for piece in pieces}
    for piece in pieces:
        if piece.text.endswith("\n"):
            if piece.time > logged_until:
                yield piece
        elif piece is latest[piece.stream]:  # no later piece has finished this line
            yield piece.model_copy(update={"text": piece.text + "\n"})


def _read(history: History, attempt: int) -> bytes:
    name = f"last-output-{attempt:04d}.jsonl"
    with suppress(OSError, TrackerError):
        path, is_copy = inside(history.dir, name), url_of(history.dir, "fetched")
        is_wanted = attempt in history.attempts and (is_copy or path.exists())
        if is_wanted and history.attempts[attempt].missing_end():
            if is_copy:
                path.unlink(missing_ok=True)  # the attempt may have printed more since
                fetch_file(history.dir, name)
            return read_small(path)
    return b""
