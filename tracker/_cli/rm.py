from pathlib import Path

import click

from tracker._cli._common import RUN_TO_CHANGE, Failures, say
from tracker._shared.urls import location_of


@click.command("rm")
@click.argument("runs", nargs=-1, required=True, type=RUN_TO_CHANGE, metavar="RUN...")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
def command(runs: tuple[Path, ...], yes: bool) -> None:
    """Delete runs that have ended, with all that is in their folders.

    Their forks go on, since each has its own copy of what it needs.
    """
    from rich.filesize import decimal

    from tracker._delivery.removing import remove_run, size_to_remove

    failures, planned = Failures(), []
    for run in dict.fromkeys(runs):
        with failures:
            say(f"{decimal(size_to_remove(run)):>9}  {location_of(run)}")
            planned.append(run)
    these = "this run" if len(planned) == 1 else f"these {len(planned):,} runs"
    if planned and not (yes or click.confirm(f"Delete {these} for good?")):
        raise click.ClickException("nothing was deleted")
    for run in planned:
        with failures:
            remove_run(run)
            say(f"Deleted {location_of(run)}")
    failures.exit_if_any()
