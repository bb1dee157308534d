from pathlib import Path

import click

import tracker
from tracker._cli._common import RUN, say


@click.command("fork")
@click.argument("run", type=RUN)
@click.argument("new", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--at", "step", type=int, metavar="STEP", help="A checkpoint's step.  [default: last]"
)
def command(run: Path, new: Path, step: int | None) -> None:
    """Branch a new run from a kept checkpoint.

    NEW inherits the history up to there and records its parent.
    """
    parent = tracker.load(tracker.fork(run, new, step=step)).parent
    assert parent is not None
    say(f"{new} branches from {run} at step {parent.step}. Train in that folder to go on.")
