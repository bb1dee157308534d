import json
import os
import shlex
import statistics
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from tracker._cli._common import say
from tracker.errors import TrackerError, UsageError


@click.command("sweep")
@click.argument("file", type=click.Path(path_type=Path), metavar="SWEEP.yaml")
@click.option(
    "--jobs",
    type=click.IntRange(1, 256),
    default=1,
    metavar="N",
    help="Trials at once: one per GPU.",
)
@click.option("--check", is_flag=True, help="Check the file; do not train.")
def command(file: Path, jobs: int, check: bool) -> None:
    """Search for the best settings. Run it again to resume, or on more machines to join."""
    from tracker._shared.plugins import SWEPT_VARIABLE
    from tracker._sweep.spec import WandbSpec, read

    spec = read(file)
    if not find_spec("optuna"):
        raise UsageError(
            'a sweep needs Optuna; install it with pip install ".[sweep]" in the clone'
        )
    import optuna

    from tracker._sweep.commands import Workers, repeating, values_of
    from tracker._sweep.in_process import local_folder

    folder = local_folder(spec.dir or Path("runs", file.stem))
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    workers = Workers(spec, folder, lambda trial: say(_line(trial, spec.watch)))
    if check:
        workers.check()
        say(f"{file} is fine. Its runs go in {folder}.")
        return
    if "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError(
            "each rank would run a trial of its own; start tracker sweep once, and put torchrun "
            "in the file's command"
        )
    say(f"Sweeping in {folder}" + " until Ctrl-C, since the file has no run_cap" * spec.is_endless)
    study = workers.run(jobs)
    if workers.signal:
        say("Interrupted. Run the same command to go on.")
        raise click.exceptions.Exit(128 + workers.signal)
    counts = Counter(_state(trial) for trial in study.trials)
    say("Trials: " + ", ".join(f"{n} {state}" for state, n in counts.items()))
    if not counts["complete"]:
        raise TrackerError(
            f"no trial has a result; {folder / 'output'} says why. Failed trials use up the budget, "
            "so after mending the cause, delete the sweep's folder or raise the budget"
        )
    if not spec.watch:
        return
    say(f"Best is {_line(study.best_trial, spec.watch)}")
    again = folder.with_name(f"{folder.name}-best")
    words = repeating(spec, folder, study.best_trial, again)
    prefix = "" if spec.train else f"TRACKER_DIR={shlex.quote(str(again))} "
    if isinstance(spec, WandbSpec):
        swept = json.dumps(spec.config(values_of(study.best_trial)))
        prefix += f"{SWEPT_VARIABLE}={shlex.quote(swept)} "
    say(f"To repeat it: {prefix}{shlex.join(words[2:] if spec.train else words)}")


def _state(trial: Any) -> str:
    return "failed" if trial.state.name == "FAIL" else str(trial.state.name.lower())


def _line(trial: Any, watch: str) -> str:
    from tracker._sweep.commands import values_of

    result = _state(trial)
    if trial.state.name == "COMPLETE" and watch:
        seeds = trial.user_attrs["values"]
        finite = len(seeds) > 1 and abs(trial.value) < float("inf")
        result = f"{watch} {trial.value:.5g}" + (
            f" ± {statistics.stdev(seeds):.2g}" if finite else ""
        )
    shown = (
        f"{name}={data:.4g}" if isinstance(data, float) and len(text) > 10 else f"{name}={text}"
        for name, (data, text) in values_of(trial).items()
    )
    return f"trial {trial.number}: {result}  {' '.join(shown)}"
