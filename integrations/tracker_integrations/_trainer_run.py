"""Records a run whose loop and checkpoints belong to another library's trainer.

Each training is an attempt that continues from the trainer's step. Anything that is logged outside
a training, such as a test, gets a short attempt of its own that only appends to the history.
"""

import atexit
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

import tracker
from tracker import events
from tracker._shared import rehearsal
from tracker._shared.files import run_path
from tracker._shared.models import count_parameters
from tracker._shared.plugins import RECORDERS, as_list
from tracker._shared.resume_policy import (
    EVALUATION,
    ResumeOption,
    TrainerCheckpoint,
    check_resume_argument,
    config_changes,
    refusal,
    refuse_changes,
)
from tracker._shared.urls import location_of, url_of
from tracker.errors import LogError, ResumeError, UsageError
from tracker.plugin import warn
from tracker_integrations._changes import plain_changes
from tracker_integrations._values import flat_values, is_repeat, without_bulk

#: The prefix of a metric that covers one attempt only, and so must not be taken for the run's.
ATTEMPT = "attempt/"
#: A run without a goal is ranked by a name of this form.
_CURVE = re.compile(r"loss|(train|val|valid|validation|eval)[/_].*", re.DOTALL)
#: The trainer has a progress bar and checkpoints of its own.
_PLUGINS = ("tensorboard", "stats", RECORDERS)
#: This tag holds the training's status. The run's own is that of its latest attempt, maybe a test.
_TAG = "training"
_NOT_STARTED = "not started"
_LOGGED = (events.Metrics, events._Media)


@dataclass
class _Attempt:
    """An open attempt, and what has been logged in it."""

    run: tracker.Run
    training: bool
    #: Maps each name to its latest step and value.
    latest: dict[str, tuple[int, Any]] = field(default_factory=dict)
    #: The names that belong to an earlier training. It is None if there was none, or in a training.
    curves: set[str] | None = None
    warned_of_stop: bool = False
    #: The path and the score of the best checkpoint that the history names.
    best: tuple[Path, float] | None = None
    earlier_error: object = field(default_factory=lambda: getattr(sys, "last_value", None))


