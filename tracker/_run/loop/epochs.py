"""``run.epochs``, and closing the loops at the end of training."""

from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter

from tracker._run.distributed.ranks import Ranks
from tracker._run.loop.boundaries import Boundaries
from tracker._run.loop.resume import Resume
from tracker._run.loop.state import LoopState, OpenEpoch
from tracker._run.loop.steps import StepLoop
from tracker._run.recording.recorder import Recorder
from tracker._shared.resumable import within_epoch
from tracker._state import frames, rng
from tracker.events import EpochEnd


@dataclass
class EpochLoop:
    """Drives the epochs. The position that it moves belongs to ``state``."""

    state: LoopState
    resume: Resume
    boundaries: Boundaries
    steps: StepLoop
    recorder: Recorder
    ranks: Ranks

    _has_begun_an_epoch: bool = False

    def run(self, total: int, first: int, first_step: int | None) -> Iterator[int]:
        state, resume, counter = self.state, self.resume, self.recorder.counter
        resume.evidence.end_if_stopping()
        done_before = max(first - 1, state.epoch if state.open_epoch else state.epochs_done)
        if resume.begin_loop(total):
            return
        self._close_epoch()
        self.recorder.write_means()
        self.boundaries.save_stage("epoch")
        counter.begin_epochs()
        if first > state.epochs_done + 1 and not state.target:
            state.skip_epochs_to(first - 1)
            if first_step is not None:
                counter.start_loops_after(first_step - 1)
        left = resume.begin_epochs(total)
        if self._has_begun_an_epoch and 0 < total <= state.epochs_done:
            self.recorder.hints.no_epochs_left(total, state.epochs_done)
        if state.epochs_done > done_before:
            frames.advance_enumerate(state.epochs_done - done_before)
        while state.epochs_done < total and not left and (state.target or not state.stopped):
            seconds_done = resume.begin_epoch()
            state.begin_epoch(
                epoch := OpenEpoch(total, perf_counter() - seconds_done, rng.capture())
            )
            self._has_begun_an_epoch = True
            resume.enter_loops()
            try:
                with within_epoch(state.epoch):
                    yield state.epoch
            except GeneratorExit:
                epoch.left_at = perf_counter()
                resume.stages.end(left=True)
                raise
            self._close_epoch()
        resume.evidence.end_if_stopping()
        resume.stages.end(left=left)

    def _close_epoch(self) -> None:
        state = self.state
        self.steps.close_passes(keep=0)
        if state.open_epoch is None:
            return
        self.resume.end_epoch()
        self.recorder.write_means()
        seconds = state.complete_epoch()
        if self.resume.script.objects:
            self.resume.script.state.variables.drop_data()
        try:
            end = EpochEnd(epoch=state.epoch, seconds=seconds, total_seconds=state.total_seconds)
            self.recorder.emit(end)
            self.boundaries.run("epoch")
        finally:
            state.open_epoch = None  # only now, so that a signal waits for this epoch's checkpoint

    def end_training(self, *, may_save: bool) -> None:
        """Closes what is open, and runs the final boundary unless nothing has happened since."""
        self.resume.evidence.end_if_stopping()
        if self.resume.stages.replaying:
            return  # the objects have an earlier stage's state
        self._close_epoch()
        self.recorder.drain()
        self.recorder.write_means()
        evaluated = bool(self.recorder.watched.latest) and self.state.loaded_best is None
        due = may_save and (self.state.unsaved_progress or evaluated)
        if self.ranks.agree("the end of the loops", due, any):
            if self.resume.script.is_saved and not (self.state.rng_at_end or self.state.target):
                self.resume.script.state.variables.freeze(late=True)
            self.boundaries.run("end")
