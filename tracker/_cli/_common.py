"""What several commands share."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tracker.errors import TrackerError

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


class _RunOrName(click.Path):
    """A path, or else a name that a bare ``tracker ls`` lists. Readers say if it is no run."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        path = Path(os.path.expanduser(value))
        if not os.path.isdir(path) and not path.is_absolute() and os.path.isdir("runs"):
            return _under_runs(path) or path
        return path

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> "list[CompletionItem]":
        from click.shell_completion import CompletionItem

        from tracker._cli._completing import run_names

        names = [CompletionItem(name) for name in run_names(incomplete)]
        return names or super().shell_complete(ctx, param, incomplete)


def _under_runs(name: Path) -> Path | None:
    from tracker._view.discover import find_runs, labels

    if os.path.isdir(folder := "runs" / name):
        return folder
    # A listing leaves out the folders that all its runs share.
    runs = find_runs(["runs"], lambda _: None)
    return dict(zip(labels(runs), runs, strict=True)).get(str(name))


RUN = _RunOrName(file_okay=False)
runs_argument = click.argument("runs", nargs=-1, required=True, type=RUN, metavar="RUN...")


def say(text: str, *, err: bool = False) -> None:
    """Prints one line, with users' text made harmless to the terminal."""
    from tracker._shared.text import printable

    click.echo(printable(text), err=err)


def caution(problem: str) -> None:
    say(f"Warning: {problem}", err=True)


def complain(error: Exception) -> None:
    from tracker._shared.config import mask_text
    from tracker._shared.text import describe

    if isinstance(error, click.ClickException):
        message = error.format_message()
    elif isinstance(error, TrackerError | OSError):
        message = str(error)
    else:
        message = f"{describe(error)} (set TRACKER_DEBUG=1 for the traceback)"
    say("Error: " + mask_text(" ".join(line.strip() for line in message.splitlines())), err=True)


class Failures:
    """Lets a command go on with its other runs and sinks: ``with failures`` names an error."""

    def __init__(self) -> None:
        self._count = 0

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, TrackerError):
            return False
        complain(error)
        self._count += 1
        return True

    def exit_if_any(self) -> None:
        if self._count:
            raise click.exceptions.Exit(1)


def runs_in(paths: Iterable[Path], failures: Failures) -> list[Path]:
    """The runs at or under the paths, once each. A path that holds none is a failure."""
    from tracker._view.discover import require_runs

    found: dict[Path, Path] = {}
    for path in paths:
        with failures:
            for run in require_runs([path], caution):
                found.setdefault(run.resolve(), path / os.path.relpath(run, path))
    return list(found.values())
