import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import click

from tracker._cli._common import for_each_run
from tracker._cli._viewing import caution, metric_option, runs_argument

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
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="A file to write in place of standard output.",
)
@metric_option
def command(
    runs: tuple[Path, ...], format_: str | None, output: Path | None, patterns: tuple[str, ...]
) -> None:
    """Write runs' metrics as rows of run, name, step, time and value.

    A folder of runs stands for all of them.
    """
    from tracker._view.discover import require_runs, short_labels
    from tracker._view.fields import chosen_metrics
    from tracker._view.points import WRITERS, read_rows
    from tracker._view.summary import summarise

    output = None if output == Path("-") else output
    format_ = format_ or _format_for(output)
    if format_ == "parquet" and not output and sys.stdout.isatty():
        raise click.UsageError("Parquet is not text; name a file with --output")

    found: dict[Path, Path] = {}
    failed = not _succeeds(
        runs, lambda path: found.update((r.resolve(), r) for r in require_runs([path], caution))
    )
    if not found:
        raise click.exceptions.Exit(1)
    labels = dict(zip(found.values(), short_labels(list(found.values())), strict=True))
    if patterns:
        chosen_metrics((name for run in labels for name in summarise(run).metrics), patterns)
    with _opened(output) as file, WRITERS[format_](file) as write:

        def export(run: Path) -> None:
            for rows in read_rows(run, patterns):
                write(labels[run], rows)

        failed |= not _succeeds(labels, export)
    if failed:
        raise click.exceptions.Exit(1)


def _format_for(output: Path | None) -> str:
    if not output or not output.suffix:
        return "csv"
    if format_ := _BY_SUFFIX.get(output.suffix.lower()):
        return format_
    raise click.UsageError(
        f"cannot tell a format from {output.suffix!r}; end the name in one of "
        f"{', '.join(_BY_SUFFIX)}, or give --format {'|'.join(_FORMATS)}"
    )


def _succeeds(runs: Iterable[Path], work: Callable[[Path], None]) -> bool:
    with suppress(click.exceptions.Exit):
        for_each_run(runs, work)
        return True
    return False


@contextmanager
def _opened(output: Path | None) -> Iterator[BinaryIO]:
    """A file takes the place of an older one only once it is whole."""
    from tracker._core.files import replacing

    if output is None:
        yield sys.stdout.buffer
    elif output.exists() and not output.is_file():  # a pipe or a device
        with output.open("wb") as file:
            yield file
    else:
        with replacing(output.resolve()) as file:
            yield file
