"""A sweep over a Python function."""

import os
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

import tracker
from tracker._record.summary import OBJECTIVE
from tracker._shared.direction import direction
from tracker._shared.files import run_path
from tracker._shared.plugins import DEFAULTS, as_list
from tracker._shared.text import printable, warn
from tracker._shared.urls import url_of
from tracker._sweep.study import Budget, Outcome, Sweep
from tracker._sweep.trial import Pruning, TrialOver, ended_run, outcome_of, tags_of
from tracker.errors import UsageError
from tracker.events import Mode


class _RecordedTrial(optuna.Trial):
    """Puts each parameter into the run's config as it is suggested."""

    run: tracker.Run

    def suggest_float(self, name: str, *arguments: Any, **options: Any) -> Any:
        return self._recorded(name, super().suggest_float(name, *arguments, **options))

    def suggest_int(self, name: str, *arguments: Any, **options: Any) -> Any:
        return self._recorded(name, super().suggest_int(name, *arguments, **options))

    def suggest_categorical(self, name: str, choices: Any) -> Any:
        return self._recorded(name, super().suggest_categorical(name, choices))

    def _recorded(self, name: str, value: Any) -> Any:
        self.run.update_config({name: value})
        return value


def local_folder(given: str | os.PathLike[str]) -> Path:
    if url_of(folder := run_path(given).resolve()):
        raise UsageError("a sweep needs a folder with file locks, and not a URL; give a path")
    return folder


def sweep(
    dir: str | os.PathLike[str],
    objective: Callable[[tracker.Run, optuna.Trial], object],
    *,
    trials: int | None = None,
    watch: str = "valid/loss",
    mode: Mode = "min",
    sampler: optuna.samplers.BaseSampler | None = None,
    pruner: optuna.pruners.BasePruner | None = None,
    minutes: float | None = None,
    storage: str | None = None,
    plugins: Iterable[object] | None = None,
) -> optuna.Study:
    """Calls ``objective(run, trial)`` with a run in ``dir/<number>``, and returns the study.

    Run it again, or in more processes, and it goes on. An interrupted trial resumes from its
    checkpoint with the same parameters.

    Args:
        objective: If it returns no number, the trial's value is the best one of ``watch``.
        trials: The number of trials in all, failed and pruned ones included.
        sampler: By default Optuna's, which is TPE.
        pruner: It is given each value of ``watch``. By default no trial is pruned.
        minutes: No trial begins once the sweep has run for this long.
        storage: A database's URL, in place of a file in ``dir``.
        plugins: For each run, as in ``tracker.start``.
    """
    limits = [limit for limit in (trials, minutes) if limit is not None]
    if not limits or not all(isinstance(limit, int | float) and limit > 0 for limit in limits):
        raise UsageError("a sweep needs a budget; give trials or minutes as a positive number")
    folder, mode = local_folder(dir), direction(watch, mode)
    listed = as_list(plugins, DEFAULTS)
    shared = Sweep(folder, mode, {"watch": watch}, storage=storage, sampler=sampler, pruner=pruner)

    def train(asked: optuna.Trial, run_dir: Path) -> None:
        trial = _RecordedTrial(asked.study, asked._trial_id)
        callbacks = [Pruning(trial, watch)] if pruner else []
        trial.run = tracker.start(run_dir, plugins=[*listed, *callbacks])
        try:
            with trial.run as run, suppress(TrialOver):
                run.tag(**tags_of(folder, shared.id, trial.number))
                run.set_goal(watch, mode)
                try:
                    returned: Any = objective(run, trial)
                except optuna.TrialPruned:
                    run.tag("pruned")
                else:
                    if hasattr(returned, "__float__"):  # it must outlive a kill at the run's end
                        trial.set_user_attr("value", float(returned))
                        run.tag(**{f"{OBJECTIVE}.{mode}": float(returned)})
        except Exception:
            warn(f"trial {trial.number} failed, and the sweep goes on")
            traceback.print_exc()

    def run_trial(trial: optuna.Trial, lock: object) -> Outcome:
        if not ended_run(run_dir := folder / str(trial.number)):
            train(trial, run_dir)
        if not (record := ended_run(run_dir)):
            return TrialState.FAIL
        value = shared.study.get_trials(False)[trial.number].user_attrs.get("value")
        returned = value is not None and record.status == "finished" and "pruned" not in record.tags
        return float(value or 0) if returned else outcome_of(record, watch, mode)

    for _ in shared.work(Budget(trials, minutes), run_trial, threading.Event()):
        pass
    if shared.study.get_trials(False, [TrialState.COMPLETE]):
        best = shared.study.best_trial
        print(
            printable(f"best: {best.value:.5g} in {folder / str(best.number)}, with {best.params}")
        )
    return shared.study
