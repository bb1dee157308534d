from pathlib import Path

import click

from tracker._cli._common import RUN, Failures, runs_in, say
from tracker._shared.files import run_path
from tracker._shared.urls import location_of


@click.command("cp")
@click.argument("source", type=RUN)
@click.argument("destination", type=click.Path())
def command(source: Path, destination: str) -> None:
    """Copy a run, or a folder of runs, to a folder or a URL.

    DESTINATION is the copy's own name. Nothing is overwritten, and a repeat goes on where the copy
    was cut short.
    """
    from tracker._delivery.copying import copy_run

    failures, top = Failures(), run_path(destination)
    for run in runs_in([source], failures):
        target = top / run.relative_to(source)
        with failures:
            done = "copied" if copy_run(run, target) else "already there"
            say(f"{location_of(target)}: {done}")
    failures.exit_if_any()
