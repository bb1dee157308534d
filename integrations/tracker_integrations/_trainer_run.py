"""A run whose loop and checkpoints belong to another library's trainer.

Each training is an attempt that goes on from the trainer's step. Anything outside a training, such
as a test, is a visit: an attempt that only adds to the end of the history.
"""

import atexit
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

import tracker
from tracker import events
from tracker.errors import LogError, ResumeError, UsageError
from tracker.plugin import warn
from tracker_integrations._changes import refuse_changes, report_changes
from tracker_integrations._values import leaves, repeats, without_bulk

Resume = bool | Literal["auto"]

#: Before the name of a figure that covers one attempt only, and so must not pass for the run's.
ATTEMPT = "attempt/"
#: The trainer has a progress bar and checkpoints of its own.
_PLUGINS = ("tensorboard", "stats")
#: The run's status is that of its latest attempt, which may be a visit. This tag is the training's.
_TAG = "training"
_NOT_STARTED = "not started"


@dataclass
class _Open:
    run: tracker.Run
    training: bool
    #: By name, the latest step and value.
    latest: dict[str, tuple[int, Any]] = field(default_factory=dict)
    stop_declined: bool = False
    earlier_error: object = field(default_factory=lambda: getattr(sys, "last_value", None))


class TrainerRun:
    """Used on rank 0 only. A pickled copy has the settings and no open attempt."""

    def __init__(
        self,
        dir: str | os.PathLike[str],
        config: Mapping[str, Any] | None,
        plugins: Iterable[object] | None,
        resume: Resume,
        secret_keys: Iterable[str],
    ) -> None:
        if resume not in ("auto", True, False):
            raise UsageError(f"resume is {resume!r}; choose from: 'auto', True, False")
        if not isinstance(config, Mapping | None):
            raise UsageError(f"config is a {type(config).__name__}; give a mapping")
        self.dir = Path(dir).expanduser().absolute()
        #: What the trainer knows of the hyperparameters. The user's own config wins over it.
        self.hyperparameters: dict[str, Any] = {}
        self.has_trained = False
        self._config = dict(config or {})
        self._plugins = _listed(_PLUGINS if plugins is None else plugins)
        self._resume = resume
        self._secret_keys = _listed(secret_keys)
        self._open: _Open | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": None}

    @property
    def training(self) -> bool:
        return self._open is not None and self._open.training

    def must_stop(self, world_size: int) -> bool:
        """Whether the run was asked to stop and the trainer can. One rank alone would hang the rest."""
        attempt = self._open
        if attempt is None or not attempt.training or not attempt.run.stopped:
            return False
        if world_size > 1 and not attempt.stop_declined:
            attempt.stop_declined = True
            warn(
                "the run was asked to stop, but cannot stop a trainer on several ranks; it goes on"
            )
        return world_size == 1

    def _record(self) -> tracker.Record | None:
        try:
            return tracker.load(self.dir)
        except LogError:
            return None  # if it is more than an empty folder, `start` says what is wrong

    def begin_training(
        self, step: int, model: torch.nn.Module | None, *, own_axis: bool = False
    ) -> tracker.Run:
        """``step`` is 0, or that of the trainer's checkpoint, whose later steps are abandoned.

        With ``own_axis`` some names count something else, so each name goes back by itself.
        """
        self.abandon()
        record = self._record()
        state = _training_state(record)
        if state != _NOT_STARTED and self._resume is False:
            raise ResumeError(
                f"{self.dir} holds a run; use another folder, or leave out resume=False"
            )
        if state == "finished" and step == 0 and self._resume is not True:
            raise ResumeError(
                f"the run in {self.dir} is finished, and this training starts from the beginning; "
                "use another folder, give the trainer a checkpoint, or pass resume=True to replace it"
            )
        if record and step > 0 and state != _NOT_STARTED and self._resume is not True:
            refuse_changes(record, self._whole_config(), self._secret_keys)
        # Going back to the beginning loses the most, so there `start` compares every key.
        unproven = record and step == 0 and state != _NOT_STARTED and record.status != "finished"
        resume = self._resume if unproven else True
        # A crash is expected to cost the steps after its checkpoint.
        unexpected = not own_axis and (step == 0 or state == "finished")
        replaced = _steps_after(record, step) if record and unexpected else 0
        run = self._start(self._whole_config(), resume, None if own_axis else step)
        self._hold(_Open(run, training=True))
        self.has_trained = True
        run.tag(**{_TAG: "unfinished"})
        if model is not None:
            run.emit(_parameters(model))
        if replaced:
            count = "1 step" if replaced == 1 else f"{replaced} steps"
            warn(f"{self.dir} holds a run; this training replaces its {count} after step {step}")
        if record and state != _NOT_STARTED:
            report_changes(record.config, run.config)
        return run

    @contextmanager
    def visit(self, *, stay: bool = False) -> Iterator[tracker.Run]:
        """The open attempt, or else one that abandons nothing and ends here unless told to stay."""
        if self._open is not None:
            yield self._open.run
            return
        record = self._record()
        step, latest = _tail(record)
        run = self._start(None if record and record.config else self._whole_config(), True, step)
        self._hold(_Open(run, training=False, latest=latest))
        if record is None or _TAG not in record.tags:
            run.tag(**{_TAG: _training_state(record)})
        try:
            yield run
        finally:
            if not stay:
                self.end()

    def log(self, logs: Mapping[str, Any], step: int | None, *, stay: bool = False) -> None:
        """Numbers become metrics, None is left out, and anything else becomes text."""
        values = dict(leaves(logs))
        if not self.training:
            values.pop("epoch", None)  # a trainer that only evaluates counts epochs from 0
        if not values:
            return
        with self.visit(stay=stay) as run:
            assert self._open is not None
            latest = self._open.latest
            step = self._earliest(run, step)
            # Trainers repeat themselves: the epoch, for one, comes with every call.
            values = {k: v for k, v in values.items() if not repeats(latest.get(k), step, v)}
            step = self.claim_step(values, step)
            run.log({k: v for k, v in values.items() if not isinstance(v, str)}, step=step)
            for name, value in values.items():
                if isinstance(value, str):
                    run.log_text(name or "text", value, step=step)

    def claim_step(self, values: Mapping[str, Any], step: int | None) -> int:
        """Where these go in the open attempt. Outside a training they overwrite nothing."""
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

    def update_config(self, values: Mapping[str, Any]) -> None:
        with self.visit() as run:
            run.update_config(without_bulk(values))

    def end(self, error: BaseException | None = None) -> None:
        if self._open is None:
            return
        attempt, self._open = self._open, None
        _holding[:] = [other for other in _holding if other is not self]
        if error is None:
            if attempt.training:
                attempt.run.tag(**{_TAG: "finished"})
            attempt.run.finish()
            return
        if isinstance(error, SystemExit) and not error.code:
            error = KeyboardInterrupt()  # Lightning leaves like this on SIGTERM: it is no success
        attempt.run.finish(error)

    def abandon(self) -> None:
        """Ends an attempt that the trainer left without a word: by an exception, caught or not."""
        if self._open is not None:
            uncaught = getattr(sys, "last_value", None)
            known = uncaught is not None and uncaught is not self._open.earlier_error
            self.end(uncaught if known else KeyboardInterrupt())

    def explain_death(self, error: BaseException) -> None:
        """Records the exception that ended another process, whose attempt just stops."""
        if (record := self._record()) and record.status == "killed":
            with self.visit():
                self.end(error)

    def _whole_config(self) -> dict[str, Any]:
        return without_bulk(self.hyperparameters) | self._config

    def _start(self, config: object, resume: Resume, step: int | None) -> tracker.Run:
        return tracker.start(
            self.dir,
            config=config,
            plugins=self._plugins,
            resume=resume,
            step=step,
            secret_keys=self._secret_keys,
            distributed=False,
            signals=False,
        )

    def _hold(self, attempt: _Open) -> None:
        self._open = attempt
        _holding.append(self)
        # The newest handler runs first, and the run's own would call the attempt finished.
        atexit.unregister(_abandon_all)
        atexit.register(_abandon_all)


