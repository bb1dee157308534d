"""``tracker import``, which has a subcommand for each installed importer.

An importer is a click command in the entry-point group ``tracker.importers``. Its function yields a
pair for each run: the ``Start`` event, and a function that reads the other events (see ``Read`` in
``_importing.py``). This module adds the options that all importers share, and writes the runs.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tracker._cli._common import print_warning, say
from tracker._shared.files import run_path
from tracker._shared.urls import parse_url
from tracker.errors import TrackerError, UsageError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from tracker._cli._importing import Read
    from tracker.events import Start

_GROUP, _BUILT_IN = "tracker.importers", "tracker_plugins."
_SHARED_OPTIONS = (
    click.Option(
        ["--into"],
        type=click.Path(file_okay=False, path_type=Path),
        default="runs",
        show_default=True,
        help="The folder to put the runs in.",
    ),
    click.Option(
        ["--rename"],
        multiple=True,
        metavar="OLD=NEW",
        help="Give a metric another name, as in Loss/test=valid/loss. May be repeated.",
    ),
)


class _Importers(click.Group):
    """Loads an importer only when it is run or listed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_installed())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        from tracker._shared.text import choices, describe

        points = _installed()
        if cmd_name not in points:
            if ctx.resilient_parsing:  # the shell is completing a word
                return None
            raise click.UsageError(f"no importer {cmd_name!r}; {choices(cmd_name, points)}")
        try:
            return _subcommand(cmd_name, points[cmd_name].load())
        except (Exception, SystemExit) as error:
            source = points[cmd_name].value
            return _broken(cmd_name, f"{source} could not be loaded: {describe(error)}")


@click.group("import", cls=_Importers)
def command() -> None:
    """Turn another tool's runs, such as W&B's or MLflow's, into run folders.

    It is safe to repeat, and never overwrites a run.
    """


def _installed() -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points

    # Another package's importer takes the place of a built-in one of the same name.
    points = sorted(entry_points(group=_GROUP), key=lambda p: not p.value.startswith(_BUILT_IN))
    return {point.name: point for point in points}


def _subcommand(name: str, importer: object) -> click.Command:
    """Returns a copy of the importer's command that also writes the runs that it yields."""
    if not isinstance(importer, click.Command) or (find_runs := importer.callback) is None:
        raise TypeError("an importer must be a function that is decorated with @click.command()")
    for own in importer.params:
        if own.name in ("into", "rename") or {"--into", "--rename"} & set(own.opts):
            raise TypeError("--into and --rename are added by tracker, so an importer has neither")

    def run(into: Path, rename: tuple[str, ...], **options: Any) -> None:
        arguments = (own.name for own in importer.params if isinstance(own, click.Argument))
        given = (options.get(argument or "") for argument in arguments)
        words = (word for each in given for word in (each if isinstance(each, tuple) else [each]))
        source = " ".join(map(str, words)) or name
        if parse_url(into):
            raise UsageError("runs are imported into a folder; give --into a path, not a URL")
        _import(find_runs(**options), source, run_path(into), rename)

    subcommand = copy.copy(importer)
    subcommand.name, subcommand.callback = name, run
    subcommand.params = [*importer.params, *_SHARED_OPTIONS]
    return subcommand


def _broken(name: str, problem: str) -> click.Command:
    """Stands in for an importer that cannot be loaded, so that the others are still listed."""

    @click.command(
        name,
        short_help="Broken; run it to see why.",
        add_help_option=False,
        context_settings={"ignore_unknown_options": True, "allow_extra_args": True},
    )
    def explain() -> None:
        raise UsageError(f"importer {name!r}: {problem}; repair or reinstall its package")

    return explain


def _import(
    runs: Iterable[tuple[Start, Read]], source: str, into: Path, rename: tuple[str, ...]
) -> None:
    from tracker._cli._importing import folder_for, write_run
    from tracker._cli._renaming import Renames
    from tracker._shared.secrets import mask_text
    from tracker._shared.text import describe

    renames = Renames(rename)
    found = failed = 0
    for start, read in runs:
        found += 1
        try:
            folder, present = folder_for(start, into)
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
