"""What the commands that show runs share."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tracker._cli._common import say

if TYPE_CHECKING:
    from tracker._view.fields import Row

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