_holding: list[TrainerRun] = []
os.register_at_fork(after_in_child=_holding.clear)


def _abandon_all() -> None:
    if _holding:
        _holding[-1].abandon()  # an uncaught exception can only be the newest one's
    while _holding:
        _holding[-1].end(KeyboardInterrupt())


def _listed(items: Any) -> list[Any]:
    return [items] if isinstance(items, str | Mapping) else list(items)


def _training_state(record: tracker.Record | None) -> str:
    if record is None:
        return _NOT_STARTED
    return record.tags.get(_TAG, "finished" if record.status == "finished" else "unfinished")


def _tail(record: tracker.Record | None) -> tuple[int, dict[str, tuple[int, Any]]]:
    """The run's last step, and each name's latest step and value."""
    step = record.step if record else 0
    latest: dict[str, tuple[int, Any]] = {}
    for event in record.events() if record else ():
        if isinstance(event, events.Metrics):
            latest.update((name, (event.step, value)) for name, value in event.values.items())
        elif isinstance(event, events.Text):
            latest[event.name] = event.step, event.text
        if isinstance(event, events.Text | events.Image | events.Histogram | events.Artifact):
            step = max(step, event.step)
    return step, latest


def _steps_after(record: tracker.Record, step: int) -> int:
    kinds = events.Metrics | events.Text | events.Image | events.Histogram | events.Artifact
    return len({e.step for e in record.events() if e.step > step and isinstance(e, kinds)})


def _parameters(model: torch.nn.Module) -> events.Parameters:
    made = [each for each in model.parameters() if not torch.nn.parameter.is_lazy(each)]
    trainable = sum(each.numel() for each in made if each.requires_grad)
    return events.Parameters(trainable=trainable, total=sum(each.numel() for each in made))
