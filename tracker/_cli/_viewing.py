"""What the commands that show runs share."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tracker._cli._common import say

if TYPE_CHECKING:
    from tracker._view.fields import Row


class _RunOrName(click.Path):
    """A folder, or else a name that a bare ``tracker ls`` lists."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not os.path.isdir(os.path.expanduser(value)) and os.path.isdir("runs"):
            value = _under_runs(Path(value)) or value
        return super().convert(value, param, ctx)


def _under_runs(name: Path) -> Path | None:
    from tracker._view.discover import find_runs, labels

    if name.is_absolute():
        return None
    if os.path.isdir(folder := "runs" / name):
        return folder
    # A listing leaves out the folders that all its runs share.
    runs = find_runs(["runs"], lambda _: None)
    return dict(zip(labels(runs), runs, strict=True)).get(str(name))


RUN = _RunOrName(file_okay=False, path_type=Path)
runs_argument = click.argument("runs", nargs=-1, required=True, type=RUN, metavar="RUN...")
json_option = click.option("--json", "as_json", is_flag=True, help="Print strict JSON.")
metric_option = click.option(
    "-m",
    "--metric",
    "patterns",
    multiple=True,
    metavar="NAME",
    help="Only this metric; * matches any text. May be repeated.",
)


def caution(problem: str) -> None:
    say(f"Warning: {problem}", err=True)


def default_folder() -> Path:
    return Path("runs") if Path("runs").is_dir() else Path()


def readable_rows(runs: Sequence[Path]) -> "list[Row]":
    """Names every problem, and leaves out the runs that cannot be read at all."""
    from tracker._view.discover import labels
    from tracker._view.fields import Row
    from tracker._view.summary import summarise

    rows = [Row(label, summarise(run)) for label, run in zip(labels(runs), runs, strict=True)]
    for row in rows:
        for problem in row.summary.problems:
            caution(problem if row.summary.status else f"{row.label} is left out: {problem}")
    readable = [row for row in rows if row.summary.status]
    if rows and not readable:
        raise click.ClickException("no run could be read; see the warnings above")
    return readable


def one_run(path: Path | None) -> Path:
    """The run itself, or of a folder of runs the newest that is running, or else the newest."""
    from tracker._log.liveness import is_open
    from tracker._log.reader import attempt_files
    from tracker._view.discover import require_runs
    from tracker.errors import LogError

    def freshness(run: Path) -> tuple[bool, float]:
        try:
            return is_open(run), max(file.stat().st_mtime for file in attempt_files(run).values())
        except (LogError, OSError, ValueError):
            return False, 0.0

    runs = require_runs([path or default_folder()], caution)
    run = max(runs, key=freshness)
    if len(runs) > 1:
        say(f"The latest of {len(runs):,} runs is {run}", err=True)
    return run
