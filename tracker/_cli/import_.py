"""``tracker import``. The importers live beside their back ends and only yield events."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from tracker._cli._common import print_warning, say

_into = click.option(
    "--into",
    type=click.Path(file_okay=False, path_type=Path),
    default="runs",
    show_default=True,
    help="The folder to put the runs in.",
)
_rename = click.option(
    "--rename",
    multiple=True,
    metavar="OLD=NEW",
    help="Give a metric another name, as in Loss/test=valid/loss. May be repeated.",
)


@click.group("import")
def command() -> None:
    """Turn TensorBoard folders or MLflow runs into run folders.

    It is safe to repeat, and never overwrites a run.
    """


@command.command()
@click.argument("logdir")
@_into
@_rename
def tensorboard(logdir: str, into: Path, rename: tuple[str, ...]) -> None:
    """Import each folder of event files under LOGDIR."""
    _import("tensorboard", logdir, into, rename)


@command.command()
@click.argument("source")
@click.option("--experiment", "experiments", multiple=True, help="Only this one. May be repeated.")
@click.option("--filter", "query", default="", help="Only the runs that match an MLflow search.")
@click.option("--artifacts", is_flag=True, help="Also download artifacts and images.")
@_into
@_rename
def mlflow(source: str, into: Path, rename: tuple[str, ...], **options: Any) -> None:
    """Import from SOURCE: a tracking URI, an mlflow.db file or an mlruns folder."""
    _import("mlflow", source, into, rename, **options)


def _import(
    back_end: str, source: str, into: Path, rename: tuple[str, ...], **options: Any
) -> None:
    from importlib.metadata import entry_points

    from tracker._cli._importing import folder_for, write_run
    from tracker._cli._renaming import Renames
    from tracker._shared.config import mask_text
    from tracker._shared.text import describe
    from tracker.errors import TrackerError, UsageError

    renames = Renames(rename)
    points = entry_points(group="tracker._importers")
    if back_end not in points.names:
        raise UsageError(f"the {back_end} importer is not installed; reinstall tracker-bus")
    found = failed = 0
    for start, read in points[back_end].load()(source, **options):
        found += 1
        try:
            folder, present = folder_for(start, into.expanduser())
            if present:
                renames.check_present(folder)
            else:
                write_run(folder, start, renames.applied_to(read))
        except Exception as error:  # whatever is wrong with one run, the others may be fine
            failed += 1
            cause = str(error) if isinstance(error, TrackerError) else describe(error)
            say(mask_text(f"Error: {start.name} was not imported: {cause}"), err=True)
        else:
            say(f"{folder}: {'already there' if present else 'imported'}")
    if not found:
        raise UsageError(f"found no runs to import in {mask_text(source)}; check the source")
    if failed:
        raise click.exceptions.Exit(1)
    for problem in renames.unused():
        print_warning(problem)
