"""The way from a checkpoint back to live training.

On a resume the script runs from its top, and goes through the stages below in order. Objects are
restored when they are attached, and once more on going live, so that the code which ran again on
the way takes no effect twice.
"""

from enum import Enum, auto
from typing import Any

from tracker._checkpoints.contents import Contents
from tracker._run.hints import Hints
from tracker._run.loop import rng
from tracker._run.loop.attached import REBUCKETING, Attached, rebuckets_gradients, restore_objects
from tracker._run.loop.generators import Generators
from tracker._run.loop.passes import SavedPass
from tracker._run.loop.source import PassNumbers, Source
from tracker._run.loop.state import LoopState, SavedLoop
from tracker._run.recording.counter import StepCounter
from tracker._run.recording.recorder import Recorder
from tracker.errors import CheckpointError
from tracker.events import Alert


class ResumeStage(Enum):
    #: The code before the loops is running.
    SETUP = auto()
    #: The loops are before the saved position. Training passes are empty and events are dropped.
    CATCHING_UP = auto()
    #: The loops are at the saved position, and the next epoch or training pass will go live.
    WAITING = auto()
    #: Training goes on as if it had never stopped. A run with no checkpoint begins here.
    LIVE = auto()


class Resume:
    """Owns the stage, and the saved state that has not been applied yet.

    The loops tell it where they are, and it tells them what to skip.
    """

    def __init__(
        self,
        saved: SavedLoop | None,
        contents: Contents | None,
        state: LoopState,
        attached: Attached,
        counter: StepCounter,
        recorder: Recorder,
        hints: Hints,
    ) -> None:
        self.stage = ResumeStage.SETUP if saved else ResumeStage.LIVE
        self.from_checkpoint = saved is not None
        #: The loop as it was saved. It is None once the stage is ``LIVE``.
        self.target = saved
        #: The saved position in the data, until the first training pass has taken it.
        self.saved_source = saved.source if saved else None
        self.pass_numbers = PassNumbers(saved.pass_numbers if saved else {})
        self.generators = Generators(saved.generators, saved.carried) if saved else Generators()
        self._objects = dict(contents["objects"]) if contents else {}
        self._sharded_gradients = contents.get("gradients", {}) if contents else {}
        self._saved_ranks = len(contents["ranks"]) if contents else None
        self._state, self._attached, self._counter = state, attached, counter
        self._recorder, self._hints = recorder, hints

    def report_inexact(self, reason: str) -> None:
        message = f"this resume is approximate: {reason}"
        if self._hints.once(message):
            self._recorder.emit(Alert(kind="inexact_resume", message=message))

    def check_ranks(self, count: int) -> None:
        if self._saved_ranks not in (None, count):
            self.report_inexact(
                f"it ran on {self._saved_ranks} ranks and now on {count}. The weights and the "
                "optimizer's state are as saved, but each rank's share of the data, its random "
                "numbers and the rounding of summed gradients differ"
            )
        elif self._state.uneven:
            self.report_inexact(
                "ranks with uneven shards made different numbers of updates, and only rank 0's "
                "optimizer was saved; give each rank as many training batches"
            )

    def restore_object(self, name: str, item: Any) -> None:
        """Gives an object that is being attached its saved state, if there is any."""
        if name in self._objects:
            stage = self.target.stages.get(name) if self.target else None
            replacing = self._attached.objects.get(name) is not item
            earlier = stage and self._attached.generation(name) + replacing < stage["generation"]
            saved = self._objects[name] if self.target else self._objects.pop(name)
            try:
                restore_objects({name: saved}, {name: item})
            except CheckpointError:
                # The script is yet to reach the stage that was saved. Going live tries again.
                if not (earlier or (stage and stage["groups"])):
                    raise
            if rebuckets_gradients(item):
                self.report_inexact(REBUCKETING)
        elif self.target:
            self.report_inexact(f"the checkpoint holds no {name!r}")

    # The loops call these, in the order that the script reaches them.

    def begin_epochs(self, total: int) -> None:
        if target := self.target:
            self._state.skip_epochs_to(min(total, target.place.epochs_done))
            if self._state.position >= target.place and target.kind != "step":
                self._go_live(target)
        self.enter_loops()

    def begin_epoch(self) -> float:
        """Returns the seconds that the next epoch had run for when it was saved."""
        target = self.target
        if target and target.epoch_rng and target.place[:2] == (self._state.epochs_done, True):
            rng.restore(target.epoch_rng)
            return target.epoch_seconds
        if target:
            self._go_live(target)
        return 0.0

    def enter_loops(self) -> None:
        """Updates the stage after the loops have begun or moved."""
        self._attached.rates.end_setup(self._attached.objects)
        if target := self.target:
            behind = self._state.position < target.place or target.kind == "step"
            self.stage = ResumeStage.CATCHING_UP if behind else ResumeStage.WAITING
        self._recorder.enter_loops(muted=self.stage is ResumeStage.CATCHING_UP)

    def skip_training_pass(self, until: int | None) -> bool:
        """Returns True, and counts the pass, if it was done before the checkpoint."""
        if not (target := self.target):
            return False
        nothing_left = target.kind == "end" and until is not None and self._counter.value >= until
        if self._state.position >= target.place and not nothing_left:
            return False
        self._state.skip_pass()
        self.enter_loops()
        return True

    def begin_training_pass(self, source: Source) -> SavedPass | None:
        """Moves the data to its saved position and goes live. Returns the pass to go on with."""
        target, saved_source, self.saved_source = self.target, self.saved_source, None
        same_pass = target and self._state.position == target.place
        open_pass = target.open_pass if target and same_pass else None
        if not open_pass:
            if target and target.open_pass and target.kind == "step":
                self.report_inexact("the loops are not the ones that were saved")
            if target:
                self._go_live(target)
            source.mark_start()
        applies = saved_source and (open_pass or not saved_source["done"])
        if saved_source and applies and (reason := source.seek(saved_source, self._hints.once)):
            self.report_inexact(reason)
        if target and open_pass:
            self._go_live(target)  # only now, because seeking draws random numbers
        return open_pass

    def end_epoch(self) -> None:
        if target := self.target:
            self.report_inexact("the epoch ended without reaching the pass that was saved")
            self._go_live(target)

    def _go_live(self, target: SavedLoop) -> None:
        self.stage, self.target = ResumeStage.LIVE, None
        self._counter.move_to(target.step)
        objects = self._attached.objects
        self._attached.rates.end_setup(objects)
        same_stage = {
            name: self._attached.generation(name) == stage["generation"]
            for name, stage in target.stages.items()
        }
        for name, item in objects.items():
            if stage := target.stages.get(name):
                self._attached.restore_stage(name, stage)
            restore_objects({name: self._objects.pop(name, None)}, {name: item})
        self._attached.restore_settings(target.settings)
        for name in self._attached.optimizers:
            given, same = target.rates.get(name), same_stage.get(name, True)
            for line in self._attached.rates.restore(name, given, objects, same_stage=same):
                self._recorder.emit(Alert(kind="learning_rate", message=line, level="info"))
        for risk in target.risks:
            self.report_inexact(risk)
        if self._objects:
            missing = ", ".join(map(repr, self._objects))
            self.report_inexact(f"the checkpoint's {missing} is not attached")
        self._attached.gradients.restore(target.gradients | self._sharded_gradients)
        self.pass_numbers.restore(target.pass_numbers)
        self.generators.go_live()
        rng.restore(target.rng)
        self.enter_loops()
        self._state.reach_checkpoint(target)
        self._recorder.watched.cancel_boundary()
