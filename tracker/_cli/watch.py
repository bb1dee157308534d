import os
import sys
from pathlib import Path

import click

from tracker._cli._common import RUN, print_warning
from tracker._cli._viewing import json_option, metric_option, one_run
from tracker._shared.text import encodable


@click.command("watch")
@click.argument("run", required=False, type=RUN)
@metric_option
@click.option(
    "--interval",
    type=click.FloatRange(min=0.05),
    metavar="SECONDS",
    help="Between updates.  [default: 1, or 5 when piped]",
)
@click.option(
    "--last-step",
    type=click.IntRange(1, sys.maxsize),
    metavar="STEP",
    help="Where the run will end, for the ETA of a run that does not say.",
)
@click.option("--once", is_flag=True, help="Show the run as it stands, and exit.")
@json_option
def command(
    run: Path | None,
    patterns: tuple[str, ...],
    interval: float | None,
    last_step: int | None,
    once: bool,
    as_json: bool,
) -> None:
    """Follow a run's curves and ETA until it ends.

    Given a folder of runs, it follows the latest. Piped, it prints a line for each update.
    """
    from tracker._record.summary import summarise
    from tracker._view import watching
    from tracker._view.fields import WHERE_SAMPLES_ARE, chosen_metrics, for_samples
    from tracker._view.live import LiveRun

    run = one_run(run)
    live = LiveRun(run, patterns)
    if patterns and live.status != "running":  # a live run may yet log them
        chosen_metrics(summarise(run).metrics, patterns)
    elif not live.last and for_samples(patterns):
        print_warning(WHERE_SAMPLES_ARE)
    on_screen = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    show = watching.show_screen if on_screen else watching.show_lines
    updates = watching.updates(live, interval or (1.0 if on_screen else 5.0), last_step, once)
    (watching.show_json if as_json else show)(encodable(run.name), live, updates)
