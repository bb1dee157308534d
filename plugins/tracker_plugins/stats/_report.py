"""Turns events into the text of the Stats file. A new kind of event needs a case in ``add``."""

import json
from dataclasses import dataclass, field
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from tracker import events
from tracker.plugin import printable, validation_goals
from tracker_plugins.stats._block import Block

_FALLBACK_GOAL = "train/loss"


@dataclass
class Result:
    """A score and where it was reached."""

    score: events.Score
    step: int
    #: It is None until its block ends, and 0 outside epochs.
    epoch: int | None = None
    path: str = ""

    def __str__(self) -> str:
        epoch = f"epoch {self.epoch}, " if self.epoch else ""
        path = f" ({self.path})" if self.path else ""
        return f"{self.score.name} {self.score.value:.6g} at {epoch}step {self.step}{path}"


@with_config(ConfigDict(ser_json_inf_nan="strings", defer_build=True))
@dataclass
class Report:
    """Holds all that later text depends on. Its size does not grow with the length of the run."""

    parameters: str = "unknown"
    #: The parameter count that was last written to the body, if any.
    parameters_written: str = ""
    block: Block = field(default_factory=Block)
    last_epoch: int = 0
    total_seconds: float = 0.0
    clock: float | None = None
    status: str = "running"
    inexact_resume: str = ""
    goal: str = "valid/loss"
    mode: events.Mode = "min"
    #: The validation scores that could be the goal, until the run sets one.
    scores: list[str] | None = field(default_factory=list)
    best_logged: Result | None = None
    best_saved: Result | None = None

    def __post_init__(self) -> None:
        self._seen: set[str] = set()

    def state(self) -> Any:
        return json.loads(_ADAPTER.dump_json(self))

    @staticmethod
    def restored(state: object) -> "Report | None":
        try:
            return _ADAPTER.validate_python(state)
        except ValidationError:
            return None

    def add(self, event: events.Event) -> str:
        """Takes the event into account, and returns any text that can no longer change."""
        match event:
            case events.Metrics():
                text = self._advance(event)
                self.block.add_metrics(event)
                self._update_best(event)
                return text
            case events.PassEnd():
                text = self._advance(event)
                self.block.add_pass(event)
                self.block.complete = event.epoch in (0, self.last_epoch)
                self.block.epoch = 0 if self.block.complete else event.epoch
                return text
            case events.EpochEnd():
                self._add_elapsed_time(event)
                self.block.epoch = self.last_epoch = event.epoch
                self.block.seconds, self.total_seconds = event.seconds, event.total_seconds
                if self.block.round:
                    return self._close(f"Round {event.epoch}")
                return self._close(f"Epoch {event.epoch} (step {event.step})")
            case events.RoundEnd():
                self.block.round = event
            case events.ClientFailure():
                text = self._advance(event)
                self.block.add_failure(event)
                return text
            case events.Checkpoint(score=events.Score() as score) if "best" in event.roles:
                if score.beats(self.best_saved.score if self.best_saved else None):
                    self.best_saved = Result(score, event.scored_step, event.epoch, event.path)
            case events.Goal():
                self.scores = None
                self._set_goal(event)
            case events.Parameters():
                of_total = f" of {event.total:,}" if event.total != event.trainable else ""
                self.parameters = f"{event.trainable:,}{of_total}"
            case events.Alert(kind="inexact_resume"):
                self.inexact_resume = event.message
            case events.Start():
                self.status, self.clock = "running", event.time
            case events.End():
                self.status = event.status + (f" ({event.reason})" if event.reason else "")
        return ""

    def ending(self) -> str:
        """Returns the text that later events may still change."""
        text = self._heading()
        if self.block.passes or self.block.logged or self.block.failures:
            text += self.block.text(self._open_title(), self.total_seconds)
        best = self.best_saved or self.best_logged or f"none ({self.goal} has no value)"
        text += f"Warning: {printable(self.inexact_resume)}\n" if self.inexact_resume else ""
        return f"{text}Status: {printable(self.status)}\nBest: {printable(str(best))}\n"

    def _advance(self, event: events.Event) -> str:
        over = self.block.complete and event.step != self.block.step
        text = self._close(self._open_title()) if over else ""
        self._add_elapsed_time(event)
        return text

    def _add_elapsed_time(self, event: events.Event) -> None:
        """Adds the time since the previous event of this attempt. An ``EpochEnd`` overrides it."""
        if self.clock is not None and self.status == "running":
            seconds, self.clock = max(event.time - self.clock, 0.0), event.time
            self.total_seconds += seconds
            self.block.seconds += seconds
        self.block.step = event.step

    def _open_title(self) -> str:
        if self.block.epoch:
            return f"Unfinished epoch {self.block.epoch} (step {self.block.step})"
        return f"Step {self.block.step}"

    def _heading(self) -> str:
        changed = self.parameters != self.parameters_written
        return f"Trainable parameters: {self.parameters}\n\n" if changed else ""

    def _close(self, title: str) -> str:
        text = self._heading() + self.block.text(title, self.total_seconds)
        if self.best_logged and self.best_logged.epoch is None:
            self.best_logged.epoch = self.block.epoch
        self.parameters_written, self.block = self.parameters, Block()
        return text

    def _set_goal(self, goal: events.Goal) -> None:
        if (goal.name, goal.mode) != (self.goal, self.mode):
            self.goal, self.mode, self.best_logged = goal.name, goal.mode, None
            self.best_saved = (
                self.best_saved
                if self.best_saved and self.best_saved.score.name == goal.name
                else None
            )

    def _update_best(self, event: events.Metrics) -> None:
        if self.scores is not None and not self._seen.issuperset(event.values):
            self._seen.update(event.values)
            goals = validation_goals(dict.fromkeys([*self.scores, *event.values]))
            self.scores = [goal.name for goal in goals]
            if goals:
                self._set_goal(
                    goals[0] if len(goals) == 1 else events.Goal(name="the goal", mode="min")
                )
        best = self.best_logged.score if self.best_logged else None
        if self.goal in event.values:
            score = events.Score(name=self.goal, mode=self.mode, value=event.values[self.goal])
        elif (
            _FALLBACK_GOAL in event.values
            and not self.scores
            and (best is None or best.name == _FALLBACK_GOAL)
        ):
            score = events.Score(
                name=_FALLBACK_GOAL, mode="min", value=event.values[_FALLBACK_GOAL]
            )
        else:
            return
        if score.beats(best):
            self.best_logged = Result(score, event.step)


_ADAPTER = TypeAdapter(Report)
