"""What the shell is offered at a TAB. None of it may print or fail."""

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


def _offered(words: Iterable[str], begun: str) -> list[str]:
    return [w for w in dict.fromkeys(words) if w.startswith(begun) and _PLAIN_WORD.fullmatch(w)]


def _ignore(problem: str) -> None:
    pass


def run_names(begun: str) -> list[str]:
    """The names that ``tracker ls`` lists, and if any fits, the folders that it would hide."""
    from tracker._view.discover import find_runs, labels

    names = _offered(labels(find_runs(["runs"], _ignore)), begun) if os.path.isdir("runs") else []
    return names and names + _offered(sorted(glob.glob(glob.escape(begun) + "*/")), begun)


def _rows(context: click.Context) -> "list[Row]":
    """Of the runs on the command line so far, or else under ./runs."""
    from tracker._cli._common import RUN
    from tracker._view.discover import find_runs, labels
    from tracker._view.fields import readable_rows

    # While an option lacks its value, click leaves the arguments unparsed.
    paths = [RUN.convert(word, None, context) for word in context.args] or [Path("runs")]
    with suppress(TrackerError, OSError):
        runs = find_runs(paths, _ignore)
        return readable_rows(runs, labels(runs), _ignore)
    return []


def fields(context: click.Context, param: click.Parameter, begun: str) -> list[str]:
    from tracker._view.fields import all_fields

    full = all_fields(_rows(context))
    short = (re.sub(r"^(config|tag|last|min|max)\.", "", field) for field in full)
    return _offered(short, begun) or _offered(full, begun)


def metrics(context: click.Context, param: click.Parameter, begun: str) -> list[str]:
    return _offered((name for row in _rows(context) for name in row.summary.metrics), begun)


def tags(context: click.Context, param: click.Parameter, begun: str) -> list[str]:
    return _offered((tag for row in _rows(context) for tag in row.summary.tags), begun)


def plugins(context: click.Context, param: click.Parameter, begun: str) -> list[str]:
    from tracker._shared.plugins import installed

    return _offered(sorted(installed()), begun)


def sinks(context: click.Context, param: click.Parameter, begun: str) -> list[str]:
    from tracker._bus import SINK_HOOKS
    from tracker._shared.plugins import installed, load_class

    found, points = [], installed()
    for name in _offered(sorted(points), begun):
        with suppress(TrackerError):
            cls = load_class(name, points)
            found += [name] if any(hasattr(cls, hook) for hook in SINK_HOOKS) else []
    return found
