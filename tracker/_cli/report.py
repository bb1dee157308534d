from pathlib import Path

import click

from tracker._cli._common import say
from tracker._cli._viewing import runs_argument

_MOST_OMISSIONS = 5


@click.command("report")
@runs_argument
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    default="report.html",
    show_default=True,
    help="The file to write, or - for standard output.",
)
def command(runs: tuple[Path, ...], output: Path) -> None:
    """Write runs, or folders of runs, to one HTML file that works offline."""
    from tracker._core.files import write_atomically
    from tracker._report.packing import build_report
    from tracker.errors import UsageError

    report = build_report(runs)
    for problem in report.problems:
        say(f"Warning: {problem}", err=True)
    for omission in report.omissions[:_MOST_OMISSIONS]:
        say(f"To keep the file small: {omission}", err=True)
    if len(report.omissions) > _MOST_OMISSIONS:
        say("The page lists what else is left out.", err=True)
    if str(output) == "-":
        click.echo(report.html, nl=False)
        return
    output = output.expanduser()
    try:
        if output.exists() and not output.is_file():
            output.write_bytes(report.html)  # a pipe or a device is written to, not replaced
        else:
            write_atomically(output.resolve(), report.html)
    except OSError as error:
        raise UsageError(
            f"cannot write {output}: {error.strerror}; choose another file with --output"
        ) from None
    count = f"{report.runs:,} run{'s' * (report.runs != 1)}"
    say(f"Wrote {output} ({count}, {len(report.html) / 1e6:.1f} MB)")
