from pathlib import Path

import click

from tracker._cli import _completing
from tracker._cli._common import PLACE, print_warning, say
from tracker._cli._viewing import json_option, rows_of

_STATUSES = click.Choice(
    ["running", "finished", "failed", "killed", "forked", "rewound"], case_sensitive=False
)


@click.command("ls")
@click.argument("folders", nargs=-1, type=PLACE, metavar="[FOLDER]...")
@click.option(
    "-w",
    "--where",
    multiple=True,
    metavar="CONDITION",
    help="Such as 'lr<=1e-3', 'best<0.5' or 'run~resnet'. All must hold.",
)
@click.option(
    "-t",
    "--tag",
    "tags",
    multiple=True,
    metavar="TAG[=VALUE]",
    shell_complete=_completing.tags,
    help="Only with this tag.",
)
@click.option("--status", "statuses", multiple=True, type=_STATUSES, help="Only in this state.")
@click.option(
    "-s",
    "--sort",
    multiple=True,
    metavar="FIELD",
    shell_complete=_completing.fields,
    help="Rising, or falling as -FIELD; 'best' puts the best first.  [default: started]",
)
@click.option(
    "-c",
    "--column",
    "columns",
    multiple=True,
    metavar="FIELD",
    shell_complete=_completing.fields,
    help="Also show this.",
)
@click.option(
    "-g",
    "--group-by",
    multiple=True,
    metavar="FIELD",
    shell_complete=_completing.fields,
    help="One line for each value, with the mean and spread over seeds. The best comes first.",
)
@click.option("-n", "--limit", type=click.IntRange(min=1), metavar="N", help="Only the first N.")
@json_option
def command(
    folders: tuple[Path | str, ...],
    where: tuple[str, ...],
    tags: tuple[str, ...],
    statuses: tuple[str, ...],
    sort: tuple[str, ...],
    columns: tuple[str, ...],
    group_by: tuple[str, ...],
    limit: int | None,
    as_json: bool,
) -> None:
    """List the runs under folders (by default ./runs).

    A FIELD is run, id, status, step, epoch, best, best_step, goal, started, updated, seconds,
    attempts, state, reason, parent, config.KEY, tag.KEY, or last.METRIC, min.METRIC or max.METRIC.
    The prefixes config., tag. and last. may be left out. Most options may be repeated.
    """
    from tracker._record.finding import has_tag
    from tracker._view.discover import default_folder, find_summaries
    from tracker._view.fields import condition, ordered, resolve
    from tracker._view.pages import listing
    from tracker._view.scores import grouped_lines, grouped_scores, score_lines, setting_scores
    from tracker._view.terminal import emit, screen_width, strict_json, summary_data

    if group_by and (columns or set(sort) - {"best"}):
        raise click.UsageError(
            "--group-by ranks by the best score and takes no --column or --sort; "
            "`tracker sql` can group anything"
        )
    folders = folders or (default_folder(),)
    rows = everything = rows_of(find_summaries(folders, print_warning))
    asked = []
    if everything:
        tests = [condition(text, everything) for text in where]
        rows = [
            row
            for row in ordered(everything, "started")
            if (not statuses or row.summary.state in statuses)
            and all(has_tag(row.summary.tags, tag) for tag in tags)
            and all(test(row) for test in tests)
        ]
        keys = [(resolve(key.removeprefix("-"), everything), key.startswith("-")) for key in sort]
        for field, descending in reversed(keys):
            rows = ordered(rows, field, descending)
        asked = [resolve(field, everything) for field in columns] + [field for field, _ in keys]
    if group_by and rows:
        scores = grouped_scores(rows, [resolve(field, everything) for field in group_by])[:limit]
        data = [{"group": values} | vars(score) for values, score in scores]
        emit([strict_json(data, indent=2)] if as_json else grouped_lines(scores))
        return
    rows, listed = rows[:limit], {row.label for row in rows}
    if as_json:
        emit([strict_json([summary_data(row.label, row.summary) for row in rows], indent=2)])
    elif rows:
        emit(listing(rows, asked))
        if "best" in sort and screen_width():  # a pipe gets one line for each run, and no more
            emit(score_lines(setting_scores(everything, listed)[:limit]))
    elif everything:
        say(f"No run matches, of {len(everything):,}.", err=True)
    else:
        say(f"No runs under {', '.join(map(str, folders))}.", err=True)
