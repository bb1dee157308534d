"""Finding run folders, and naming them apart."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tracker._core.text import encodable, warn
from tracker._log.format import ATTEMPT_FILE, LOG_DIR
from tracker.errors import LogError

_NEVER_RUNS = frozenset({".git", ".cache", "__pycache__", "node_modules", "site-packages"})


def find_runs(
    paths: Iterable[str | os.PathLike[str]], on_problem: Callable[[str], None] = warn
) -> list[Path]:
    """The runs at or under each path, once each, as absolute paths in order of name.

    A given path may be a link; no link below it is followed, and no run is searched for others.
    A path that is not a folder raises ``LogError``. Unreadable folders go to ``on_problem``.
    """
    found: dict[str, str] = {}
    for path in paths:
        top = os.path.abspath(os.path.expanduser(path))
        if not os.path.isdir(top):
            raise LogError(f"{path} is not a folder; give a run, or a folder that holds runs")
        real = os.path.realpath(top)
        pending = [top]
        while pending:
            folder = pending.pop()
            if is_run(folder):
                found.setdefault(real + folder[len(top) :], folder)
                continue
            if os.path.islink(log := os.path.join(folder, LOG_DIR)):
                on_problem(f"{log} is a link, and links are not followed; a run needs the folder")
            try:
                pending += sorted(_subfolders(folder), reverse=True)
            except FileNotFoundError:
                pass  # deleted while we looked
            except OSError as error:
                on_problem(f"cannot read {folder}: {error.strerror}; check its permissions")
    return [Path(folder) for folder in found.values()]


def require_runs(
    paths: Iterable[str | os.PathLike[str]], on_problem: Callable[[str], None] = warn
) -> list[Path]:
    """As ``find_runs``, but a path that holds no run raises ``LogError``."""
    found: dict[str, Path] = {}
    for path in paths:
        if not (runs := find_runs([path], on_problem)):
            raise LogError(
                f"{path} is not a run and holds none; give a folder made by tracker.start"
            )
        for run in runs:
            found.setdefault(os.path.realpath(run), run)
    return list(found.values())


def is_run(folder: str | os.PathLike[str]) -> bool:
    """Whether it holds a log. One that is unreadable counts, so that readers name the fault."""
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
            if entry.is_dir(follow_symlinks=False) and entry.name not in _NEVER_RUNS
        ]


def labels(runs: Sequence[Path]) -> list[str]:
    """Each run's path below the folder that holds them all: its name, for runs side by side."""
    paths = [os.path.abspath(run) for run in runs]
    top = os.path.commonpath({os.path.dirname(path) for path in paths}) if paths else ""
    return [encodable(path[len(top) :].lstrip(os.sep)) for path in paths]


def short_labels(runs: Sequence[Path]) -> list[str]:
    """The folders' own names, unless two are the same."""
    names = [encodable(run.name) for run in runs]
    return names if len(set(names)) == len(names) else labels(runs)
