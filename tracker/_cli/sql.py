from pathlib import Path

import click

from tracker._cli._common import PLACE, print_warning
from tracker._cli._viewing import rows_of
from tracker.errors import UsageError


@click.command("sql")
@click.argument("query")
@click.argument("runs", nargs=-1, type=PLACE, metavar="[RUN]...")
@click.option(
    "--format",
    "format_",
    type=click.Choice(["table", "csv", "json"], case_sensitive=False),
    default="table",
    show_default=True,
    help="A table rounds numbers, and the others do not.",
)
def command(query: str, runs: tuple[Path | str, ...], format_: str) -> None:
    """Ask about runs (by default ./runs) in DuckDB's SQL.

    \b
    runs(run, status, step, best, diverged, config.KEY, tag.KEY, last.METRIC, ...)
    params(run, key, value)
    metrics(run, name, step, time, value)
    events(run, type, step, time, data)
    """
    from tracker._query.database import answer
    from tracker._query.printing import PRINTERS
    from tracker._view.discover import default_folder, require_summaries

    rows = rows_of(require_summaries(runs or [default_folder()], print_warning))
    try:
        with answer(query, rows, print_warning) as result:
            PRINTERS[format_](result)
    except UsageError as error:  # other errors are one line, but DuckDB's points at the mistake
        click.echo(f"Error: {error}", err=True)
        raise click.exceptions.Exit(1) from None
