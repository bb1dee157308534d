from pathlib import Path

import click

from tracker._cli import _completing
from tracker._cli._common import Failures, runs_argument, runs_in
from tracker._cli._sinks import build_sink, deliver, option_flags, parse_options, timeout_option


@click.command("replay")
@runs_argument
@click.option(
    "--to",
    "names",
    multiple=True,
    required=True,
    metavar="NAME",
    shell_complete=_completing.sinks,
    help="A sink to feed.",
)
@option_flags
@timeout_option
def command(
    runs: tuple[Path, ...], names: tuple[str, ...], flags: tuple[str, ...], timeout: float
) -> None:
    """Feed whole runs to sinks. Safe to repeat."""
    from tracker._log.readable import readable_history

    sinks = list(dict.fromkeys(name.strip() for given in names for name in given.split(",")))
    options = parse_options(flags, sinks)
    for name in sinks:
        build_sink(name, options.get(name, {}))  # a bad name or option stops us before any work

    failures = Failures()
    for run in runs_in(runs, failures):
        with failures:
            readable_history(run)  # an unreadable run is named once, not for each sink
            for name in sinks:
                with failures:
                    sink = build_sink(name, options.get(name, {}))
                    deliver(run, sink, from_start=True, timeout=timeout)
    failures.exit_if_any()
