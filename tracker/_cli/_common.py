"""Arguments, output and error handling that several commands share."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tracker._cli._completing import find_run, run_names
from tracker._shared.text import describe, printable
from tracker._shared.urls import Url, location_of, parse_url
from tracker.errors import TrackerError

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


class _RunOrName(click.Path):
    """Accepts a path, a URL, ``FOLDER@TAG``, or a name that ``tracker ls`` lists. It may not be a run.

    ``of_url`` says what a URL becomes.
    """

    def __init__(self, of_url: Callable[[Url], Path | str]) -> None:
        super().__init__(file_okay=False)
        self._of_url = of_url

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        completing = ctx and ctx.resilient_parsing
        if "@" in str(value) and not completing:
            from tracker._record.finding import resolve_tag

            value = resolve_tag(value)
        if not (url := parse_url(value)):
            return find_run(value)
        return url.folder() if completing else self._of_url(url)

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> "list[CompletionItem]":
        from click.shell_completion import CompletionItem

        names = [CompletionItem(name) for name in run_names(incomplete)]
        return names or super().shell_complete(ctx, param, incomplete)


def _fetched(url: Url) -> Path:
    from tracker._remote.views import local_runs

    return local_runs(url)


#: A URL becomes a fresh copy of the runs there, or the folder that they train in, or stays a URL.
RUN = _RunOrName(_fetched)
RUN_TO_CHANGE = _RunOrName(Url.folder)
PLACE = _RunOrName(str)
runs_argument = click.argument("runs", nargs=-1, required=True, type=RUN, metavar="RUN...")


def say(text: str, *, err: bool = False) -> None:
    """Prints one line, with users' text made harmless to the terminal."""
    click.echo(printable(text), err=err)


def print_warning(problem: str) -> None:
    say(f"Warning: {problem}", err=True)


def print_error(error: Exception) -> None:
    from tracker._shared.secrets import mask_text

    if isinstance(error, click.ClickException):
        message = error.format_message()
    elif isinstance(error, TrackerError | OSError):
        message = str(error)
    else:
        message = f"{describe(error)} (set TRACKER_DEBUG=1 for the traceback)"
    say("Error: " + mask_text(" ".join(line.strip() for line in message.splitlines())), err=True)


class Failures:
    """Prints and counts the errors raised in ``with failures``, so that a command can go on."""

    def __init__(self) -> None:
        self._count = 0

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, TrackerError):
            return False
        print_error(error)
        self._count += 1
        return True

    def exit_if_any(self) -> None:
        if self._count:
            raise click.exceptions.Exit(1)


def runs_in(paths: Iterable[Path], failures: Failures) -> list[Path]:
    """Returns the runs at or under the paths, once each. A path that holds none is a failure."""
    from tracker._view.discover import require_runs

    found: dict[Path, Path] = {}
    for path in paths:
        with failures:
            for run in require_runs([path], print_warning):
                found.setdefault(run.resolve(), path / os.path.relpath(run, path))
    return list(found.values())


def runs_to_edit(given: Iterable[str], failures: Failures) -> list[tuple[Path, str | Path]]:
    """Returns each run's folder to read, and the folder or URL to open it by."""
    folders = []
    for each in given:
        with failures:
            folders.append(RUN.convert(each, None, None))
    return [(folder, location_of(folder)) for folder in runs_in(folders, failures)]
