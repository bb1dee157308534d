"""Shell completion, and finding a run by its listed name. Nothing here may print or raise."""

import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tracker.errors import TrackerError

if TYPE_CHECKING:
    from tracker._view.fields import Row

#: Bash puts a word on the command line unquoted, and fish ends it at a comma.
_PLAIN_WORD = re.compile(r"[\w.@+][\w.@+=:/%-]*")


def _matching(words: Iterable[str], prefix: str) -> list[str]:
    return [w for w in dict.fromkeys(words) if w.startswith(prefix) and _PLAIN_WORD.fullmatch(w)]


def _ignore(problem: str) -> None:
    pass


def find_run(given: str | os.PathLike[str]) -> Path:
    """Returns the path as given, or the run under ./runs that ``tracker ls`` lists by that name."""
    path = Path(os.path.expanduser(given))
    if os.path.isdir(path) or path.is_absolute() or not os.path.isdir("runs"):
        return path
    if os.path.isdir(folder := "runs" / path):
        return folder
    from tracker._view.discover import find_runs, labels

    runs = find_runs(["runs"], _ignore)  # a listing leaves out the folders that all its runs share
    return dict(zip(labels(runs), runs, strict=True)).get(str(path), path)


def run_names(prefix: str) -> list[str]:
    """Completes listed run names. If one matches, the shell offers no folders, so they are added."""
    from tracker._view.discover import find_runs, labels

    names = _matching(labels(find_runs(["runs"], _ignore)), prefix) if os.path.isdir("runs") else []
    return names and names + _matching(sorted(glob.glob(glob.escape(prefix) + "*/")), prefix)


def _rows(context: click.Context) -> "list[Row]":
    """Reads the runs named on the command line so far, or else those under ./runs."""
    from tracker._view.discover import find_summaries
    from tracker._view.fields import readable_rows

    # While an option lacks its value, click leaves the arguments unparsed.
    paths = [find_run(word) for word in context.args] or [Path("runs")]
    with suppress(TrackerError, OSError):
        return readable_rows(find_summaries(paths, _ignore), _ignore)
    return []


def fields(context: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    from tracker._view.fields import all_fields

    full = all_fields(_rows(context))
    short = (re.sub(r"^(config|tag|last|min|max)\.", "", field) for field in full)
    return _matching(short, prefix) or _matching(full, prefix)


def metrics(context: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    return _matching((name for row in _rows(context) for name in row.summary.metrics), prefix)


def tags(context: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    return _matching((tag for row in _rows(context) for tag in row.summary.tags), prefix)


def plugins(context: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    from tracker._shared.plugins import installed

    return _matching(sorted(installed()), prefix)


def sinks(context: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    from tracker._bus import SINK_HOOKS
    from tracker._shared.plugins import installed, load_class

    found, points = [], installed()
    for name in _matching(sorted(points), prefix):
        with suppress(TrackerError):
            cls = load_class(name, points)
            found += [name] if any(hasattr(cls, hook) for hook in SINK_HOOKS) else []
    return found
