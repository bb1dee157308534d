"""Every resume is checked against evidence.

A few steps after each checkpoint record readings of their batches and of the state. A resume trains
those steps again and does the same, and ``_record/resumes.py`` compares the two. After a scheduler's
signal the steps are trained for this alone, and nothing else of them is recorded.
"""

import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tracker._log.history import History
from tracker._record.resumes import CHECKED_STEPS, resumes_of
from tracker._run.distributed.ranks import Ranks
from tracker._run.loop.script import LazyScript
from tracker._run.process.signals import SignalListener
from tracker._run.recording.recorder import Recorder
from tracker.errors import TrackerError
from tracker.events import Alert
from tracker.events import Evidence as EvidenceEvent

if TYPE_CHECKING:
    from tracker._shared.digests import Digest

#: After a signal, the steps must fit into the first of these, and are cut off at the second.
_STEP_SECONDS, _MOST_SECONDS = 4.0, 5.0
#: A simulator may be used only at the top of an epoch, so the evidence then reaches the next one.
_MOST_STEPS = 200


class Preempted(BaseException):
    """Leaves the loops after the checkpoint that a signal asked for. ``Attempt`` catches it."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


@dataclass
class Evidence:
    """Owns the count of steps that are still to be read, and the likely causes of a difference."""

    script: LazyScript
    recorder: Recorder
    ranks: Ranks
    signals: SignalListener

    steps_left: int = 0
    #: The step of the checkpoint that a signal asked for, once the run trains only for evidence.
    stopped_at: int | None = None
    causes: list[str] = field(default_factory=list)
    _batches: "Digest | None" = None
    _step: int = 0
    _is_first: bool = False
    _is_slow: bool = False
    _steps_to_read: int = CHECKED_STEPS
    #: The step after which the verdict on this attempt's resume is next worth reading.
    _verdict_due: float = float("inf")

    def read_every_step(self) -> None:
        self.steps_left = self._steps_to_read = sys.maxsize
        self._is_first = True

    def begin(self, *, resumed: bool = False) -> None:
        self.steps_left, self._is_first = self._steps_to_read, True
        if resumed and self.ranks.size == 1 and self._loses_state():
            self.steps_left = max(self.steps_left, _MOST_STEPS)
        if resumed and self.ranks.rank == 0:
            self._verdict_due = self.recorder.counter.value + CHECKED_STEPS

    def _loses_state(self) -> bool:
        return bool(self.script.objects) and self.script.state.variables.loses_state

    def begin_epoch(self) -> None:
        self.steps_left = min(self.steps_left, self._steps_to_read)

    def add_batch(self, batch: Any, serial: int) -> None:
        from tracker._shared.digests import Digest

        if self._batches is None or self._step != self.recorder.counter.value:
            self._batches, self._step = Digest(sampled=True), self.recorder.counter.value
        self._batches.add(batch)
        if self._is_first:  # this much is known even if the step is too slow, or never ends
            self._record(serial, before=True)
            if self._is_slow:
                self.end_if_stopping()

    def end_step(self, serial: int) -> None:
        self._record(serial, before=False)
        self._batches, self.steps_left = None, self.steps_left - 1
        if not self.steps_left:
            self.end_if_stopping()
            self.check_verdict()

    def end_broken_step(self, serial: int) -> None:
        """A ``break`` has left a step. Across ranks it is not read, since they may not all have."""
        if self._batches and self.steps_left and self.ranks.size == 1:
            self._record(serial, before=False)
        self._batches = None

    def _record(self, serial: int, *, before: bool) -> None:
        from tracker._state import readings

        own = {"the batch": readings.of_exact(self._batches)} if self._batches else {}
        own |= readings.of_generators() | self.script.state.read(only_weights=before)
        step, causes, self.causes, self._is_first = self._step, self.causes, [], False

        def write(reports: Any) -> None:
            causes = list(dict.fromkeys(cause for _, each in reports for cause in each))
            state = readings.combined([each for each, _ in reports])
            event = EvidenceEvent(step=step, before=before, state=state, causes=causes)
            self.recorder.write_reserved(event)

        self.ranks.agree_in_pass(serial, f"the evidence of step {step}", (own, causes), write)

    def check_verdict(self, *, ending: bool = False) -> None:
        """Raises an alert if the resume has not reproduced the steps that it trained again."""
        step, writer = self.recorder.counter.value, self.recorder.writer
        if step < self._verdict_due and not (ending and self._verdict_due < float("inf")):
            return
        self._verdict_due = float("inf")
        self.recorder.drain()
        try:
            latest = resumes_of(History(writer.current_dir()), only=writer.position.attempt)
        except (TrackerError, OSError):
            return  # the folder has gone, which the next save reports
        for resume in latest:
            if resume.is_unintended:
                self.report_inexact(resume.message)
            elif step < resume.last_repeated_step:
                self._verdict_due = resume.last_repeated_step

    def report_inexact(self, message: str) -> None:
        if self.recorder.hints.once(message):
            self.recorder.emit(Alert(kind="inexact_resume", message=message))

    def call_off(self) -> None:
        """The steps after a signal would not be undone by a restore, so they would prove nothing."""
        if self._steps_to_read == CHECKED_STEPS:
            self.steps_left = 0

    def train_on(self, signal: int, step_seconds: float, *, in_epoch: bool) -> None:
        """Follows the checkpoint that a signal asked for. It raises if no evidence is wanted."""
        wanted = (
            _MOST_STEPS if self.steps_left and in_epoch and self._loses_state() else self.steps_left
        )
        fitting = int(_STEP_SECONDS // max(step_seconds, 1e-3))

        def decide(reports: Any) -> tuple[int, int]:
            return max(each[0] for each in reports), min(each[1] for each in reports)

        wanted, fitting = self.ranks.agree("the last steps", (wanted, fitting), decide)
        self.steps_left, self._is_slow = min(wanted, fitting or 1, _MOST_STEPS), not fitting
        self.stopped_at = self.recorder.counter.value
        self.signals.received = self.signals.received or signal
        if not self.steps_left:
            self.end_if_stopping()
        self.check_verdict(ending=True)
        self.recorder.mute()
        self.signals.interrupt_in(_MOST_SECONDS)

    def end_if_stopping(self) -> None:
        if self.stopped_at is not None:
            raise Preempted(self.signals.received)
