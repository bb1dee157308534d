"""Finds the runs in a folder, and the run that ``FOLDER@TAG`` stands for."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from tracker._log.format import ATTEMPT_FILE, LOG_DIR
from tracker._record.remote_summary import summaries_at
from tracker._record.summary import Summary, summarise
from tracker._remote import views
from tracker._shared.files import PARTIAL
from tracker._shared.text import choices, warn
from tracker._shared.urls import Url, location_of, parse_url
from tracker.errors import LogError

_NEVER_RUNS = frozenset(
    {".git", ".cache", ".replaced", "__pycache__", "node_modules", "site-packages"}
)

Place = str | os.PathLike[str]
OnProblem = Callable[[str], None]


def local_run(given: Place) -> Path:
    """Returns the folder to read one run from, given its folder, its URL or ``FOLDER@TAG``."""
    return views.local_run(resolve_tag(given))


def resolve_tag(given: Place) -> Place:
    """Turns ``FOLDER@TAG`` into the newest run there with that tag. A real name with an @ stays."""
    if not (parts := split_tag(given)):
        return given
    folder, tag = parts
    runs = summaries_in(folder)
    if tagged := [run for run in runs if has_tag(run.tags, tag)]:
        return location_of(max(tagged, key=lambda run: run.started or 0).dir)
    known = {f"{k}={v}" if "=" in tag else k for run in runs for k, v in run.tags.items()}
    raise LogError(f"no run in {folder} has the tag {tag!r}; {choices(tag, known)}")


def split_tag(given: Place) -> tuple[str, str] | None:
    """Returns the two parts of ``FOLDER@TAG``, or None for the name of a place."""
    if "@" not in os.fspath(given):
        return None
    if url := parse_url(given):
        path, _, tag = url.path.rpartition("@")
        return (str(Url(url.scheme, path)), tag) if path and not views.runs_at(url) else None
    folder, _, tag = (path := os.path.expanduser(given)).rpartition("@")
    return (folder, tag) if os.path.isdir(folder) and not os.path.lexists(path) else None


def has_tag(tags: Mapping[str, str], wanted: str) -> bool:
    """``wanted`` is a tag's name, or ``NAME=VALUE``."""
    name, equals, value = wanted.partition("=")
    return wanted in tags or (bool(equals) and tags.get(name.strip()) == value.strip())


def summaries_in(place: Place) -> list[Summary]:
    if url := parse_url(place):
        return summaries_at(url)
    return [summarise(Path(run)) for run in runs_under(os.path.abspath(place), warn)]


def runs_under(top: str, on_problem: OnProblem) -> Iterator[str]:
    """Yields the runs at or under a folder. It follows no link, and looks inside no run."""
    pending = [top]
    while pending:
        folder = pending.pop()
        if is_run(folder):
            yield folder
            continue
        if os.path.islink(log := os.path.join(folder, LOG_DIR)):
            on_problem(f"{log} is a link, and links are not followed; a run needs the folder")
        try:
            pending += sorted(subfolders(folder), reverse=True)
        except FileNotFoundError:
            pass  # deleted while we looked
        except OSError as error:
            on_problem(f"cannot read {folder}: {error.strerror}; check its permissions")


def is_run(folder: str) -> bool:
    """Tells whether a folder holds a log. An unreadable one counts, so that readers report it."""
    log = os.path.join(folder, LOG_DIR)
    if os.path.islink(log):
        return False
    try:
        return any(map(ATTEMPT_FILE.fullmatch, os.listdir(log)))
    except PermissionError:
        return os.path.isdir(log)
    except OSError:
        return False


def subfolders(folder: str) -> list[str]:
    with os.scandir(folder) as entries:
        return [
            entry.path
            for entry in entries
            if entry.is_dir(follow_symlinks=False) and not _never_a_run(entry.name)
        ]


def _never_a_run(name: str) -> bool:
    is_draft = name.startswith(".") and name.endswith(PARTIAL)  # of an import or a fork
    return is_draft or name in _NEVER_RUNS
