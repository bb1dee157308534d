from pathlib import Path

import click

from tracker._cli._common import Failures, runs_argument, runs_in, say
from tracker.errors import LogError


@click.command("check")
@runs_argument
def command(runs: tuple[Path, ...]) -> None:
    """Verify a run's files and show how far each sink has got.

    Exits with 1 if the log, a media file or a checkpoint is damaged.
    """
    failures = Failures()
    for run in runs_in(runs, failures):
        with failures:
            _check(run)
    failures.exit_if_any()


def _check(run: Path) -> None:
    from tracker._delivery.inspection import inspect_run
    from tracker._log.readable import readable_history

    readable_history(run)
    findings = inspect_run(run)
    say(str(run))
    for finding in findings:
        say(f"  {finding.part}: {finding.summary}")
        for problem in finding.problems:
            say(f"    {problem}")
    if damaged := [finding.part for finding in findings if finding.problems]:
        raise LogError(f"{run} has damage in: {', '.join(damaged)}; the rest can still be read")
