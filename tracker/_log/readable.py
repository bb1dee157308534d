"""Tells a damaged run, whose other lines can be shown, from a run that cannot be read at all."""

from pathlib import Path

from tracker._log.history import History
from tracker._log.reader import Damage, read_events
from tracker.errors import LogError


def readable_history(run_dir: Path) -> History:
    """Opens a history that gives no warnings. Raises ``LogError`` if no event in it is valid."""
    history = History(run_dir, Damage(quiet=True))
    attempts = history.attempts.values()
    for attempt in reversed(attempts):
        if attempt.start or any(read_events(attempt.path, 0, attempt.size, history.damage)):
            return history
    if history.damage.messages or not all(_just_begun(attempt.path) for attempt in attempts):
        raise LogError(
            f"the log of {run_dir} holds no valid event; restore it from a copy, or remove the run"
        )
    return history


def _just_begun(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(64).lstrip()[:1] in (b"", b"{")
