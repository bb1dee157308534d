from pathlib import Path

import click

import tracker
from tracker._cli._common import Failures, runs_to_edit, say
from tracker._shared.urls import location_of


@click.command("tag")
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.argument("name", metavar="NAME[=VALUE]")
@click.option("--move", is_flag=True, help="Take it from the other runs in this run's folder.")
@click.option("--remove", is_flag=True, help="Take it away.")
def command(runs: tuple[str, ...], name: str, move: bool, remove: bool) -> None:
    """Tag runs that have ended. Their sinks get the tag too.

    FOLDER@NAME then stands for the newest run in the folder that has the tag.
    """
    from tracker._record.finding import has_tag, summaries_in
    from tracker._record.summary import summarise
    from tracker.events import Tags

    key, _, value = name.partition("=")
    if not (key := key.strip()):
        raise click.BadParameter("give a name, as in baseline or dataset=v2", param_hint="NAME")
    failures = Failures()
    found = runs_to_edit(runs, failures)
    if move and (remove or len(found) > 1):
        raise click.UsageError("--move takes one run, and no --remove")
    holders: list[Path] = []
    for folder, location in found:
        if remove:
            holders += [folder] if has_tag(summarise(folder).tags, name) else []
            continue
        with failures:
            with tracker.edit(location) as run:
                run.tag(**{key: value})
            say(f"Tagged {location}")
            if move:  # only now, so that some run has the tag at every moment
                own = folder.resolve()
                beside = (each for each in summaries_in(location_of(own.parent)) if each.dir != own)
                holders = [each.dir for each in beside if has_tag(each.tags, name)]
    for holder in map(location_of, holders):
        with failures:
            with tracker.edit(holder) as run:
                run.emit(Tags(tags={}, removed=[key]))
            say(f"Took {name} from {holder}")
    if remove and found and not holders:
        raise click.ClickException(f"none of these runs has the tag {name!r}")
    failures.exit_if_any()
