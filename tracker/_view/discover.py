"""Finds run folders, and gives them distinct labels."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from tracker._record.finding import OnProblem, Place, resolve_tag, runs_under
from tracker._record.remote_summary import summaries_at
from tracker._record.summary import Summary, summarise
from tracker._remote.views import local_runs
from tracker._shared.text import encodable, warn
from tracker._shared.urls import parse_url
from tracker.errors import LogError

_NO_RUN = "is not a run and holds none"

Paths = Sequence[Place]
_Found = TypeVar("_Found")


def default_folder() -> Path:
    return Path("runs") if Path("runs").is_dir() else Path()


def find_runs(paths: Paths, on_problem: OnProblem = warn) -> list[Path]:
    """Returns the runs at or under each path, once each, as absolute paths in order of name.

    A given path may be a link; no link below it is followed, and no run is searched for others.
    A missing path raises ``LogError``. Unreadable folders go to ``on_problem``, and so does one
    path of several that holds no run: the shell's ``runs/*`` takes in MLflow's files too.
    """
    found: dict[str, str] = {}
    for path in map(resolve_tag, paths):
        url = parse_url(path)
        for real, folder in _runs_in(local_runs(url) if url else path, len(paths), on_problem):
            found.setdefault(real, folder)
    return [Path(folder) for folder in found.values()]


def find_summaries(paths: Paths, on_problem: OnProblem = warn) -> list[Summary]:
    """Summarises the runs that ``find_runs`` gives, but fetches no log that it can do without."""
    found: dict[str, Summary] = {}
    for path in map(resolve_tag, paths):
        if url := parse_url(path):
            found |= {str(summary.dir): summary for summary in summaries_at(url)}
            continue
        with _without_collection():
            for real, folder in _runs_in(path, len(paths), on_problem):
                if real not in found:
                    found[real] = summarise(Path(folder))
    return list(found.values())


@contextmanager
def _without_collection() -> Iterator[None]:
    """Summaries are no garbage, and searching them again and again takes a quarter of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _runs_in(path: Place, paths: int, on_problem: OnProblem) -> list[tuple[str, str]]:
    """Returns each run's real path, and its path as it was reached."""
    top = os.path.abspath(os.path.expanduser(path))
    if os.path.isdir(top):
        folders = list(runs_under(top, on_problem))
    elif paths > 1 and os.path.exists(top):
        folders = []
    else:
        raise LogError(f"{path} is not a folder; give a run, or a folder that holds runs")
    if paths > 1 and not folders:
        on_problem(f"{path} {_NO_RUN}")
    real = os.path.realpath(top)
    return [(real + folder[len(top) :], folder) for folder in folders]


def require_runs(paths: Paths, on_problem: OnProblem = warn) -> list[Path]:
    """Works like ``find_runs``, but raises ``LogError`` if there are none."""
    return _some(find_runs(paths, on_problem), paths)


def require_summaries(paths: Paths, on_problem: OnProblem = warn) -> list[Summary]:
    """Works like ``find_summaries``, but raises ``LogError`` if there are none."""
    return _some(find_summaries(paths, on_problem), paths)


def _some(found: list[_Found], paths: Paths) -> list[_Found]:
    if paths and not found:
        raise LogError(f"{paths[0]} {_NO_RUN}; give a folder made by tracker.start")
    return found


def labels(runs: Sequence[Path]) -> list[str]:
    """Labels each run with its path below the deepest folder that holds them all."""
    paths = [os.path.abspath(run) for run in runs]
    top = os.path.commonpath({path.rpartition("/")[0] or "/" for path in paths}) if paths else ""
    return [encodable(path[len(top) :].lstrip(os.sep)) for path in paths]


def short_labels(runs: Sequence[Path]) -> list[str]:
    """Labels runs with their folders' names, or with paths if two names are the same."""
    names = [encodable(os.path.basename(os.path.abspath(run))) for run in runs]
    return names if len(set(names)) == len(names) else labels(runs)
