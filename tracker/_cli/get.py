from pathlib import Path

import click

from tracker._cli._common import RUN, say


@click.command("get")
@click.argument("run", type=RUN)
@click.argument("name")
@click.option("--step", type=int, help="As it was logged at this step.  [default: its last]")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="Where to put it. Nothing is overwritten.  [default: the cache]",
)
def command(run: Path, name: str, step: int | None, output: Path | None) -> None:
    """Get a file or folder that a run has logged, and print its path."""
    from tracker._log.history import History
    from tracker._record import artifacts
    from tracker._record.record import load

    if output is None:
        say(str(load(run).artifact(name, step)))
        return
    files, output = artifacts.find(History(run), name, step), output.expanduser()
    if "" in files and output.is_dir():
        output /= artifacts.file_name(name)
    artifacts.copy_out(run, files, output, replace=False)
    say(str(output))
