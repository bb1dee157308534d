"""Finds run folders, and gives them distinct labels."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tracker._log.format import ATTEMPT_FILE, LOG_DIR
from tracker._remote.views import local_runs
from tracker._shared.files import PARTIAL
from tracker._shared.text import encodable, warn
from tracker._shared.urls import parse_url
from tracker.errors import LogError

_NEVER_RUNS = frozenset(
    {".git", ".cache", ".replaced", "__pycache__", "node_modules", "site-packages"}
)
_NO_RUN = "is not a run and holds none"

Paths = Sequence[str | os.PathLike[str]]
OnProblem = Callable[[str], None]


def find_runs(paths: Paths, on_problem: OnProblem = warn) -> list[Path]:
    """Returns the runs at or under each path, once each, as absolute paths in order of name.

    A given path may be a link; no link below it is followed, and no run is searched for others.
    A missing path raises ``LogError``. Unreadable folders go to ``on_problem``, and so does one
    path of several that holds no run: the shell's ``runs/*`` takes in MLflow's files too.
    """
    found: dict[str, str] = {}
    for path in paths:
        url = parse_url(path)
        top = os.path.abspath(local_runs(url) if url else os.path.expanduser(path))
        if os.path.isdir(top):
            folders = list(_runs_under(top, on_problem))
        elif len(paths) > 1 and os.path.exists(top):
            folders = []
        else:
            raise LogError(f"{path} is not a folder; give a run, or a folder that holds runs")
        if len(paths) > 1 and not folders:
            on_problem(f"{path} {_NO_RUN}")
        real = os.path.realpath(top)
        for folder in folders:
            found.setdefault(real + folder[len(top) :], folder)
    return [Path(folder) for folder in found.values()]


def require_runs(paths: Paths, on_problem: OnProblem = warn) -> list[Path]:
    """Works like ``find_runs``, but raises ``LogError`` if there are none."""
    runs = find_runs(paths, on_problem)
    if paths and not runs:
        raise LogError(f"{paths[0]} {_NO_RUN}; give a folder made by tracker.start")
    return runs


def _runs_under(top: str, on_problem: OnProblem) -> Iterator[str]:
    pending = [top]
    while pending:
        folder = pending.pop()
        if _is_run(folder):
            yield folder
            continue
        if os.path.islink(log := os.path.join(folder, LOG_DIR)):
            on_problem(f"{log} is a link, and links are not followed; a run needs the folder")
        try:
            pending += sorted(_subfolders(folder), reverse=True)
        except FileNotFoundError:
            pass  # deleted while we looked
        except OSError as error:
            on_problem(f"cannot read {folder}: {error.strerror}; check its permissions")


def _is_run(folder: str) -> bool:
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


def _subfolders(folder: str) -> list[str]:
    with os.scandir(folder) as entries:
        return [
            entry.path
            for entry in entries
            if entry.is_dir(follow_symlinks=False) and not _never_a_run(entry.name)
        ]


def _never_a_run(name: str) -> bool:
    is_draft = name.startswith(".") and name.endswith(PARTIAL)  # of an import or a fork
    return is_draft or name in _NEVER_RUNS


def labels(runs: Sequence[Path]) -> list[str]:
    """Labels each run with its path below the deepest folder that holds them all."""
    paths = [os.path.abspath(run) for run in runs]
    top = os.path.commonpath({os.path.dirname(path) for path in paths}) if paths else ""
    return [encodable(path[len(top) :].lstrip(os.sep)) for path in paths]


def short_labels(runs: Sequence[Path]) -> list[str]:
    """Labels runs with their folders' names, or with paths if two names are the same."""
    names = [encodable(os.path.basename(os.path.abspath(run))) for run in runs]
    return names if len(set(names)) == len(names) else labels(runs)
