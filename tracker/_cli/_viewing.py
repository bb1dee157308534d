"""Options and helpers that the commands for viewing runs share."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from tracker._cli import _completing
from tracker._cli._common import print_warning, say
from tracker._shared.urls import location_of
from tracker.errors import LogError, UsageError

if TYPE_CHECKING:
    from tracker._record.summary import Summary
    from tracker._view.fields import Row

_NONE_READ = "no run could be read; see the warnings above"
STANDARD_OUTPUT = Path("-")
OUTPUT = click.Path(dir_okay=False, allow_dash=True, path_type=Path)
json_option = click.option("--json", "as_json", is_flag=True, help="Print strict JSON.")
metric_option = click.option(
    "-m",
    "--metric",
    "patterns",
    multiple=True,
    metavar="NAME",
    shell_complete=_completing.metrics,
    help="Only this metric; * matches any text. May be repeated.",
)


def rows_of(runs: "Sequence[Summary]") -> "list[Row]":
    from tracker._view.fields import readable_rows

    rows = readable_rows(runs, print_warning)
    if runs and not rows:
        raise click.ClickException(_NONE_READ)
    return rows


def one_run(path: Path | None) -> Path:
    """Returns the run at the path. Of many, it picks the newest live one, or else the newest."""
    from tracker._log.liveness import is_open
    from tracker._log.readable import readable_history
    from tracker._log.reader import attempt_files
    from tracker._view.discover import default_folder, require_runs

    def freshness(run: Path) -> tuple[bool, float]:
        try:
            return is_open(run), max(file.stat().st_mtime for file in attempt_files(run).values())
        except (LogError, OSError, ValueError):
            return False, 0.0

    runs = require_runs([path or default_folder()], print_warning)
    if len(runs) == 1:
        return runs[0]
    for run in sorted(runs, key=freshness, reverse=True):
        try:
            readable_history(run)
        except (LogError, OSError) as error:
            print_warning(f"{run.name} is left out: {error}")
        else:
            say(f"The latest of {len(runs):,} runs is {location_of(run)}", err=True)
            return run
    raise click.ClickException(_NONE_READ)


@contextmanager
def writing(output: Path) -> Iterator[BinaryIO]:
    """Opens the output. An existing file is replaced only once the new one is complete."""
    from tracker._shared.files import replacing

    if output == STANDARD_OUTPUT:
        yield sys.stdout.buffer
        return
    path = output.expanduser()  # a shell leaves the ~ of --output=~/a as it is
    try:
        is_pipe_or_device = path.exists() and not path.is_file()
        with path.open("wb") if is_pipe_or_device else replacing(path.resolve()) as file:
            yield file
    except OSError as error:
        raise UsageError(
            f"cannot write {output}: {error.strerror}; choose another file with --output"
        ) from None
