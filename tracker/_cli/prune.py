import click

from tracker._cli._common import Failures, runs_to_edit, say


@click.command("prune")
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@click.option("--dry-run", is_flag=True, help="Only list the files.")
def command(runs: tuple[str, ...], yes: bool, dry_run: bool) -> None:
    """Free the space of old checkpoints and abandoned files.

    Each run keeps its log, its best checkpoint and the one that it would go on from.
    """
    from rich.filesize import decimal

    from tracker._log.liveness import is_open
    from tracker._run.pruning import prune, unneeded_files

    failures, planned = Failures(), {}
    for folder, location in runs_to_edit(runs, failures):
        with failures:
            if is_open(folder):
                say(f"{location} is running, and is left alone")
            elif files := unneeded_files(folder):
                planned[location] = files
                say(str(location))
                for file in files:
                    say(f"  {decimal(file.size):>9}  {file.path}  ({file.reason})")
    total = decimal(sum(file.size for files in planned.values() for file in files))
    if not planned or dry_run:
        say(f"This would free {total}." if planned else "There is nothing to free.")
    elif yes or click.confirm(f"Delete these files and free {total}?"):
        freed = 0
        for location, files in planned.items():
            with failures:
                freed += prune(location, {file.path for file in files})
        say(f"Freed {decimal(freed)}.")
    failures.exit_if_any()