class TrainerRun:
    """Owns the run's settings and its open attempt, on rank 0. Pickling keeps only the settings."""

    def __init__(
        self,
        dir: str | os.PathLike[str],
        config: Mapping[str, Any] | None,
        plugins: Iterable[object] | None,
        resume: ResumeOption,
        secret_keys: Iterable[str],
    ) -> None:
        self._resume = check_resume_argument(resume)
        if not isinstance(config, Mapping | None):
            raise UsageError(f"config is a {type(config).__name__}; give a mapping")
        rehearsal.refuse("a trainer's callback")
        self.dir = run_path(dir)
        #: What the trainer knows of the hyperparameters. The user's own config wins over it.
        self.hyperparameters: dict[str, Any] = {}
        self.has_trained = False
        #: Names the latest training's run and attempt. The trainer keeps it in its checkpoints.
        self.origin: dict[str, Any] = {}
        self._config = dict(config or {})
        self._plugins = as_list(plugins, _PLUGINS)
        self._secret_keys = as_list(secret_keys)
        self._open: _Attempt | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": None}

    @property
    def training(self) -> bool:
        return self._open is not None and self._open.training

    def must_stop(self, world_size: int) -> bool:
        """Says whether to stop the trainer. With several ranks, stopping one would hang the rest."""
        attempt = self._open
        if attempt is None or not attempt.training or not attempt.run.stopped:
            return False
        if world_size > 1 and not attempt.warned_of_stop:
            attempt.warned_of_stop = True
            warn(
                "the run was asked to stop, but cannot stop a trainer on several ranks; it goes on"
            )
        return world_size == 1

    def _record(self) -> tracker.Record | None:
        try:
            return tracker.load(location_of(self.dir))
        except LogError:
            return None  # if it is more than an empty folder, `start` says what is wrong

    def begin_training(
        self,
        step: int,
        model: torch.nn.Module | None,
        origin: Mapping[str, Any] | None = None,
        *,
        own_axis: bool = False,
    ) -> tracker.Run:
        """Opens an attempt at ``step``, which is 0 or that of the trainer's checkpoint.

        The history becomes the one that led there, which the checkpoint's ``origin`` tells.
        ``own_axis`` says that some metrics count something other than steps, such as samples.
        """
        self.abandon()
        record = self._record()
        state = _training_state(record)
        if state != _NOT_STARTED and self._resume is False:
            raise refusal(self.dir, "exists")
        if step == 0 and self._resume == "must":
            raise ResumeError(
                "resume is 'must', and this training starts from the beginning; give the trainer a "
                "checkpoint",
                reason="missing",
            )
        forced = self._resume in (True, "restart")
        if state == "finished" and step == 0 and not forced:
            raise ResumeError(
                f"the run in {location_of(self.dir)} is finished, and this training starts from the "
                "beginning; use another folder, give the trainer a checkpoint, or pass resume=True "
                "to replace it",
                reason="finished",
            )
        if record and step > 0 and state != _NOT_STARTED and not forced:
            refuse_changes(self.dir, plain_changes(record, self._full_config(), self._secret_keys))
        # Going back to the beginning loses the most, so there `start` compares every key.
        restarting = record and step == 0 and state != _NOT_STARTED and record.status != "finished"
        resume = self._resume if restarting and not forced else True
        # A crash is expected to cost the steps after its checkpoint.
        unexpected = not own_axis and (step == 0 or state == "finished")
        replaced = _steps_after(record, step) if record and unexpected else 0
        origin = origin or {}
        checkpoint = TrainerCheckpoint(step, origin.get("run_id"), origin.get("attempt"), own_axis)
        run = self._start(self._full_config(), resume, checkpoint)
        self._register(_Attempt(run, training=True))
        self.has_trained = True
        self.origin = {"run_id": run.id, "attempt": run._attempt.plan.attempt}
        run.tag(**{_TAG: "unfinished"})
        if model is not None:
            run.emit(count_parameters([model]))
        if replaced:
            count = "1 step" if replaced == 1 else f"{replaced} steps"
            warn(f"{self.dir} holds a run; this training replaces its {count} after step {step}")
        changes = config_changes(record.config, run.config) if record else {}
        if changes and state != _NOT_STARTED:
            warn(f"the run goes on with a changed config: {', '.join(changes)}")
        return run

    @contextmanager
    def attempt(self, *, keep_open: bool = False) -> Iterator[tracker.Run]:
        """Yields the open attempt, or else opens one that only appends and ends with the block."""
        if self._open is not None:
            yield self._open.run
            return
        record = self._record()
        step, latest = _latest_values(record)
        run = self._start(None if record and record.config else self._full_config(), True, step)
        self._register(_Attempt(run, training=False, latest=latest, curves=_curves(record)))
        if record is None or _TAG not in record.tags:
            run.tag(**{_TAG: _training_state(record)})
        try:
            yield run
        finally:
            if not keep_open:
                self.end()

    def log(self, logs: Mapping[str, Any], step: int | None, *, keep_open: bool = False) -> None:
        """Numbers become metrics, None is left out, and anything else becomes text."""
        values = dict(flat_values(logs))
        if not self.training:
            values.pop("epoch", None)  # a trainer that only evaluates counts epochs from 0
        if not values:
            return
        with self.attempt(keep_open=keep_open) as run:
            assert self._open is not None
            latest, curves = self._open.latest, self._open.curves
            if curves is not None:
                values = {
                    EVALUATION + k if k in curves or _CURVE.fullmatch(k) else k: v
                    for k, v in values.items()
                }
            step = self._earliest(run, step)
            # Trainers repeat themselves: the epoch, for one, comes with every call.
            values = {k: v for k, v in values.items() if not is_repeat(latest.get(k), step, v)}
            step = self.reserve_step(values, step)
            run.log({k: v for k, v in values.items() if not isinstance(v, str)}, step=step)
            for name, value in values.items():
                if isinstance(value, str):
                    run.log_text(name or "text", value, step=step)

    def reserve_step(self, values: Mapping[str, Any], step: int | None) -> int:
        """Returns the step for these values. Outside a training, it is one that overwrites none."""
        assert self._open is not None
        latest = self._open.latest
        step = self._earliest(self._open.run, step)
        if not self.training and any(k in latest and latest[k][0] >= step for k in values):
            step += 1
        latest.update((name, (step, value)) for name, value in values.items())
        return step

    def _earliest(self, run: tracker.Run, step: int | None) -> int:
        if step is None:
            return run.step
        return step if self.training else max(step, run.step)

    def note_best(self, location: str, score: events.Score, step: int) -> None:
        """Records the trainer's best checkpoint, unless the history names that one already."""
        if self._open is None or not self._open.training:
            return
        if "://" not in location:
            location = os.path.realpath(location).removeprefix(f"{os.path.realpath(self.dir)}/")
        if self._open.best is None and (record := self._record()) and record.best:
            self._open.best = record.best.path, record.best.value
        best = Path(location) if "://" in location else self.dir / location, score.value
        if best != self._open.best:
            self._open.best = best
            self._open.run.emit(events.BestCheckpoint(step=step, location=location, score=score))

    def update_config(self, values: Mapping[str, Any]) -> None:
        with self.attempt() as run:
            run.update_config(without_bulk(values))

    def end(self, error: BaseException | None = None) -> None:
        if self._open is None:
            return
        attempt, self._open = self._open, None
        _open_runs[:] = [other for other in _open_runs if other is not self]
        if error is None:
            if attempt.training:
                attempt.run.tag(**{_TAG: "finished"})
            attempt.run.finish()
            return
        if isinstance(error, SystemExit) and not error.code:
            error = KeyboardInterrupt()  # Lightning exits like this on SIGTERM: it is no success
        attempt.run.finish(error)

    def abandon(self) -> None:
        """Ends an attempt that an exception made the trainer leave without telling its loggers."""
        if self._open is not None:
            uncaught = getattr(sys, "last_value", None)
            known = uncaught is not None and uncaught is not self._open.earlier_error
            self.end(uncaught if known else KeyboardInterrupt())

    def record_worker_error(self, error: BaseException) -> None:
        """Records the exception that ended a worker process, whose attempt has no ``End``."""
        if (record := self._record()) and record.status == "killed":
            with self.attempt():
                self.end(error)

    def _full_config(self) -> dict[str, Any]:
        return without_bulk(self.hyperparameters) | self._config

    def _start(
        self, config: object, resume: ResumeOption, step: int | TrainerCheckpoint
    ) -> tracker.Run:
        return tracker.start(
            self.dir,
            config=config,
            plugins=self._plugins,
            resume=resume,
            step=step,  # type: ignore[arg-type]
            secret_keys=self._secret_keys,
            distributed=False,
            signals=False,
        )

    def _register(self, attempt: _Attempt) -> None:
        self._open = attempt
        _open_runs.append(self)
        # The newest handler runs first, and the run's own would call the attempt finished.
        atexit.unregister(_abandon_all)
        atexit.register(_abandon_all)


