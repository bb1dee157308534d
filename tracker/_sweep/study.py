"""The study in a sweep's folder, and which worker runs which of its trials.

A worker holds a file lock for its trial. A trial that is running in the study and whose lock is free
was interrupted, so the next worker takes it up. No clock or heartbeat takes part.
"""

import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from tracker._shared.files import FileLock, write_atomically
from tracker._shared.resume_policy import config_changes, list_changes
from tracker._shared.text import warn
from tracker._sweep.folder import counting_kills, full_disk, runs_of, set_aside, tells_of_full_disk
from tracker._sweep.storage import DATABASE_ERRORS, JOURNAL, cause_of, storage_of
from tracker.errors import ResumeError, TrackerError, UsageError
from tracker.events import Mode

_POLL_SECONDS = 0.5
#: A trial fails once this many workers in a row have died in it without getting it any further.
_MOST_DEATHS = 4
#: The pauses in seconds before a database that has failed is tried again.
_PAUSES = (0.1, 1, 2, 4, 8, 16, 32)
_ID = ".sweep-id"
#: A trial's value, or the state that it ends in without one.
Outcome = float | TrialState


@dataclass(frozen=True)
class Budget:
    trials: int | None = None
    #: No trial begins once this much time has been spent with some trial running.
    minutes: float | None = None
    #: No trial begins once one has a value for which this holds.
    is_good_enough: Callable[[float], bool] = lambda value: False

    def is_spent(self, trials: list[optuna.trial.FrozenTrial]) -> bool:
        if any(self.is_good_enough(t.values[0]) for t in trials if t.state == TrialState.COMPLETE):
            return True
        spent = reached = 0.0
        for began, ended in sorted(s for each in trials for s in each.user_attrs.get("spans", ())):
            spent += max(0.0, ended - max(began, reached))
            reached = max(reached, ended)
        return len(trials) >= (self.trials or math.inf) or spent >= 60 * (self.minutes or math.inf)


class OtherSpace(BaseException):
    """An objective has asked for other choices than earlier trials did, which Optuna refuses."""


class _Study(optuna.Study):
    def stop(self) -> None:
        """A sampler with nothing left calls this, which Optuna allows only inside ``optimize``."""
        self.set_user_attr("exhausted", type(self.sampler).__name__)


