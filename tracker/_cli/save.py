from pathlib import Path

import click

from tracker._cli._common import RUN_TO_CHANGE, say
from tracker._cli._launching import timeout_option


@click.command("save")
@click.argument("run", type=RUN_TO_CHANGE)
@timeout_option
def command(run: Path, timeout: float | None) -> None:
    """Ask a live run to save a checkpoint, and wait until it has."""
    from tracker._launch.steering import ask

    saved = ask(run.resolve(), "save", timeout)
    assert saved is not None
    say(f"Saved step {saved.step:,} as {saved.path}")
