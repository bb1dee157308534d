"""One process's time with a run, from its first event to its last."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tracker._delivery import requests
from tracker._log.liveness import before_reading
from tracker._run.loop.evidence import Preempted
from tracker._run.parts import Parts
from tracker._run.plan import Plan
from tracker._run.process import open_runs
from tracker._run.process.resources import Resources
from tracker._shared import job
from tracker._shared.secrets import mask_text
from tracker._shared.text import describe, encodable, warn
from tracker.errors import CheckpointError, ResumeError, UsageError
from tracker.events import End, Output

_Item = TypeVar("_Item")
_REFUSALS = (CheckpointError, ResumeError, UsageError)
#: After another rank's death, this one has this long to get to its end, or to be started again.
_STUCK_SECONDS, _STUCK_SECONDS_IF_RESTARTED = 10.0, 2.0
_REQUEST_SECONDS = 1.0
_ON_REQUEST = "stopped on request"


@dataclass
class Attempt:
    """Begins and ends the attempt, and chooses its status. It owns whether it is ending."""

    plan: Plan
    parts: Parts
    resources: Resources
    #: The seconds that the end waits for sinks.
    deadline: float

    _ending: bool = False
    #: When another rank's death is to be recorded, if this one has not reached the end by then.
    _stuck_at: float | None = None
    _requests_due: float = 0.0
    _error_before: object = field(default_factory=lambda: getattr(sys, "last_value", None))

    def begin(self, config: dict[str, Any] | None, *, handle_signals: bool) -> None:
        parts, recorder = self.parts, self.parts.recorder
        try:
            opening_config = parts.config.begin(config, self.plan.rewound_config)
            open_runs.add(self.plan.dir, self)
            before_reading[self.plan.dir.resolve()] = recorder.write_means
            parts.signals.can_wait = self._can_wait_for_checkpoint
            if handle_signals:
                parts.signals.listen()
            tasks = [recorder.catch_up_in_background, self._watch_other_ranks]
            if not self.plan.edit:
                first = recorder.writer.metadata.start
                assert first is not None
                parts.watching.start(parts.ranks, recorder.writer, first, parts.callbacks)
                tasks += [parts.watching.dog.answer, parts.ranks.send_attachments_if_idle]
                job.note("began")
                if parts.ranks.rank == 0:
                    job.note("opened", dir=str(self.plan.dir), attempt=self.plan.attempt)
                    tasks.append(self._take_requests)
            self.resources.start(tasks)
            recorder.watched.watch([parts.config.goal.name])
            recorder.notify("on_run_start")
            recorder.notify("on_record", recorder.writer.metadata.start)
            recorder.notify("on_record", opening_config)
            parts.resume.check_ranks(parts.ranks.size)
        except BaseException as error:
            self._end(error)
            raise

    @property
    def is_training(self) -> bool:
        return self.parts.state.running

    def _can_wait_for_checkpoint(self) -> bool:
        saves = bool(self.parts.script.objects) or self.parts.ranks.size > 1
        stopping = self.parts.evidence.stopped_at is not None
        return self._ending or stopping or (self.parts.state.running and saves)

    def _watch_other_ranks(self) -> None:
        """Names a dead rank in the log, since this one may hang in a collective until it is killed."""
        if not (failure := self.parts.ranks.failure()) or self._ending:
            return
        is_restarted = bool((launcher := job.Launcher.from_environment()) and launcher.hang_timeout)
        seconds = _STUCK_SECONDS_IF_RESTARTED if is_restarted else _STUCK_SECONDS
        self._stuck_at = self._stuck_at or time.monotonic() + seconds
        if time.monotonic() > self._stuck_at:
            self._stuck_at = float("inf")
            if self.parts.ranks.rank == 0:
                warn(failure)
                # This takes no lock, because the stuck thread may be holding it.
                end = self._stamped(End(status="failed", reason=failure))
                self.parts.recorder.writer.write(end)
            if is_restarted:
                job.note("ending", follows_another=True)
                os._exit(1)

    def _take_requests(self) -> None:
        if time.monotonic() < self._requests_due:
            return
        parts, self._requests_due = self.parts, time.monotonic() + _REQUEST_SECONDS
        for request in requests.take(self.plan.dir, self.plan.attempt):
            can_save = bool(parts.script.objects) and parts.script.is_saved
            is_vain = request.action == "save" and not can_save
            refused = "it has nothing attached yet, or runs without the checkpoint plugin" * is_vain
            stamps = {"step": parts.counter.value, "time": time.time(), "refused": refused}
            parts.recorder.writer.write(request.model_copy(update=stamps))
            if request.action == "stop":
                job.note("stop")
                parts.signals.stop_on_request()
            elif can_save:
                parts.boundaries.save_asked_from_outside = True

    def guard(self, loop: Iterator[_Item]) -> Iterator[_Item]:
        """Runs a loop, and ends the attempt if a signal ends the loop."""
        with self._ending_if_preempted():
            yield from loop

    @contextmanager
    def _ending_if_preempted(self) -> Iterator[None]:
        try:
            yield
        except Preempted as preempted:
            leaving = self.parts.signals.exception_for(preempted.signal)
            self._end(leaving)
            raise leaving from None

    def end_training(self) -> None:
        """Closes the loops and saves the final checkpoint, if one is due."""
        if not self.parts.recorder.closed:
            # The final weights of an unfinished run are not those that its checkpoint holds.
            kept = self._earlier_end_if_kept()
            with self._ending_if_preempted():
                self.parts.epochs.end_training(may_save=not kept or kept.status == "finished")

    def finish(self, error: BaseException | None) -> None:
        """Serves ``run.finish`` and ``with``. A signal that met no boundary takes effect here."""
        if self._ending:
            return
        if isinstance(error, Exception) and self.parts.steps.only_skipped:
            self.parts.hints.failed_after_empty_pass()
        elif isinstance(error, NameError) and self.plan.checkpoint:
            self.parts.hints.missing_variable()
        if isinstance(error, Exception) and self.parts.evidence.stopped_at is not None:
            error = None  # these steps were only for evidence, and another rank may have left
        self._end(error)
        if error is None and (number := self.parts.signals.received):
            raise self.parts.signals.exception_for(number)

    def abandon(self, reason: str) -> None:
        if not self._ending:
            self._ending = True
            job.note("ending", follows_another=False, is_early=True)
            self._close(End(status="killed", reason=reason))

    def end_at_exit(self) -> None:
        uncaught, interactive = getattr(sys, "last_value", None), hasattr(sys, "ps1")
        error = None if interactive or uncaught is self._error_before else uncaught
        # sys.exit leaves no trace, and "finished" would make the rerun refuse to go on.
        if error is None and not self.parts.signals.received and self.parts.state.left_open:
            self.abandon("the process exited in mid-loop")
        self._end(error)

    def leave_to_parent(self) -> None:
        self._ending = True
        self.parts.recorder.reset_after_fork()

    def _end(self, error: BaseException | None) -> None:
        """``error`` is on its way up already, so only a new one is raised here."""
        if self._ending:
            return
        self._ending = True
        self.parts.signals.cancel_interrupt()
        is_early = isinstance(error, SystemExit) and self.parts.state.left_open
        if isinstance(error, SystemExit) and error.code in (None, 0):
            error = None
        if not self.plan.edit:
            job.note("ending", follows_another=bool(self.parts.signals.received), is_early=is_early)
            job.note_error(error, self.parts.counter.value)
        if error is not None or self.parts.signals.received:
            self._close(self._outcome_of(error), refused=isinstance(error, _REFUSALS))
            return
        try:
            self.end_training()
            self.parts.recorder.add_held_events()
            self.parts.manager.wait_on_all_ranks("the end of the run")
        except BaseException as failure:
            self._close(self._outcome_of(failure))
            raise
        self._close(End(status="finished"))

    def _outcome_of(self, error: BaseException | None) -> End:
        ranks, crashed = self.parts.ranks, isinstance(error, Exception)
        text = job.format_traceback(error) if error and crashed else ""
        # When a rank dies, the others fail in their collectives about as soon as the news arrives.
        if failure := ranks.failure(wait=0.5 if crashed else 0):
            warn(failure)
            return End(status="failed", reason=failure, traceback=text)
        if number := self.parts.signals.received:
            is_requested = self.parts.signals.is_requested
            reason = _ON_REQUEST if is_requested else signal.Signals(number).name
            return End(status="killed", reason=reason, traceback=text)
        if error is None or isinstance(error, KeyboardInterrupt | GeneratorExit):
            is_requested = self.parts.signals.is_requested
            return End(status="killed", reason=_ON_REQUEST if is_requested else "interrupted")
        reason = encodable(mask_text(describe(error))[:2000])
        return End(status="failed", reason=reason, traceback=text)

    def _earlier_end_if_kept(self) -> End | None:
        """Returns how the run had ended before, if this attempt has not trained."""
        if self.plan.edit:
            return self.plan.earlier_end
        recorder = self.parts.recorder
        trained_without_loops = recorder.has_metrics or bool(self.parts.script.objects)
        if recorder.filter.in_loops or (trained_without_loops and not self.plan.used_loops):
            return None
        return self.plan.earlier_end

    def _close(self, outcome: End, *, refused: bool = False) -> None:
        parts, end = self.parts, outcome
        # Only training can finish a run or undo its finish. A new crash is still worth recording.
        earlier = self._earlier_end_if_kept()
        if earlier and (refused or self.plan.edit or "finished" in (earlier.status, end.status)):
            end = earlier
        with ExitStack() as afterwards:
            # These run in reverse: the log ends, the ranks part, and the sinks catch up.
            afterwards.callback(self._release)
            afterwards.callback(parts.ranks.close, outcome.status, outcome.reason)
            afterwards.callback(self._write_end, end)
            afterwards.callback(parts.watching.close)
            self.resources.stop_thread()
            if (stopped_at := parts.evidence.stopped_at) is not None:
                parts.counter.move_to(stopped_at)
            if (
                earlier
                and not self.plan.edit
                and (earlier.step or self.plan.used_loops or self.plan.checkpoint)
            ):
                parts.config.end_untrained(keep_updates=outcome.status == "finished")
            if not parts.signals.forced:
                try:
                    parts.manager.wait()
                except CheckpointError as error:
                    warn(str(error))  # another exception is ending the run, and must stay as it is
                parts.evidence.check_verdict(ending=True)
                parts.recorder.drain()
                parts.recorder.write_other_ranks(all_are_here=outcome.status == "finished")
                parts.recorder.report_losses()
                parts.skipped.report()
            parts.recorder.notify_of_end(self._stamped(end))
            if parts.ranks.rank and outcome.traceback:
                stamps = {
                    "step": parts.counter.value,
                    "time": time.time(),
                    "rank": parts.ranks.rank,
                }
                parts.watching.dog.forward(
                    Output(stream="stderr", text=outcome.traceback, **stamps)
                )

    def _stamped(self, end: End) -> End:
        if self.plan.edit:
            return end  # with its own time, so that the run's duration stays
        lost = self.parts.recorder.writer.lost
        step = max(self.parts.counter.value, end.step)  # an earlier end keeps its step
        stamps = {"step": step, "time": time.time(), "lost": lost}
        return end.model_copy(update=stamps)

    def _write_end(self, end: End) -> None:
        recorder, writer = self.parts.recorder, self.parts.recorder.writer
        recorder.close(lambda: self._stamped(end), drain=not self.parts.signals.forced)
        if writer.lost:
            warn(f"{writer.lost} events could not be written to {writer.path} and are lost")

    def _release(self) -> None:
        writer, signals = self.parts.recorder.writer, self.parts.signals
        end = writer.position
        writer.close()
        self.parts.manager.close(0.0 if signals.forced else self.deadline)
        self.parts.script.close()
        self.parts.stages.forget_end()
        open_runs.remove(self.plan.dir)
        before_reading.pop(self.plan.dir.resolve(), None)
        self.resources.unlock()
        signals.stop()
        self.resources.wait_for_sinks(end, 0.0 if signals.forced else self.deadline)