class Sweep:
    """Owns one worker's view of the study. The study itself is in the folder, or in a database."""

    def __init__(
        self,
        folder: Path,
        mode: Mode,
        settings: Mapping[str, Any],
        *,
        storage: str | None,
        sampler: Any,
        pruner: Any,
        command: object = None,
        may_restart: bool = True,
    ) -> None:
        """``settings`` must be the same for all workers, since their trials are compared.

        Until a trial has a result, a change to them or to ``command`` may be what makes the sweep
        work, and it begins again.
        """
        self.folder = folder
        self._mode, self._settings, self._command = mode, {**settings, "mode": mode}, command
        self._url, self._sampler = storage, sampler
        self._pruner = pruner or optuna.pruners.NopPruner()
        #: The trials that this sampler has made. It is None once the sampler has been reseeded.
        self._asked: int | None = 0
        with self._locked(), self._explaining_full_disk():
            self._open()
            if self._is_outdated() and may_restart:
                self._restart()

    def _open(self) -> None:
        self.id, opened = self._read_id(), storage_of(self.folder, self._url)
        direction: Any = {"min": "minimize", "max": "maximize"}[self._mode]
        name = f"{self.folder.name}-{self.id[:8]}" if self._url else "sweep"
        optuna.create_study(
            storage=opened, study_name=name, direction=direction, load_if_exists=True
        )
        self.study = _Study(name, opened, self._sampler, self._pruner)
        #: The trials from before this worker, whose objective may have been another.
        self.inherited = len(self.study.get_trials(False))
        for key, value in {"settings": self._settings, "command": self._command}.items():
            if key not in self.study.user_attrs:
                self.study.set_user_attr(key, value)

    def _read_id(self) -> str:
        if not (path := self.folder / _ID).exists():
            write_atomically(path, uuid.uuid4().hex.encode(), durable=True)
        return path.read_text().strip()

    def _is_outdated(self) -> bool:
        """Raises if the settings have changed when they no longer may."""
        earlier, trials = self.study.user_attrs, self.study.get_trials(False)
        changes = config_changes(earlier["settings"], self._settings)
        if self._is_settled():
            if changes:
                raise self._refusal(list_changes(changes), changes)
            return False
        failed = [each for each in trials if each.state == TrialState.FAIL]
        is_dead_end = failed == trials and self._is_exhausted(trials)  # no budget would help it
        return bool(changes or (failed and (earlier["command"] != self._command or is_dead_end)))

    def _is_settled(self) -> bool:
        """Whether a trial has a result, or has a worker that may be about to give it one."""
        return any(
            each.state in (TrialState.COMPLETE, TrialState.PRUNED)
            or (each.state == TrialState.RUNNING and self._lock_of(each.number).is_held())
            for each in self.study.get_trials(False)
        )

    def _refusal(self, what: str, changes: Mapping[str, str] | None = None) -> ResumeError:
        return ResumeError(
            f"the sweep in {self.folder} had other settings ({what}); "
            "put them back, or use another folder. Only the budget and the pruner may change",
            reason="config_changed",
            changes=changes,
        )

    def _restart(self) -> None:
        """Optuna holds a study to its first direction and choices, so this makes a new one."""
        trials = self.study.get_trials(False)
        runs = [path for each in trials for path in runs_of(self.folder, each.number)]
        for path in self.folder.glob(".locks/*.kills"):
            path.unlink()
        # The study goes last, so that whoever follows a kill here does all this again.
        aside = set_aside(
            self.folder, [*runs, *(self.folder / n for n in ("output", JOURNAL, _ID))]
        )
        if trials:
            warn(f"no trial had a result, so the sweep begins again; the old trials are in {aside}")
        self._open()

    @contextmanager
    def _explaining_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not tells_of_full_disk(str(error)):
                raise
            raise full_disk(self.folder) from None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        lock = FileLock(self.folder / ".locks" / "sweep")
        try:
            lock.acquire(math.inf)
        except OSError as error:
            raise UsageError(
                f"cannot write to {self.folder}: {error.strerror}; give a folder"
            ) from None
        try:
            if not lock.is_supported:
                raise UsageError(
                    f"the disk of {self.folder} has no file locks, which a sweep's workers need; "
                    "use another disk, or mount this one with the option flock"
                )
            yield
        finally:
            lock.release()

    def work(
        self,
        budget: Budget,
        run_trial: Callable[[optuna.Trial, FileLock], Outcome | None],
        stopping: threading.Event,
    ) -> Iterator[optuna.trial.FrozenTrial]:
        """Runs trials and yields each as it ends. ``run_trial`` returns None if it was interrupted.

        At the end it waits for other workers' trials, in case one of those workers dies.
        """
        pauses = iter(_PAUSES)
        while not stopping.is_set():
            try:
                with self._explaining_full_disk():
                    with self._locked():
                        claim, others_running = self._claim(budget)
                    ended = self._run(*claim, run_trial) if claim else None
            except DATABASE_ERRORS as error:  # the trial stays open, and is taken up again
                if (pause := next(pauses, None)) is None:
                    raise TrackerError(
                        f"the sweep's database keeps failing ({cause_of(error)}); "
                        "run the sweep again once it is back"
                    ) from None
                stopping.wait(pause)
                continue
            except OtherSpace as error:
                with self._locked():
                    if self._is_settled():
                        raise self._refusal(str(error)) from None
                    self._restart()
                continue
            pauses = iter(_PAUSES)
            if ended:
                yield ended
            elif claim is None and not others_running:
                return
            elif claim is None:
                stopping.wait(_POLL_SECONDS)

    def _run(
        self,
        trial: optuna.Trial,
        lock: FileLock,
        run_trial: Callable[[optuna.Trial, FileLock], Outcome | None],
    ) -> optuna.trial.FrozenTrial | None:
        began = time.time()
        try:
            with counting_kills(self.folder, trial.number) as kills:
                if kills >= _MOST_DEATHS:
                    warn(
                        f"trial {trial.number} was killed {kills} times without getting further, "
                        "as for lack of memory, and counts as failed"
                    )
                    return self._tell(trial, TrialState.FAIL)
                try:
                    outcome = run_trial(trial, lock)
                finally:
                    spans = trial.user_attrs.get("spans", [])
                    trial.set_user_attr("spans", [*spans, [began, time.time()]])
                return None if outcome is None else self._tell(trial, outcome)
        finally:
            lock.release()

    def _claim(self, budget: Budget) -> tuple[tuple[optuna.Trial, FileLock] | None, bool]:
        if self._read_id() != self.id:
            raise self._refusal("another worker has begun it again")
        trials = [each for each in self.study.get_trials(False) if each.state != TrialState.WAITING]
        running = [each for each in trials if each.state == TrialState.RUNNING]
        for frozen in running:
            with ExitStack() as unless_taken:
                unless_taken.callback((lock := self._lock_of(frozen.number)).release)
                # Its worker may have ended it since the list was read.
                if (
                    lock.acquire()
                    and self.study.get_trials(False)[frozen.number].state == frozen.state
                ):
                    self._vary_sampler(None)
                    trial = optuna.Trial(self.study, frozen._trial_id)
                    unless_taken.pop_all()
                    return (trial, lock), True
        if budget.is_spent(trials) or self._is_exhausted(trials):
            return None, bool(running)
        self._vary_sampler(len(trials))
        set_aside(self.folder, runs_of(self.folder, len(trials)))  # of a trial that the study lost
        trial = self.study.ask()
        (lock := self._lock_of(trial.number)).acquire()
        return (trial, lock), True

    def _is_exhausted(self, trials: list[optuna.trial.FrozenTrial]) -> bool:
        sampler = self.study.sampler
        if not isinstance(sampler, optuna.samplers.GridSampler):
            return self.study.user_attrs.get("exhausted") in (True, type(sampler).__name__)
        # The sampler's own answer leaves out the points that are running.
        marks = [each.system_attrs for each in trials if "grid_id" in each.system_attrs]
        taken = {m["grid_id"] for m in marks if sampler._same_search_space(m["search_space"])}
        return len(taken) >= sampler._n_min_trials

    def _vary_sampler(self, trials: int | None) -> None:
        """A seeded sampler would give a new process the draws that the first has had."""
        if self._asked is not None and trials != self._asked:
            self.study.sampler.reseed_rng()
            self._asked = None
        elif self._asked is not None:
            self._asked += 1

    def _lock_of(self, number: int) -> FileLock:
        return FileLock(self.folder / ".locks" / str(number))

    def _tell(self, trial: optuna.Trial, outcome: Outcome) -> optuna.trial.FrozenTrial:
        if isinstance(outcome, TrialState):
            return self.study.tell(trial, state=outcome)
        if math.isnan(outcome):
            warn(f"trial {trial.number} has no value that is a number, and counts as failed")
            return self.study.tell(trial, state=TrialState.FAIL)
        return self.study.tell(trial, outcome)
