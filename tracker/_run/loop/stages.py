"""Repeated code sees what it saw the first time.

A stage is a ``run.epochs`` loop, or a training pass outside one. The code between two stages runs
again on a resume, so the state at the end of the first is kept, and put in place for that code. It
waits in memory until the next stage begins, so a script with one loop saves nothing more.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

from tracker._run.loop.saving import Saving
from tracker._run.loop.state import LoopPosition, SavedLoop
from tracker._state import frames, rng
from tracker.events import Checkpoint


class Stage(NamedTuple):
    #: The ``n`` of ``run.epochs(n)``, or None for a pass.
    total: int | None
    #: Where it ended.
    epoch: int
    step: int


@dataclass
class Stages:
    """Owns the count of loops, the stages that are done, and the state at the latest one's end."""

    saving: Saving
    #: How many loops have begun. A pass that an outer loop repeats on the same objects counts once.
    begun: int = 0
    #: A resume has put a stage's end in place, and the next stage has not begun.
    replaying: bool = False
    #: The checkpoint that ``load_best`` has loaded since the latest stage ended.
    loaded: Checkpoint | None = None
    #: These go by the loop's number. After a resume they begin as the checkpoint's.
    done: dict[int, Stage] = field(default_factory=dict)
    #: The number and the total of a loop that a ``break`` has left, if no other has begun.
    left: tuple[int, int] | None = None
    _sites: set[object] = field(default_factory=set)
    _began_at: tuple[int | None, LoopPosition] | None = None
    _ended: Stage | None = None
    _held: dict[str, Any] = field(default_factory=dict)
    _due: bool = False
    _replaced: bool = False

    def state_dict(self) -> dict[str, Any]:
        return {"done": self.done, "left": self.left}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.done = {number: Stage(*stage) for number, stage in state["done"].items()}
        self.left = state["left"]

    def begin(self, total: int | None) -> bool:
        """Call it as a loop begins. Returns whether the variables have a new baseline."""
        script, site = self.saving.script, frames.call_site()
        replaced, self._replaced = self._replaced, False
        if total is None and site in self._sites and not (replaced and self._ended):
            self.forget_end()
            return False
        self._sites.add(site)
        ended, self._ended = self._ended, None
        if self.left and self.left[0] < self.begun:
            self.left = None
        if ended and not self.replaying:
            step = self.saving.ranks.agree("the next loop", ended.step, max)
            self.done[self.begun - 1], self._due = ended._replace(step=step), True
        fresh = script.is_followed and bool(ended or not script.state.variables.has_baseline)
        if fresh:
            script.state.begin_loop(self.begun)
        self.saving.state.rng_at_end, self.replaying = None, False
        self._began_at, self.begun = (total, self.saving.state.position), self.begun + 1
        return fresh

    def forget_break(self) -> None:
        """A training pass after a ``break`` counts as a part of the epoch that was left."""
        if self.saving.state.rng_at_end:
            self.forget_end()
        if self.saving.script.is_followed and not self.saving.script.state.variables.has_baseline:
            self.saving.script.state.begin_loop(0)

    def forget_end(self) -> None:
        self._began_at, self._ended, self._held, self.replaying = None, None, {}, False
        self.saving.state.rng_at_end = None

    def end(self, *, left: bool = False) -> None:
        """A generator's finalizer also comes here, so this must not raise or talk to other ranks."""
        script, state, recorder = self.saving.script, self.saving.state, self.saving.recorder
        began, self._began_at = self._began_at, None
        if (
            not began
            or not script.is_saved
            or state.target
            or recorder.filter.muted
            or recorder.closed
        ):
            return
        with suppress(Exception):
            self.left = (self.begun - 1, began[0]) if left and began[0] else None
            variables, state.rng_at_end = script.state.variables.freeze(), rng.capture()
            if state.position != began[1] or state.passes:
                held = script.state.copy_of(script.state.attached.with_weights(), and_small=True)
                self._held = {
                    "held": held,
                    "stage": {"variables": variables, "rng": state.rng_at_end},
                }
                self._ended = Stage(began[0], state.epoch, recorder.counter.value)

    def before_attaching(self, objects: Mapping[str, Any]) -> None:
        attached = self.saving.script.objects
        names = [name for name, item in objects.items() if attached.get(name, item) is not item]
        self._replaced |= bool(names)
        if self._ended and self._held:
            held = self._held["held"]
            held |= self.saving.script.state.copy_of([name for name in names if name not in held])

    def save_if_due(self) -> bool:
        """Every rank calls it, once the stage before has been closed."""
        if due := self._due:
            if self.loaded:
                self.saving.manager.add_role(self.loaded, "loaded")
            held, self._held, self._due, self.loaded = self._held, {}, False, None
            self.saving.save({"stage": None}, None, perf_counter(), **held)
        return due

    def to_replay(self, target: SavedLoop, total: int | None) -> Stage | None:
        """Returns the loop that has just begun, if it was done. One that is longer now is not."""
        stage = self.done.get(self.begun - 1)
        if stage and (total == stage.total or (total or 0) <= target.place.epochs_done):
            return stage
        return None

    def read_end(self, stage: Stage) -> tuple[Mapping[str, Any], Mapping[str, Any]] | None:
        """Returns the objects and the other state of a stage's end, if its checkpoint is there."""
        self._began_at, self._ended, self.replaying = None, stage, True
        before = sum(n < self.begun - 1 and s.step == stage.step for n, s in self.done.items())
        kept = self.saving.manager.kept
        found = [each for each in kept if "stage" in each.roles and each.step == stage.step]
        return self.saving.read(found[before]) if found[before:] else None

    def go_live(self) -> None:
        self.done = {
            number: stage for number, stage in self.done.items() if number < self.begun - 1
        }
