from pathlib import Path

import click

from tracker._cli._common import print_warning, runs_argument, say
from tracker._cli._viewing import OUTPUT, STANDARD_OUTPUT, writing

_MOST_OMISSIONS = 5


@click.command("report")
@runs_argument
@click.option(
    "-o",
    "--output",
    type=OUTPUT,
    default="report.html",
    show_default=True,
    help="The file to write, or - for standard output.",
)
def command(runs: tuple[Path, ...], output: Path) -> None:
    """Write runs, or folders of runs, to one HTML file that works offline."""
    from tracker._report.packing import build_report

    report = build_report(runs)
    for problem in report.problems:
        print_warning(problem)
    for omission in report.omissions[:_MOST_OMISSIONS]:
        say(f"To keep the file small: {omission}", err=True)
    if len(report.omissions) > _MOST_OMISSIONS:
        say("The page lists what else is left out.", err=True)
    with writing(output) as file:
        file.write(report.html)
    if output != STANDARD_OUTPUT:
        count = f"{report.runs:,} run{'s' * (report.runs != 1)}"
        say(f"Wrote {output} ({count}, {len(report.html) / 1e6:.1f} MB)")
