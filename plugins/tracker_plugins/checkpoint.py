"""Decides when to save a checkpoint, and how many to keep. The run itself does the saving."""

import os
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from tracker import Run, hookimpl, plugin
from tracker.events import Checkpoint, End, Event, Mode, Score
from tracker.plugin import Boundary, Watch

_TIMED_BY = {"last_every_epochs", "last_every_steps", "last_every_minutes"}
#: Saves may take this share of the time, beyond a first second in all.
_SHARE, _FREE_SECONDS = 0.01, 1.0
_SHORTEST_SECONDS, _LONGEST_SECONDS = 30.0, 1800.0


class _Pace:
    """Owns the cost of this attempt's saves, from which it times the ``last`` ones."""

    def __init__(self) -> None:
        self._began, self._saves = time.monotonic(), 0
        self._recent: deque[float] = deque(maxlen=5)

    def add(self, saved: Checkpoint) -> None:
        """Writing in the background takes a core, and some memory bandwidth, from training."""
        self._saves += 1
        self._recent.append(saved.seconds + saved.write_seconds / min(os.cpu_count() or 1, 8))

    @property
    def _cost(self) -> float:
        return min(self._recent, default=0.0)  # the first save, or a busy moment, is no measure

    @property
    def minutes(self) -> float:
        return min(max(self._cost / _SHARE, _SHORTEST_SECONDS), _LONGEST_SECONDS) / 60

    @property
    def can_afford_one(self) -> bool:
        allowance = _FREE_SECONDS + _SHARE * (time.monotonic() - self._began)
        return (self._saves + 1) * self._cost <= allowance


class Checkpointer:
    """Keeps the last, the best, periodic and final checkpoints of the attached objects."""

    essential = True
    saves_checkpoints = True

    class Options(plugin.Options):
        watch: str | None = Field(
            None, description="Metric that ranks checkpoints: the run's goal."
        )
        mode: Mode | None = Field(None, description="Which way is better: min or max.")
        keep_best: int = Field(1, ge=0, description="How many best checkpoints stay.")
        keep_last: int = Field(2, ge=1, description="Resume points that stay; one may be damaged.")
        last_every_epochs: int | None = Field(
            1,
            ge=1,
            description="Epochs between resume points. Set none of these to go by cost.",
        )
        last_every_steps: int | None = Field(None, ge=1, description="Steps between resume points.")
        last_every_minutes: float | None = Field(
            10, gt=0, description="Longest time between resume points."
        )
        every_epochs: int | None = Field(None, ge=1, description="Epochs between periodic ones.")
        every_steps: int | None = Field(None, ge=1, description="Steps between periodic ones.")
        every_minutes: float | None = Field(
            None, gt=0, description="Minutes between periodic ones."
        )
        keep_periodic: int | None = Field(
            5, ge=1, description="How many periodic checkpoints stay; null keeps all."
        )
        final: bool = Field(True, description="Save the weights when training ends.")

    def __init__(self, options: Options) -> None:
        """Owns the deadlines of the next timed saves, and the step of the latest periodic one."""
        self._options = options
        self._watch = Watch(options.watch, options.mode)
        self._periodic_step: int | None = None
        self._pace = None if _TIMED_BY & options.model_fields_set else _Pace()
        self._last_saved = time.monotonic()
        self._time_the_next()
        self._periodic_due = _deadline_in(options.every_minutes)

    def _time_the_next(self) -> None:
        minutes = self._pace.minutes if self._pace else self._options.last_every_minutes
        self._last_due = self._last_saved + 60 * (minutes or float("inf"))

    def state_dict(self) -> dict[str, Any]:
        return {"seen": self._watch.seen, "periodic_step": self._periodic_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._watch.seen, self._periodic_step = state["seen"], state["periodic_step"]

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._watch.start(run)
        run.decide_at(every=self._options.last_every_steps)
        run.decide_at(every=self._options.every_steps)

    @hookimpl
    def on_record(self, event: Event) -> None:
        if self._pace and isinstance(event, Checkpoint):
            self._pace.add(event)
            self._time_the_next()

    @hookimpl
    def on_step(self, run: Run, progress: plugin.Progress) -> None:
        # With slow steps, the next routine boundary could be an hour away.
        now = time.monotonic()
        if (now >= self._last_due or now >= self._periodic_due) and run.rank == 0:
            run.request_checkpoint()

    @hookimpl
    def on_score(self, run: Run, evaluation: plugin.Evaluation) -> None:
        score = self._watch.read(run, evaluation)
        if score and score.beats(evaluation.held) and self._is_among_best(score, evaluation.kept):
            evaluation.held = score
        elif leading := self._leading_candidates(evaluation):
            evaluation.held = leading[0]

    @hookimpl
    def on_boundary(self, run: Run, boundary: Boundary) -> None:
        options, now = self._options, time.monotonic()
        score = self._watch.read(run, boundary)
        held = boundary.held if boundary.held and boundary.held.name in boundary.values else None
        if self._leading_candidates(boundary):
            boundary.save("candidate", score=held)
        elif held and score and held.name == score.name:
            score = held
        if is_best := bool(score and self._is_among_best(score, boundary.kept)):
            boundary.save("best", keep=options.keep_best, score=score)
        if boundary.kind == "end":
            if options.final:
                boundary.save("final", score=score)
            return

        def reached(epochs: int | None, steps: int | None) -> bool:
            if boundary.kind == "epoch":
                return epochs is not None and run.epoch % epochs == 0
            return steps is not None and run.step > 0 and run.step % steps == 0

        periodic = reached(options.every_epochs, options.every_steps) or now >= self._periodic_due
        if periodic and (boundary.kind == "epoch" or run.step != self._periodic_step):
            boundary.save("periodic", keep=options.keep_periodic, score=score)
            self._periodic_step, self._periodic_due = run.step, _deadline_in(options.every_minutes)
        last = reached(options.last_every_epochs, options.last_every_steps)
        last &= (
            self._pace is None or self._pace.can_afford_one or is_best
        )  # which is written anyway
        if last or now >= self._last_due or periodic or boundary.checkpoint_requested:
            boundary.save("last", keep=options.keep_last, score=score)
            self._last_saved = now
            self._time_the_next()

    def _leading_candidates(self, scored: Boundary | plugin.Evaluation) -> list[Score]:
        """Until a goal is set, the best by each score that could be the goal is kept."""
        if self._options.watch or not self._options.keep_best:
            return []
        kept = [score for each in scored.kept for score in each.candidates]
        new = [score for score in scored.candidates if score.name in scored.values]
        return [score for score in new if all(map(score.beats, [None, *kept]))]

    def _is_among_best(self, score: Score, kept: Sequence[Checkpoint]) -> bool:
        kept_scores = [each.score for each in kept if "best" in each.roles]
        as_good = sum(not score.beats(other) for other in kept_scores)
        return score.beats(None) and as_good < self._options.keep_best

    @hookimpl
    def on_run_end(self, run: Run, event: End) -> None:
        self._watch.end(run, event)


def _deadline_in(minutes: float | None) -> float:
    return float("inf") if minutes is None else time.monotonic() + 60 * minutes
