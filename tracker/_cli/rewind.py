from pathlib import Path

import click

from tracker._cli._common import RUN_TO_CHANGE, say
from tracker._shared.urls import location_of


@click.command("rewind")
@click.argument("run", type=RUN_TO_CHANGE)
@click.option("--to", "step", type=int, required=True, metavar="STEP", help="A checkpoint's step.")
def command(run: Path, step: int) -> None:
    """Go back to a kept checkpoint.

    The next start goes on from it. What came after is abandoned, but stays on disk.
    """
    from tracker._delivery.takeover import writable_folder
    from tracker._run.branching import rewind

    checkpoint = rewind(writable_folder(run), step)
    name = location_of(run)
    say(f"{name} is back at step {checkpoint.step}. Train again to go on, or `tracker sync` it.")
