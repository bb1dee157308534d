from pathlib import Path

import click

from tracker._cli._common import RUN, print_error, say
from tracker.errors import TrackerError

#: `git bisect run` passes over a commit for which it gets this code.
_CANNOT_TELL = 125


@click.command("redo")
@click.argument("run", type=RUN)
@click.option(
    "--step", type=click.IntRange(1), required=True, metavar="N", help="The step to reach."
)
@click.option(
    "--batch", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE",
    help="Write that step's batch with torch.save.",
)  # fmt: skip
@click.option("--pdb", "debugs", is_flag=True, help="Open a debugger as that step begins.")
@click.option("--layers", is_flag=True, help="Print each layer's health in that step.")
@click.option(
    "--from-start", is_flag=True, help="Use no checkpoint, which holds what the old code made."
)
@click.argument("words", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def command(
    run: Path,
    step: int,
    batch: Path | None,
    debugs: bool,
    layers: bool,
    from_start: bool,
    words: tuple[str, ...],
) -> None:
    """Train up to a step of a run again, from its nearest checkpoint, in a scratch folder.

    COMMAND is the one that trained the run. The exit code is 0 if the record is reproduced, 1 if it
    is not, and 125 if that cannot be told, as when the command fails. The run itself is not changed.
    """
    from tracker._rehearsal.redo import redo
    from tracker._rehearsal.take import DidNotTrain
    from tracker._shared.rehearsal import Rehearsal

    if batch and not batch.absolute().parent.is_dir():
        raise click.UsageError(f"cannot write {batch}; give a file in a folder that exists")
    file = str(batch.absolute()) if batch else ""
    wanted = Rehearsal("", step, batch_file=file, debugs=debugs, reads_layers=layers)
    try:
        code = 0 if redo(run.resolve(), words, wanted, say, from_start=from_start) else 1
    except TrackerError as error:  # any other code would have bisect blame this commit
        for line in error.output if isinstance(error, DidNotTrain) else ():
            say(line, err=True)
        print_error(error)
        code = _CANNOT_TELL
    raise click.exceptions.Exit(code)
