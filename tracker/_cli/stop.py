from pathlib import Path

import click

from tracker._cli._common import RUN_TO_CHANGE, say
from tracker._cli._launching import timeout_option


@click.command("stop")
@click.argument("run", type=RUN_TO_CHANGE)
@timeout_option
def command(run: Path, timeout: float | None) -> None:
    """Ask a live run to save and end, and wait until it has.

    Nothing of tracker's starts it again. To go on later, run its command again, with
    'tracker run --dir RUN' if the script names no folder.
    """
    from tracker._launch.steering import ask

    saved = ask(run.resolve(), "stop", timeout)
    say(
        f"Stopped, with step {saved.step:,} saved." if saved else "Stopped, with no new checkpoint."
    )
