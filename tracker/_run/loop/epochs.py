"""``run.epochs``, and closing the loops at the end of training."""

from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter

from tracker._run.distributed.ranks import Ranks
from tracker._run.hints import Hints
from tracker._run.loop import rng
from tracker._run.loop.boundaries import Boundaries
from tracker._run.loop.exactness import Exactness
from tracker._run.loop.resume import Resume
from tracker._run.loop.state import LoopState, OpenEpoch
from tracker._run.loop.steps import StepLoop
from tracker._run.recording.counter import StepCounter
from tracker._run.recording.recorder import Recorder
from tracker._shared.resumable import within_epoch
from tracker.events import EpochEnd


@dataclass
class EpochLoop:
    """Drives the epochs. The position that it moves belongs to ``state``."""

    state: LoopState
    resume: Resume
    boundaries: Boundaries
    steps: StepLoop
    exactness: Exactness
    counter: StepCounter
    recorder: Recorder
    ranks: Ranks
    hints: Hints

    _has_begun_an_epoch: bool = False

    def run(self, total: int, first: int, first_step: int | None) -> Iterator[int]:
        state = self.state
        self._close_epoch()
        self.counter.begin_epochs()
        if first > state.epochs_done + 1 and not self.resume.target:
            state.skip_epochs_to(first - 1)
            if first_step is not None:
                self.counter.start_loops_after(first_step - 1)
        self.resume.begin_epochs(total)
        self.exactness.begin_loops()
        if self._has_begun_an_epoch and 0 < total <= state.epochs_done:
            self.hints.no_epochs_left(total, state.epochs_done)
        while state.epochs_done < total and (self.resume.target or not state.stopped):
            seconds_done = self.resume.begin_epoch()
            state.begin_epoch(
                epoch := OpenEpoch(total, perf_counter() - seconds_done, rng.capture())
            )
            self._has_begun_an_epoch = True
            self.resume.enter_loops()
            try:
                with within_epoch(state.epoch):
                    yield state.epoch
            except GeneratorExit:
                epoch.left_at = perf_counter()
                raise
            self._close_epoch()

    def _close_epoch(self) -> None:
        state = self.state
        self.steps.close_passes(keep=0)
        if state.open_epoch is None:
            return
        self.resume.end_epoch()
        self.exactness.end_epoch()
        seconds = state.complete_epoch()
        try:
            end = EpochEnd(epoch=state.epoch, seconds=seconds, total_seconds=state.total_seconds)
            self.recorder.emit(end)
            self.boundaries.run("epoch")
        finally:
            state.close_epoch()  # only now, so that a signal waits for this epoch's checkpoint

    def end_training(self, *, may_save: bool) -> None:
        """Closes what is open, and runs the final boundary unless nothing has happened since."""
        self._close_epoch()
        self.recorder.drain()
        evaluated = bool(self.recorder.watched.latest) and self.state.loaded_best is None
        due = may_save and (self.state.unsaved_progress or evaluated)
        if self.ranks.agree("the end of the loops", due, any):
            self.boundaries.run("end")
