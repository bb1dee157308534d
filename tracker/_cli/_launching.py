"""The options that several commands have for starting and steering a job."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from tracker._cli._common import print_warning

if TYPE_CHECKING:
    from pathlib import Path

timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Give up waiting after this long.",
)
_HANG_TIMEOUT = 300.0
_OPTIONS = [
    click.option(
        "--nproc",
        type=click.IntRange(1, 1024),
        metavar="N",
        help="Processes on a node: one per GPU.",
    ),
    click.option(
        "--restarts",
        type=click.IntRange(0),
        default=0,
        metavar="K",
        help="Start again after a failure or a hang, up to K times without progress.",
    ),
    click.option(
        "--hang-timeout",
        type=click.FloatRange(1, 1e7),
        metavar="SECONDS",
        help=f"With --restarts, end a job whose step hangs for this long.  [default: {_HANG_TIMEOUT:g}]",
    ),
    click.option(
        "--nnodes",
        type=click.IntRange(1),
        metavar="N",
        help="Nodes, each of which runs this same command.  [default: $PET_NNODES, or 1]",
    ),
    click.option(
        "--rdzv-endpoint",
        envvar="PET_RDZV_ENDPOINT",
        metavar="HOST:PORT",
        help="Where several nodes meet: a free port on one of them.",
    ),
]


@dataclass(frozen=True)
class LaunchOptions:
    nproc: int | None
    restarts: int
    hang_timeout: float | None
    nnodes: int | None
    rdzv_endpoint: str | None

    @property
    def nodes(self) -> int:
        """A rank inherits the variable, and is no launcher itself."""
        given = "" if is_rank() else os.environ.get("PET_NNODES", "")
        return self.nnodes or (int(given) if given.isdigit() else 1)

    @property
    def ranks(self) -> int:
        return (self.nproc or 1) * self.nodes

    @property
    def needs_launcher(self) -> bool:
        return bool(self.nproc or self.restarts or self.nodes > 1)

    def check(self) -> None:
        if self.needs_launcher and is_rank():
            raise click.UsageError(
                "torchrun has started the processes already; leave out --nproc, --nnodes and "
                "--restarts, or leave out torchrun"
            )
        if self.nodes > 1 and not self.rdzv_endpoint:
            raise click.UsageError("several nodes need a place to meet; give --rdzv-endpoint")
        if self.hang_timeout and not self.restarts:
            print_warning("without --restarts a hang is only named, so --hang-timeout does nothing")

    def launch(self, words: list[str], folder: "Path | None" = None) -> int:
        """Runs Python with these words on each rank until the job ends, and returns the exit code."""
        from tracker._launch.agent import Settings, launch

        timeout = (self.hang_timeout or _HANG_TIMEOUT) if self.restarts else None
        settings = Settings(
            self.nproc, self.nodes, self.rdzv_endpoint or "", self.restarts, timeout
        )
        return launch(settings, words, folder)


def is_rank() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def launch_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options, and hands them to the command as its argument ``launching``."""

    @wraps(command)
    def collected(**given: Any) -> None:
        options = LaunchOptions(*(given.pop(each.name) for each in fields(LaunchOptions)))
        options.check()
        command(launching=options, **given)

    for option in reversed(_OPTIONS):
        collected = option(collected)
    return collected
