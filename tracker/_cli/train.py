import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click

from tracker._cli._common import say
from tracker._cli._launching import LaunchOptions, is_rank, launch_options
from tracker._shared.text import describe
from tracker._shared.urls import location_of
from tracker.errors import ClientError, ResumeError, TrackerError, UsageError


@click.command("train")
@click.argument("config", type=click.Path(path_type=Path))
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@launch_options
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
    launching: LaunchOptions,
    resume: bool | None,
    rewind_to: int | None,
    check: bool,
) -> None:
    """Train as a YAML file says. Run it again to resume.

    KEY=VALUE changes a setting, as in recipe.lr=0.01. `tracker init` writes a file to start from.
    """
    from tracker._shared.job import become_rank

    become_rank()
    from tracker.training._config import load
    from tracker.training._config._resuming import check_resume

    ranks = int(os.environ["WORLD_SIZE"]) if is_rank() else launching.ranks
    experiment = load(config, overrides)
    if ranks > 1 and experiment.federated:
        raise UsageError("a federated run takes one process; leave out --nproc and torchrun")

    if check:
        say(experiment.check())
        say(f"{config} is fine. It trains in {location_of(experiment.dir)}.")
    elif launching.ranks > 1 or launching.restarts:
        experiment.check(quiet=True)  # so that a fault is reported once, not by every rank
        flags = [] if resume is None else ["--resume" if resume else "--no-resume"]
        flags += [] if rewind_to is None else [f"--rewind-to={rewind_to}"]
        # -P: the working folder must not shadow installed modules, as it does not for `tracker`.
        words = ["-P", "-m", "tracker", "train", *flags, os.path.abspath(config), *overrides]
        raise click.exceptions.Exit(launching.launch(words))
    else:
        if resume is False and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
            resume = None  # the run that is there is this job's own
        options = {"resume": "auto" if resume is None else resume, "rewind_to": rewind_to}
        check_config = partial(check_resume, experiment, say, resume, rewind_to)
        with _reporting_to_launcher(), _reworded_errors(experiment.dir):
            experiment.train(say, check_config=check_config, **options)


@contextmanager
def _reporting_to_launcher() -> Iterator[None]:
    """The launcher prints one of tracker's errors once, where each rank would repeat it."""
    from tracker._shared.job import Launcher, note_error

    try:
        yield
    except Exception as error:
        note_error(error)
        has_launcher = (launcher := Launcher.from_environment()) and launcher.pid == os.getppid()
        if has_launcher and isinstance(error, TrackerError) and not os.environ.get("TRACKER_DEBUG"):
            raise click.exceptions.Exit(1) from None
        raise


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
