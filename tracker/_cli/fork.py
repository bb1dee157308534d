from pathlib import Path

import click

import tracker
from tracker._cli._common import RUN, say
from tracker._shared.urls import location_of, parse_url


@click.command("fork")
@click.argument("run", type=RUN)
@click.argument("new", type=click.Path(file_okay=False))
@click.option(
    "--at", "which", metavar="STEP", help="A checkpoint's step, or best.  [default: last]"
)
def command(run: Path, new: str, which: str | None) -> None:
    """Branch a new run from a kept checkpoint.

    NEW inherits the history up to there and records its parent.
    """
    step = None
    if which is not None:
        step = int(which) if which.isdecimal() else tracker.checkpoints.find(run, which).step
    name = str(parse_url(new) or Path(new))
    parent = tracker.load(location_of(tracker.fork(run, new, step=step))).parent
    assert parent is not None
    say(
        f"{name} branches from {location_of(run)} at step {parent.step}. "
        "Train in that folder to go on."
    )
