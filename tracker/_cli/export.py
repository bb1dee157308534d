import sys
from pathlib import Path

import click

from tracker._cli._common import Failures, runs_argument, runs_in
from tracker._cli._viewing import OUTPUT, STANDARD_OUTPUT, metric_option, writing

_FORMATS = ("csv", "jsonl", "parquet")
_BY_SUFFIX = {f".{name}": name for name in _FORMATS} | {".json": "jsonl", ".ndjson": "jsonl"}


@click.command("export")
@runs_argument
@click.option(
    "--format",
    "format_",
    type=click.Choice(_FORMATS, case_sensitive=False),
    help="[default: as the output's name ends, or csv]",
)
@click.option(
    "-o", "--output", type=OUTPUT, default="-", help="A file to write in place of standard output."
)
@metric_option
def command(
    runs: tuple[Path, ...], format_: str | None, output: Path, patterns: tuple[str, ...]
) -> None:
    """Write runs' metrics as rows of run, name, step, time and value.

    A folder of runs stands for all of them. --metric 'system/*' gives the system plugin's samples.
    """
    from tracker._view.discover import short_labels
    from tracker._view.formats import WRITERS
    from tracker._view.points import check_patterns, read_points

    format_ = format_ or _format_for(output)
    if format_ == "parquet" and output == STANDARD_OUTPUT and sys.stdout.isatty():
        raise click.UsageError("Parquet is not text; name a file with --output")
    failures = Failures()
    if found := runs_in(runs, failures):
        check_patterns(found, patterns)
        with writing(output) as file, WRITERS[format_](file) as write:
            for run, label in zip(found, short_labels(found), strict=True):
                with failures:
                    for points in read_points(run, patterns):
                        write(label, points)
    failures.exit_if_any()


def _format_for(output: Path) -> str:
    if not output.suffix:
        return "csv"
    if format_ := _BY_SUFFIX.get(output.suffix.lower()):
        return format_
    raise click.UsageError(
        f"cannot tell a format from {output.suffix!r}; end the name in one of "
        f"{', '.join(_BY_SUFFIX)}, or give --format {'|'.join(_FORMATS)}"
    )
