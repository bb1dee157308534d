import click

import tracker
from tracker._cli._common import Failures, runs_to_edit, say


@click.command("tag")
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.argument("name", metavar="NAME[=VALUE]")
def command(runs: tuple[str, ...], name: str) -> None:
    """Tag runs that have ended. Their sinks get the tag too."""
    key, _, value = name.partition("=")
    if not key.strip():
        raise click.BadParameter("give a name, as in baseline or dataset=v2", param_hint="NAME")
    failures = Failures()
    for _, location in runs_to_edit(runs, failures):
        with failures:
            with tracker.edit(location) as run:
                run.tag(**{key.strip(): value})
            say(f"Tagged {location}")
    failures.exit_if_any()
