import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click

from tracker._cli._common import say
from tracker._shared.text import describe
from tracker._shared.urls import location_of
from tracker.errors import ClientError, ResumeError, TrackerError, UsageError


@click.command("train")
@click.argument("config", type=click.Path(path_type=Path))
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--nproc", type=click.IntRange(1, 1024), metavar="N", help="Processes: one per GPU.")
@click.option(
    "--resume/--no-resume",
    default=None,
    help="Go on even with a finished run or changed config or data; or refuse any run that is there.",
)
@click.option(
    "--rewind-to", type=click.IntRange(min=0), metavar="STEP", help="Go back to a checkpoint first."
)
@click.option("--check", is_flag=True, help="Check the config and try one batch; do not train.")
def command(
    config: Path,
    overrides: tuple[str, ...],
    nproc: int | None,
    resume: bool | None,
    rewind_to: int | None,
    check: bool,
) -> None:
    """Train as a YAML file says. Run it again to resume.

    KEY=VALUE changes a setting, as in recipe.lr=0.01. `tracker init` writes a file to start from.
    """
    from tracker._cli._launching import launch, reporting_to_launcher
    from tracker.training._config import load
    from tracker.training._config._resuming import check_resume

    under_torchrun = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if nproc and under_torchrun:
        raise UsageError("torchrun has started the processes already; leave out --nproc")
    ranks = int(os.environ["WORLD_SIZE"]) if under_torchrun else nproc or 1
    experiment = load(config, overrides)
    if ranks > 1 and experiment.federated:
        raise UsageError("a federated run takes one process; leave out --nproc and torchrun")

    if check:
        say(experiment.check())
        say(f"{config} is fine. It trains in {location_of(experiment.dir)}.")
    elif nproc and nproc > 1:
        experiment.check(quiet=True)  # so that a fault is reported once, not by every rank
        flags = [] if resume is None else ["--resume" if resume else "--no-resume"]
        flags += [] if rewind_to is None else [f"--rewind-to={rewind_to}"]
        arguments = ["train", *flags, os.path.abspath(config), *overrides]
        raise click.exceptions.Exit(launch(nproc, arguments))
    else:
        options = {"resume": "auto" if resume is None else resume, "rewind_to": rewind_to}
        check_config = partial(check_resume, experiment, say, resume, rewind_to)
        with reporting_to_launcher(), _reworded_errors(experiment.dir):
            experiment.train(say, check_config=check_config, **options)


@contextmanager
def _reworded_errors(run_dir: Path) -> Iterator[None]:
    """Words errors for the command line, with the file and line of any in the user's own code."""
    from tracker.training._config._resuming import in_flags
    from tracker.training._fields import place_of

    try:
        yield
    except ResumeError as error:
        raise in_flags(error, run_dir) from None
    except ClientError as error:
        if place := place_of(error.__cause__):
            raise ClientError(f"{error} (raised{place})") from error
        raise
    except Exception as error:
        if isinstance(error, TrackerError | BrokenPipeError) or not (place := place_of(error)):
            raise
        raise TrackerError(
            f"{describe(error)}{place} (set TRACKER_DEBUG=1 for the traceback)"
        ) from error
