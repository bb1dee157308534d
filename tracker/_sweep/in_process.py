"""A sweep over a Python function."""

import copy
import math
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import check_distribution_compatibility
from optuna.trial import TrialState

import tracker
from tracker._record.summary import OBJECTIVE
from tracker._run.distributed import connect
from tracker._run.distributed.ranks import Ranks
from tracker._shared.direction import direction
from tracker._shared.files import FileLock, run_path
from tracker._shared.plugins import DEFAULTS, as_list
from tracker._shared.text import printable, warn
from tracker._shared.urls import url_of
from tracker._sweep.folder import require_room
from tracker._sweep.storage import DATABASE_ERRORS
from tracker._sweep.study import Budget, OtherSpace, Outcome, Sweep
from tracker._sweep.trial import Pruning, TrialOver, ended_run, is_finished, outcome_of, tags_of
from tracker.errors import LogError, UsageError
from tracker.events import Mode

#: The other ranks wait for rank 0 for as long as that waits for other workers' trials.
_RANK_SECONDS = 30 * 86400.0
#: Another rank draws a parameter itself if rank 0 has not asked for it within this time.
_DRAW_SECONDS = 10.0


class _RecordedTrial(optuna.Trial):
    """Puts each parameter into the run's config as it is suggested, the same on every rank."""

    run: tracker.Run
    ranks: Ranks
    inherited: int
    #: What went wrong with the study, for which the trial is not to blame.
    fault: BaseException | None = None

    def _suggest(self, name: str, distribution: Any) -> Any:
        try:
            with self._turn(name):
                value = super()._suggest(name, distribution)
        except (*DATABASE_ERRORS, OSError) as error:
            self.fault = error
            raise
        except ValueError as error:
            if _conflicts(self.study.get_trials(False)[: self.inherited], name, distribution):
                self.fault = OtherSpace(f"{name}: {error}")
            raise
        self.run.update_config({name: value})
        return value

    @contextmanager
    def _turn(self, name: str) -> Iterator[None]:
        """Only one rank draws a parameter, and the others read it from the study."""
        if self.ranks.size == 1:
            yield
            return
        deadline = time.monotonic() + _DRAW_SECONDS * (self.ranks.rank != 0)
        while time.monotonic() < deadline and name not in self.storage.get_trial_params(
            self._trial_id
        ):
            time.sleep(0.02)
        lock = FileLock(self.run.dir.parent / ".locks" / "draw")
        lock.acquire(math.inf)
        try:
            self._cached_frozen_trial = copy.deepcopy(self.storage.get_trial(self._trial_id))
            yield
        finally:
            lock.release()

    def report(self, value: float, step: int) -> None:
        if self.ranks.rank == 0:
            super().report(value, step)

    def should_prune(self) -> bool:
        decide = super().should_prune
        return self.ranks.agree("trial.should_prune", None, lambda _: decide())


def _conflicts(trials: list[optuna.trial.FrozenTrial], name: str, distribution: Any) -> bool:
    """Whether an earlier trial had this parameter with other choices, or of another kind."""
    try:
        for each in trials:
            check_distribution_compatibility(
                each.distributions.get(name, distribution), distribution
            )
    except ValueError:
        return True
    return False


@contextmanager
def _connected() -> Iterator[Ranks]:
    ranks, status = connect(None, _RANK_SECONDS), "failed"
    try:
        yield ranks
        status = "finished"
    finally:
        ranks.close(status, "")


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
    checkpoint with the same parameters. Under torchrun, all ranks run each trial together.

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
    options: dict[str, Any] = {"storage": storage, "sampler": sampler, "pruner": pruner}

    def train(shared: Sweep, trial_id: int) -> str:
        """Returns the traceback of a trial that has failed."""
        trial = _RecordedTrial(shared.study, trial_id)
        trial.inherited = shared.inherited
        callbacks = [Pruning(optuna.Trial(shared.study, trial_id), watch)] if pruner else []
        with _connected() as trial.ranks:
            trial.run = tracker.start(folder / str(trial.number), plugins=[*listed, *callbacks])
            try:
                with trial.run as run, suppress(TrialOver):
                    run.tag(**tags_of(folder, shared.id, trial.number))
                    run.set_goal(watch, mode)
                    try:
                        returned: Any = objective(run, trial)
                    except optuna.TrialPruned:
                        run.tag("pruned")
                    else:
                        # The value must outlive a kill at the run's end.
                        if hasattr(returned, "__float__") and run.rank == 0:
                            trial.set_user_attr("value", float(returned))
                            run.tag(**{f"{OBJECTIVE}.{mode}": float(returned)})
            except Exception as error:
                is_studys = storage and isinstance(error, optuna.exceptions.StorageInternalError)
                if trial.ranks.rank == 0 and (trial.fault or is_studys):
                    raise (trial.fault or error) from None
                traceback.print_exc()
                return traceback.format_exc()
        return ""

    def run_trial(trial: optuna.Trial, lock: object) -> Outcome:
        said, run_dir = "", folder / str(trial.number)
        if is_due := not is_finished(run_dir):
            ranks.agree("the next trial", None, lambda _: (shared.id, trial._trial_id))
            try:
                said = train(shared, trial._trial_id)
            except LogError as error:
                require_room(run_dir, str(error))
                raise
        outcome: Outcome = TrialState.FAIL
        value = shared.study.get_trials(False)[trial.number].user_attrs.get("value")
        record = ended_run(run_dir)
        # A resumed run that logs nothing keeps its earlier status, whatever the objective returns.
        has_returned = (is_due and not said) or (record and record.status == "finished")
        if value is not None and has_returned and not (record and "pruned" in record.tags):
            outcome = float(value)
        elif record:
            outcome = outcome_of(record, watch, mode)
        if outcome is TrialState.FAIL:
            require_room(run_dir, said)
            warn(f"trial {trial.number} failed, and the sweep goes on")
        return outcome

    def join() -> Sweep:
        joined = Sweep(folder, mode, {"watch": watch}, may_restart=False, **options)
        joined.study.sampler.reseed_rng()
        return joined

    with _connected() as ranks:
        if ranks.rank != 0:  # rank 0 is the worker, and names each trial
            while named := ranks.agree("the next trial", None, lambda _: ("", 0)):
                if (joined := join()).id != named[0]:
                    raise UsageError(f"rank {ranks.rank} has another {folder}; use a shared disk")
                train(joined, named[1])
            return join().study
        shared = Sweep(folder, mode, {"watch": watch}, **options)
        for _ in shared.work(Budget(trials, minutes), run_trial, threading.Event()):
            pass
        ranks.agree("the next trial", None, lambda _: None)
    if shared.study.get_trials(False, [TrialState.COMPLETE]):
        best = shared.study.best_trial
        print(
            printable(f"best: {best.value:.5g} in {folder / str(best.number)}, with {best.params}")
        )
    return shared.study
