"""The way from a checkpoint back to live training.

On a resume the script runs from its top. Until its loops reach the saved place, training passes are
empty and events are dropped. Objects are restored when they are attached, and all state is restored
on going live, so that the code which ran again on the way takes no effect twice.
"""

from dataclasses import dataclass
from typing import Any

from tracker._record.resumes import NOT_RESTORED
from tracker._run.loop.evidence import Evidence
from tracker._run.loop.passes import SavedPass
from tracker._run.loop.script import LazyScript
from tracker._run.loop.source import Source
from tracker._run.loop.stages import Stage, Stages
from tracker._run.loop.state import LoopState, SavedLoop
from tracker._run.recording.recorder import Recorder
from tracker._state import frames, rng
from tracker.errors import CheckpointError
from tracker.events import Alert

_REBUCKETING = (
    "DDP regroups its buckets after its first step, which changes the rounding on three or more "
    "ranks; find_unused_parameters=True keeps them fixed"
)
_MOST_NAMED = 8


@dataclass
class Resume:
    """The loops tell it where they are, and it tells them what to skip. ``state`` has the target."""

    state: LoopState
    script: LazyScript
    stages: Stages
    evidence: Evidence
    recorder: Recorder
    #: The checkpoint's step, and how many ranks saved it. Both are 0 if there is none.
    step: int
    saved_ranks: int

    catching_up: bool = False

    def report_inexact(self, reason: str) -> None:
        """This is for what is certain. For the rest, the evidence decides."""
        self.evidence.report_inexact(f"this resume is approximate: {reason}")

    def check_ranks(self, count: int) -> None:
        if self.saved_ranks not in (0, count):
            self.report_inexact(
                f"it ran on {self.saved_ranks} ranks and now on {count}. The weights and the "
                "optimizer's state are as saved, but each rank's share of the data, its random "
                "numbers and the rounding of summed gradients differ"
            )

    # The loops call these, in the order that the script reaches them.

    def begin_loop(self, total: int | None) -> bool:
        """Begins a stage. Returns True, and puts its end in place, if it was done already."""
        fresh, target = self.stages.begin(total), self.state.target
        if target and (stage := self.stages.to_replay(target, total)):
            self._replay(stage)
            return True
        if target and fresh:
            self._check_inputs(self.script.state.variables.saved)
        return False

    def _replay(self, stage: Stage) -> None:
        from tracker._checkpoints.codec import unpack

        if not (end := self.stages.read_end(stage)):
            self.report_inexact(
                f"the checkpoint of the loop that ended at step {stage.step} is gone"
            )
        else:
            held = unpack(end[1]["stage"])
            self._check_inputs(held["variables"])
            self.script.state.put_loop_end(end[0], held["variables"])
            self.state.last_pass = SavedLoop.from_dict(unpack(end[1]["loop"])).last_pass
            rng.restore(held["rng"])
        self.state.skip_stage(None if stage.total is None else stage.epoch)
        self.recorder.counter.move_to(stage.step)
        self.enter_loops()

    def _check_inputs(self, saved: Any) -> None:
        def raise_first(errors: Any) -> None:
            if error := next(filter(None, errors), None):
                raise error

        error, ranks = None, self.evidence.ranks
        try:
            if ranks.size == self.saved_ranks:
                differing = self.script.state.variables.check_inputs(saved)[:_MOST_NAMED]
                self.evidence.causes += [f"{name!r} is not what it was" for name in differing]
        except CheckpointError as refusal:
            error = refusal
        ranks.agree_or_raise("the check of the data", error, raise_first)

    def begin_epochs(self, total: int) -> bool:
        """Returns whether a ``break`` had left this loop."""
        left = False
        if target := self.state.target:
            left = target.kind != "end" and self.stages.left == (self.stages.begun - 1, total)
            self.state.skip_epochs_to(min(total, target.place.epochs_done))
            if self.state.position >= target.place and target.kind != "step":
                self._go_live(target)
        self.enter_loops()
        return left

    def begin_epoch(self) -> float:
        """Returns the seconds that the next epoch had run for when it was saved."""
        target, seconds = self.state.target, 0.0
        if target and target.epoch_rng and target.place[:2] == (self.state.epochs_done, True):
            self.script.state.go_back_to_start("epoch")
            rng.restore(target.epoch_rng)
            seconds = target.epoch_seconds
        elif target:
            self._go_live(target)
        self.evidence.begin_epoch()
        if self.script.objects:
            self.script.state.variables.note_start("epoch")
        return seconds

    def enter_loops(self) -> None:
        """Call it after the loops have begun or moved."""
        if target := self.state.target:
            behind = self.state.position < target.place or target.kind == "step"
            self.catching_up = behind or self.stages.replaying
        self.recorder.enter_loops(muted=self.catching_up)

    def skip_training_pass(self, until: int | None) -> bool:
        """Returns True, and counts the pass, if it was done before the checkpoint."""
        if not (target := self.state.target):
            return False
        nothing_left = target.kind == "end" and until is not None and self.step >= until
        if self.state.position >= target.place and not nothing_left:
            return False
        self.state.skip_stage(None)
        if (
            target.kind == "end"
            and not self.state.open_epoch
            and self.state.position >= target.place
        ):
            self._put_end_of_training(target)
        self.enter_loops()
        return True

    def _put_end_of_training(self, target: SavedLoop) -> None:
        """The code after the last pass runs again. Going live waits, in case another pass follows."""
        script = self.script.state
        script.put_loop_end(script.saved, script.variables.saved or {})
        self.recorder.counter.move_to(self.step)
        rng.restore(target.rng)

    def begin_training_pass(self, source: Source) -> SavedPass | None:
        """Moves the data to its saved position and goes live. Returns the pass to go on with."""
        state, script = self.state, self.script
        target, saved_source, state.saved_source = state.target, state.saved_source, None
        open_pass = target.open_pass if target and state.position == target.place else None
        if target and not open_pass and target.open_pass and target.kind == "step":
            self.report_inexact("the loops are not the ones that were saved")
        if target:
            source.replace(script.state.go_back_to_start("pass"))
            script.state.variables.note_start("pass", source.data)
        if not open_pass:
            if target:
                self._go_live(target)
            source.mark_start()
        applies = saved_source and (open_pass or not saved_source["done"])
        if saved_source and applies:
            source.seek(saved_source, self.recorder.hints.once)
            if reason := source.mismatch(saved_source):
                self.report_inexact(reason)
        if saved_source and (risk := source.risk()):
            self.evidence.causes.append(risk)
        if target and open_pass:
            self._go_live(target)  # only now, because seeking draws random numbers
            frames.advance_enumerate(source.done)
        return open_pass

    def end_epoch(self) -> None:
        if target := self.state.target:
            self.report_inexact("the epoch ended without reaching the pass that was saved")
            self._go_live(target)

    def _go_live(self, target: SavedLoop) -> None:
        script, saved = self.script.state, self.script.state.saved.keys() | ()
        failed, changes = script.go_live()
        self.state.reach_checkpoint()
        self.stages.go_live()
        self.catching_up = False
        self.recorder.counter.move_to(self.step)
        rng.restore(target.rng)
        self.enter_loops()
        self.recorder.watched.cancel_boundary()
        for line in changes:
            kind = "learning_rate" if line.partition(" ")[0].endswith("lr") else "changed_setting"
            self.recorder.emit(Alert(kind=kind, message=line, level="info"))
        for name in sorted(self.script.objects.keys() - saved):
            self.report_inexact(f"the checkpoint holds no {name!r}")
        if script.saved:
            self.report_inexact(
                f"the checkpoint's {', '.join(map(repr, script.saved))} is not attached"
            )
        lost = [f"{name!r} {NOT_RESTORED} ({why})" for name, why in failed.items()][:_MOST_NAMED]
        for line in lost:
            self.recorder.hints.once(line)
        unsaved = [
            f"{name!r} was not saved ({why})" for name, why in script.variables.unsaved.items()
        ]
        self.evidence.causes += [*lost, *unsaved[:_MOST_NAMED]]
        self.evidence.causes += [_REBUCKETING] if script.attached.rebuckets_gradients() else []
        self.evidence.begin(resumed=True)
