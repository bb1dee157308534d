"""What several commands share."""

from collections.abc import Callable, Iterable
from pathlib import Path

import click

from tracker.errors import TrackerError

RUN = click.Path(file_okay=False, path_type=Path)
runs_argument = click.argument("runs", nargs=-1, required=True, type=RUN, metavar="RUN...")


def say(text: str, *, err: bool = False) -> None:
    """Prints one line, with users' text made harmless to the terminal."""
    from tracker._core.text import printable

    click.echo(printable(text), err=err)


def complain(error: Exception) -> None:
    from tracker._core.config import mask_text
    from tracker._core.text import describe

    if isinstance(error, click.ClickException):
        message = error.format_message()
    elif isinstance(error, TrackerError | OSError):
        message = str(error)
    else:
        message = f"{describe(error)} (set TRACKER_DEBUG=1 for the traceback)"
    say("Error: " + mask_text(" ".join(line.strip() for line in message.splitlines())), err=True)


def for_each_run(runs: Iterable[Path], work: Callable[[Path], None]) -> None:
    """A run that fails is named, the others are done, and the command exits with 1."""
    failed = False
    for run in runs:
        try:
            work(run)
        except TrackerError as error:
            complain(error)
            failed = True
    if failed:
        raise click.exceptions.Exit(1)
