import csv
import sys
from pathlib import Path

import click

from tracker._cli._common import for_each_run, runs_argument


@click.command("export")
@runs_argument
@click.option("--format", "format_", type=click.Choice(["csv"]), default="csv")
def command(runs: tuple[Path, ...], format_: str) -> None:
    """Write runs' metrics as rows of run, name, step, time and value."""
    import tracker
    from tracker._core.text import spreadsheet_safe
    from tracker.events import Metrics

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["run", "name", "step", "time", "value"])

    def export(run: Path) -> None:
        record = tracker.load(run)
        for event in record.events():
            if isinstance(event, Metrics):
                for name, value in event.values.items():
                    cells = spreadsheet_safe(record.dir.name), spreadsheet_safe(name)
                    writer.writerow([*cells, event.step, event.time, value])

    for_each_run(runs, export)
