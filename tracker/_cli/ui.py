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
    help="The port on 127.0.0.1; 0 takes any.  [default: 6007, or any if that is in use]",
)
def command(dir: Path, port: int | None) -> None:
    """Show the runs in DIR (runs by default) live in a browser."""
    from tracker._report.server import open_server

    with open_server(dir, port) as server, suppress(KeyboardInterrupt):
        say(f"Showing {location_of(dir)} at {server.url} (Ctrl-C to stop)")
        server.serve_forever()
