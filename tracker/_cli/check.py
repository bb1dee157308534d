from pathlib import Path

import click

from tracker._cli._common import for_each_run, runs_argument, say
from tracker.errors import LogError


@click.command("check")
@runs_argument
def command(runs: tuple[Path, ...]) -> None:
    """Verify a run's files and show how far each sink has got.

    Exits with 1 if the log, a media file or a checkpoint is damaged.
    """
    from tracker._delivery.inspection import inspect_run

    def check(run: Path) -> None:
        findings = inspect_run(run)
        say(str(run))
        for finding in findings:
            say(f"  {finding.part}: {finding.summary}")
            for problem in finding.problems:
                say(f"    {problem}")
        if damaged := [finding.part for finding in findings if finding.problems]:
            raise LogError(f"{run} has damage in: {', '.join(damaged)}; the rest can still be read")

    for_each_run(runs, check)
