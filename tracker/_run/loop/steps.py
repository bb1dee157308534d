"""``run.steps``: iterating over one pass, and recording its means when it closes."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

from tracker._run.distributed.ranks import Ranks
from tracker._run.loop.boundaries import Boundaries
from tracker._run.loop.passes import Pass, combine, restore_progress
from tracker._run.loop.resume import Resume
from tracker._run.loop.source import END, Source
from tracker._run.loop.state import LoopState
from tracker._run.recording.recorder import Recorder
from tracker._run.recording.sums import Sums
from tracker._watchdog.position import BETWEEN_PASSES, EVALUATING, FIRST_STEP, STEP, TRAINING
from tracker.errors import UsageError
from tracker.events import Horizon
from tracker.plugin import Progress


@dataclass(frozen=True)
class PassOptions:
    """The checked arguments of ``run.steps``."""

    phase: str
    accumulate: int
    limit: int | None
    until: int | None
    sync: bool


@dataclass
class StepLoop:
    """Drives the passes. It owns the fields with defaults, none of which a checkpoint needs."""

    state: LoopState
    resume: Resume
    boundaries: Boundaries
    recorder: Recorder
    ranks: Ranks
    before_first_step: Callable[[], None]

    #: Whether the current training batch is the last of its step.
    update_due: bool = False
    #: Whether this attempt has made a training step.
    has_stepped: bool = False
    _shared_passes: int = 0
    _horizon: Horizon | None = None

    @property
    def only_skipped(self) -> bool:
        """Whether training passes have gone by since a resume, with no step in any of them."""
        skipped = self.state.passes_done > 0 and not self.state.passes
        return bool(self.resume.saved_ranks) and skipped and not self.has_stepped

    def run(self, source: Source, options: PassOptions) -> Iterator[Any]:
        state, training = self.state, options.phase == "train"
        over = [
            i for i, each in enumerate(state.passes) if each.left or (training and each.training)
        ]
        self.close_passes(keep=over[0] if over else len(state.passes))
        main, resume = training and not state.passes, self.resume
        with self.recorder.lock:
            self.recorder.counter.begin_pass(training)
        is_stage = main and not state.open_epoch and (options.sync or self.ranks.size == 1)
        if main and self._is_skipped(source, options, is_stage):
            return
        if training or state.open_epoch:
            resume.enter_loops()
        variables = resume.script.state.variables if resume.script.objects else None
        current = self._open(source, options, main)
        if variables:
            variables.enter_pass()
        try:
            yield from self._iterate(current, options, current.serial if main else None)
        finally:
            self._leave(current)
            source.release()
            if variables:
                variables.leave_pass(drop_data=current.complete)
            if is_stage and resume.evidence.stopped_at is None:
                resume.stages.end()
        if is_stage:
            resume.evidence.end_if_stopping()
        # Other ranks may need this one in DDP's join before they can get here.
        if not (training and self.ranks.size > 1):
            self.close_passes(keep=state.passes.index(current))

    def _is_skipped(self, source: Source, options: PassOptions, is_stage: bool) -> bool:
        """Comes before a training pass. Returns True if that was done before the checkpoint."""
        state, resume = self.state, self.resume
        self.recorder.write_means()
        if is_stage:
            resume.evidence.end_if_stopping()
        else:
            resume.stages.forget_break()
        if (is_stage and resume.begin_loop(None)) or resume.skip_training_pass(options.until):
            return True
        if resume.script.objects:
            resume.script.state.variables.note_start("pass", source.data)
        if options.sync and not state.target:
            state.main_pass_over = True
            self.boundaries.save_stage("step")
            if self.boundaries.is_due(None):
                self.boundaries.run("step")
        return False

    def _open(self, source: Source, options: PassOptions, main: bool) -> Pass:
        training, epoch = options.phase == "train", self.state.open_epoch
        progress = Progress(options.phase, epoch.total if epoch else None)
        saved = self.resume.begin_training_pass(source) if main else None
        if saved:
            restore_progress(progress, saved)
        self.recorder.position.move(self.recorder.counter.value, FIRST_STEP)
        source.begin(self.state.pass_numbers, options.phase)
        if training and options.sync and self.ranks.size > 1:
            source.end_with_others(self._all_have_a_batch)
        bounds = [options.limit]
        if source.length is not None:
            bounds.append(-(-source.length // options.accumulate))
        if options.until is not None and training:
            bounds.append(max(0, options.until - self.recorder.counter.value) + progress.steps)
        progress.total = min((bound for bound in bounds if bound is not None), default=None)

        shared = options.sync or self.ranks.size == 1
        self._shared_passes += shared
        sums = Sums(saved["sums"] if saved else None)
        scope = self.recorder.enter_pass(options.phase, training, sums)
        current = Pass(progress, source, scope, self._shared_passes if shared else None)
        self.state.open_pass(current, main=main)
        if main:
            self._record_horizon(progress, options.until)
        return current

    def _all_have_a_batch(self, own: bool) -> bool:
        """A rank that trained on after another's stream had ended would wait for it for ever."""
        answers = self.ranks.agree("the next batch of a stream", own, set)
        if len(answers) > 1:
            self.recorder.hints.uneven_streams()
        return False not in answers

    def _record_horizon(self, progress: Progress, until: int | None) -> None:
        ends = [] if until is None else [until]
        if progress.total is not None:
            passes = 1 if progress.epochs is None else progress.epochs - self.state.epoch + 1
            ends.append(self.recorder.counter.value - progress.steps + progress.total * passes)
        horizon = Horizon(epochs=progress.epochs, last_step=min(ends, default=None))
        if horizon != self._horizon:
            self._horizon = horizon
            self.recorder.emit(horizon)

    def _iterate(self, current: Pass, options: PassOptions, serial: int | None) -> Iterator[Any]:
        """``serial`` is given if there are boundaries between the steps of this pass."""
        state, recorder, boundaries = self.state, self.recorder, self.boundaries
        counter, evidence, live = (
            recorder.counter,
            self.resume.evidence,
            not self.resume.catching_up,
        )
        source, progress, training = current.source, current.progress, current.training
        limit, until, several = options.limit, options.until, self.ranks.size > 1
        position, place = recorder.position, TRAINING if training else EVALUATING
        announces = live and recorder.has_listener("on_batch")
        while not (training and state.stopped) and (until is None or counter.value < until):
            began = perf_counter()
            try:
                batch = source.next() if limit is None or progress.steps < limit else END
            except RuntimeError:
                # A signal has killed workers that could not be shielded. The last step is intact.
                if serial and evidence.signals.received and self.ranks.size == 1:
                    boundaries.run("step", (serial, counter.value))
                evidence.end_if_stopping()
                raise
            if batch is END:
                current.complete = serial is not None
                return
            current.step_began, progress.step_data_seconds = began, 0.0
            if training:
                if not self.has_stepped:
                    self.before_first_step()
                counter.advance()
                position.cells[STEP] = counter.value
            batches_left = options.accumulate
            while batch is not END:
                batches_left -= 1
                last = not batches_left or not source.has_more()
                progress.step_data_seconds += perf_counter() - began
                progress.batch = batch
                if training:
                    self.update_due = last
                if serial and evidence.steps_left:
                    evidence.add_batch(batch, serial)
                if announces:
                    recorder.notify("on_batch", progress)
                yield batch
                if current.closed:
                    raise UsageError(
                        f"this {options.phase!r} pass was closed when an epoch, a training pass or "
                        "the pass around it moved on; nest passes as for-loops"
                    )
                if last:
                    break
                began, batch = perf_counter(), source.next()
            if state.passes[-1] is not current:
                self.close_passes(keep=state.passes.index(current) + 1)
            current.end_step()
            position.move(counter.value, place)
            if live:
                recorder.notify("on_step", progress)
            if training and not self.has_stepped:
                self.has_stepped = True
                boundaries.saving.reserve_memory()
            if serial and evidence.steps_left:
                evidence.end_step(serial)
            if serial and (
                boundaries.is_due(counter.value)
                or (several and boundaries.poll(serial, counter.value, progress.step_seconds))
            ):
                boundaries.run("step", (serial, counter.value))

    def _leave(self, current: Pass) -> None:
        """A generator's finalizer also comes here, so this must not block or record anything."""
        if current.left:
            return
        current.left = True
        current.end_step()
        current.progress.batch = None
        self.recorder.leave_pass(current.scope)
        self.recorder.position.move(self.recorder.counter.value, BETWEEN_PASSES)
        for outer in self.state.passes:
            if outer.scope is current.scope.outer and outer.step_began is not None:
                outer.step_began += perf_counter() - current.began
        if current.training and current.serial:
            self.ranks.leave_pass(current.serial)

    def close_left_passes(self) -> None:
        """Closes the passes that a ``break`` has left, if that needs no other rank."""
        passes, own = self.state.passes, self.ranks.size == 1 and not self.recorder.closed
        if own and passes and passes[-1].left and passes[-1].scope.thread == threading.get_ident():
            self.close_passes(keep=next(index for index, each in enumerate(passes) if each.left))

    def close_passes(self, keep: int) -> None:
        """Records the means of all but the ``keep`` outermost passes."""
        while len(self.state.passes) > keep:
            self._leave(self.state.passes[-1])
            self._record_end(self.state.close_pass())

    def _record_end(self, closed: Pass) -> None:
        recorder, phase = self.recorder, closed.progress.phase
        if closed is self.state.main_pass and closed.serial:
            self.resume.evidence.end_broken_step(closed.serial)
        with recorder.lock:
            recorder.drain()
            report = (self.recorder.counter.value, closed.saved())
        ranks = self.ranks if closed.serial else Ranks()
        label = f"the end of a {phase!r} pass"
        end = ranks.agree(label, report, partial(combine, phase, self.state.epoch))
        self.recorder.counter.move_to(end.step)
        recorder.write_other_ranks(all_are_here=closed.serial is not None)
        if (best := self.state.loaded_best) and phase == "test" and recorder.filter.in_loops:
            end = end.model_copy(update={"step": best.scored_step, "epoch": best.epoch})
        self.state.last_pass = end
        self.state.pass_closed |= closed.serial is not None and not recorder.filter.muted
        recorder.emit_pass_end(end)
