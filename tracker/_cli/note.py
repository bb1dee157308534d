from pathlib import Path

import click

import tracker
from tracker._cli._common import RUN_TO_CHANGE, say
from tracker._shared.urls import location_of


@click.command("note")
@click.argument("run", type=RUN_TO_CHANGE)
@click.argument("text")
def command(run: Path, text: str) -> None:
    """Add a note to a run that has ended. Its sinks get the note too."""
    with tracker.edit(run) as opened:
        opened.note(text)
    say(f"Added the note to {location_of(run)}")
