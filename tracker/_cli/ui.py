from contextlib import suppress
from pathlib import Path

import click

from tracker._cli._common import RUN, say
from tracker._shared.urls import location_of


@click.command("ui")
@click.argument("dir", type=RUN, default="runs")
@click.option(
    "-p",
    "--port",
    type=click.IntRange(0, 65535),
    help="The port; 0 takes any.  [default: 6007, or any if that is in use]",
)
@click.option(
    "--host",
    metavar="ADDRESS",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on; 0.0.0.0 lets other machines in.",
)
def command(dir: Path, port: int | None, host: str) -> None:
    """Show the runs in DIR (runs by default) live in a browser, to those who have its token."""
    from tracker._report.server import open_server

    with open_server(dir, port, host) as server, suppress(KeyboardInterrupt):
        say(f"Showing {location_of(dir)} at {server.url} (Ctrl-C to stop)")
        server.serve()