_open_runs: list[TrainerRun] = []
os.register_at_fork(after_in_child=_open_runs.clear)


def _abandon_all() -> None:
    if _open_runs:
        _open_runs[-1].abandon()  # an uncaught exception can only be the newest one's
    while _open_runs:
        _open_runs[-1].end(KeyboardInterrupt())


def is_taken(folder: Path) -> bool:
    """A run at a URL may have been made on another machine, and then has no folder here."""
    if url := url_of(folder):
        with suppress(LogError):
            return bool(tracker.load(str(url)))
    return folder.exists()


def _training_state(record: tracker.Record | None) -> str:
    if record is None:
        return _NOT_STARTED
    return record.tags.get(_TAG, "finished" if record.status == "finished" else "unfinished")


def _latest_values(record: tracker.Record | None) -> tuple[int, dict[str, tuple[int, Any]]]:
    """Returns the run's last step, and each name's latest step and value."""
    step = record.step if record else 0
    latest: dict[str, tuple[int, Any]] = {}
    for event in record.events() if record else ():
        if isinstance(event, events.Metrics):
            latest.update((name, (event.step, value)) for name, value in event.values.items())
        elif isinstance(event, events.Text):
            latest[event.name] = event.step, event.text
        if isinstance(event, events._Media):
            step = max(step, event.step)
    return step, latest


def _curves(record: tracker.Record | None) -> set[str] | None:
    """Returns the goal and the names that trainings logged, or None if none has begun."""
    if record is None or _training_state(record) == _NOT_STARTED:
        return None
    names, training = set[str](), False
    for event in record.events():
        if isinstance(event, events.Start | events.End):
            training = False
        elif isinstance(event, events.Tags):
            training |= event.tags.get(_TAG) == "unfinished"
        elif isinstance(event, events.Goal):
            names.add(event.name)
        elif isinstance(event, events.Metrics) and training:
            names.update(event.values)
    return names


def _steps_after(record: tracker.Record, step: int) -> int:
    return len({e.step for e in record.events() if e.step > step and isinstance(e, _LOGGED)})
