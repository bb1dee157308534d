"""The study in a sweep's folder, and which worker runs which of its trials.

A worker holds a file lock for its trial. A trial that is running in the study and whose lock is free
was interrupted, so the next worker takes it up. No clock or heartbeat takes part.
"""

import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState
from sqlalchemy.exc import SQLAlchemyError

from tracker._shared.files import FileLock, write_atomically
from tracker._shared.resume_policy import config_changes, list_changes
from tracker._shared.secrets import mask_text
from tracker._shared.text import describe, warn
from tracker.errors import ResumeError, UsageError
from tracker.events import Mode

JOURNAL = "study.log"
_POLL_SECONDS = 0.5
#: A trial's value, or the state that it ends in without one.
Outcome = float | TrialState


@dataclass(frozen=True)
class Budget:
    trials: int | None = None
    #: No trial begins once this much time has been spent with some trial running.
    minutes: float | None = None

    def is_spent(self, trials: list[optuna.trial.FrozenTrial]) -> bool:
        spent = reached = 0.0
        for began, ended in sorted(s for each in trials for s in each.user_attrs.get("spans", ())):
            spent += max(0.0, ended - max(began, reached))
            reached = max(reached, ended)
        return len(trials) >= (self.trials or math.inf) or spent >= 60 * (self.minutes or math.inf)


class _JournalLock:
    """Optuna's own lock is a file that a killed process leaves behind. This one ends with it."""

    def __init__(self, path: Path) -> None:
        self._lock = FileLock(path)

    def acquire(self) -> bool:
        return self._lock.acquire(math.inf)

    def release(self) -> None:
        self._lock.release()


class _Study(optuna.Study):
    def stop(self) -> None:
        """A sampler with nothing left calls this, which Optuna allows only inside ``optimize``."""
        self.set_user_attr("exhausted", True)


def storage_of(folder: Path, url: str | None) -> Any:
    if url:
        try:
            return optuna.storages.RDBStorage(url)
        except (SQLAlchemyError, ImportError, ValueError) as error:
            cause = describe(error.__cause__ or error).partition("\n")[0]
            raise UsageError(
                f"cannot open the sweep's storage ({mask_text(cause)}); check that it is a URL such "
                "as postgresql://host/name, that its driver is installed and its server is up"
            ) from None
    lock: Any = _JournalLock(folder / ".locks" / "journal")
    return JournalStorage(JournalFileBackend(str(folder / JOURNAL), lock))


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
    ) -> None:
        """``settings`` must be the same for all workers, since their trials are compared."""
        self.folder = folder
        #: The trials that this sampler has made. It is None once the sampler has been reseeded.
        self._asked: int | None = 0
        with self._locked():
            self.id = self._read_id()
            pruner = pruner or optuna.pruners.NopPruner()
            opened = storage_of(folder, storage)
            direction: Any = {"min": "minimize", "max": "maximize"}[mode]
            name = f"{folder.name}-{self.id[:8]}" if storage else "sweep"
            optuna.create_study(
                storage=opened, study_name=name, direction=direction, load_if_exists=True
            )
            self.study = _Study(name, opened, sampler, pruner)
            self._check({**settings, "mode": mode})

    def _read_id(self) -> str:
        if not (path := self.folder / ".sweep-id").exists():
            write_atomically(path, uuid.uuid4().hex.encode(), durable=True)
        return path.read_text().strip()

    def _check(self, settings: dict[str, Any]) -> None:
        """Until a trial has succeeded, a change may be what makes the sweep work."""
        earlier = self.study.user_attrs.get("settings", settings)
        states = (TrialState.COMPLETE, TrialState.PRUNED, TrialState.RUNNING)
        if (changes := config_changes(earlier, settings)) and self.study.get_trials(False, states):
            raise ResumeError(
                f"the sweep in {self.folder} had other settings ({list_changes(changes)}); "
                "put them back, or use another folder. Only the budget and the pruner may change",
                reason="config_changed",
                changes=changes,
            )
        if self.study.user_attrs.get("settings") != settings:
            self.study.set_user_attr("settings", settings)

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
        while not stopping.is_set():
            with self._locked():
                claim, others_running = self._claim(budget)
            if claim is None:
                if not others_running:
                    return
                stopping.wait(_POLL_SECONDS)
                continue
            (trial, lock), began = claim, time.time()
            try:
                try:
                    outcome = run_trial(trial, lock)
                finally:
                    spans = trial.user_attrs.get("spans", [])
                    trial.set_user_attr("spans", [*spans, [began, time.time()]])
                ended = None if outcome is None else self._tell(trial, outcome)
            finally:
                lock.release()
            if ended:
                yield ended

    def _claim(self, budget: Budget) -> tuple[tuple[optuna.Trial, FileLock] | None, bool]:
        trials = [each for each in self.study.get_trials(False) if each.state != TrialState.WAITING]
        running = [each for each in trials if each.state == TrialState.RUNNING]
        for frozen in running:
            if (lock := self._lock_of(frozen.number)).acquire():
                # Its worker may have ended it since the list was read.
                if self.study.get_trials(False)[frozen.number].state == TrialState.RUNNING:
                    self._vary_sampler(None)
                    return (optuna.Trial(self.study, frozen._trial_id), lock), True
                lock.release()
        grid = getattr(self.study.sampler, "_n_min_trials", math.inf)
        if budget.is_spent(trials) or len(trials) >= grid or "exhausted" in self.study.user_attrs:
            return None, bool(running)
        self._vary_sampler(len(trials))
        trial = self.study.ask()
        (lock := self._lock_of(trial.number)).acquire()
        return (trial, lock), True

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
