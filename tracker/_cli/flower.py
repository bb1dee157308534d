import shlex
from pathlib import Path

import click

from tracker._cli._common import say


@click.command("flower")
@click.argument("config", type=click.Path(path_type=Path))
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option(
    "--out",
    "-o",
    type=click.Path(file_okay=False, path_type=Path),
    default="flower-app",
    show_default=True,
    help="The folder to write.",
)
@click.option(
    "--include",
    "included",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="A module or package that your code imports only inside a function.",
)
def command(
    config: Path, overrides: tuple[str, ...], out: Path, included: tuple[Path, ...]
) -> None:
    """Write the Flower app that runs a federated config across hosts.

    The app holds the config and the modules that it names, and no data.
    """
    from tracker._cli._flower_app import write_app

    files = write_app(config, overrides, out, included)
    say(f"Wrote {', '.join(files)} to {out}. Every node will receive them.")
    say(f"Start it with: flwr run {shlex.quote(str(out))} SUPERLINK --stream")
