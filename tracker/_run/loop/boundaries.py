"""Boundaries: where the loop waits for pending values, and all ranks stop or save together."""

import signal
import sys
from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import Any

from tracker._run.loop import policy
from tracker._run.loop.evidence import Evidence
from tracker._run.loop.policy import Decision, Requests, Verdict
from tracker._run.loop.scored import Scored
from tracker._run.loop.stages import Stages
from tracker._run.loop.state import BoundaryKind
from tracker.errors import CheckpointError
from tracker.plugin import Boundary

_LABELS = {
    "step": "the start of a training pass",
    "epoch": "the end of an epoch",
    "end": "the end of training",
}


class Boundaries:
    """Owns the requests to stop or save, this rank's unsent reports, and when boundaries are due."""

    def __init__(self, every: int, stages: Stages, evidence: Evidence) -> None:
        self.stop_requested = False
        self._save_requested = self._urgent = False
        self._at_start = False
        #: ``tracker save`` has asked. Another thread sets it, which must not wait for a lock.
        self.save_asked_from_outside = False
        self._reports: list[dict[str, Any]] = []
        self._intervals = [every]
        self._poll_serial = self._poll_at = 0
        self.saving = saving = stages.saving
        self._state, self._recorder, self._ranks = saving.state, saving.recorder, saving.ranks
        self._manager, self._signals = saving.manager, evidence.signals
        self._stages, self._evidence, self._scored = stages, evidence, Scored(saving)
        self._recorder.on_watched = self._on_watched

    def _on_watched(self) -> None:
        """A score may be on a device, and the weights must be held before they change."""
        if self.saving.script.is_saved and self._recorder.has_listener("on_score"):
            self._recorder.drain()
            if self._scored.score and self._scored.score.name in self._recorder.watched.withdrawn:
                self._scored.clear()
            if values := self._recorder.watched.take_new():
                self._scored.offer(values)

    def add_interval(self, steps: int) -> None:
        self._intervals.append(steps)

    def add_one_at_start(self) -> None:
        self._at_start = True

    def request(self, *, stop: bool = False, save: bool = False) -> None:
        with self._recorder.lock:
            self.stop_requested |= stop
            self._save_requested |= save
            # A request that a late value prompted waits for a routine boundary. Otherwise its
            # step would vary from one run to the next.
            self._urgent |= not self._recorder.delivering_late

    def is_due(self, step: int | None) -> bool:
        """Whether a boundary follows ``step``, or with None precedes a pass. All ranks agree."""
        routine = self._at_start if step is None else policy.is_routine(step, self._intervals)
        if routine or self._state.pass_closed:
            return True
        return self._ranks.size == 1 and bool(
            self._urgent
            or self.save_asked_from_outside
            or self._recorder.watched.boundary_due
            or self._signals.received
            or self._manager.error
        )

    def poll(self, serial: int, step: int, step_seconds: float) -> bool:
        """Across ranks, asks every few seconds whether a signal or ``tracker save`` has come.

        Slow steps could put the next routine boundary beyond a launcher's grace period. The steps at
        which this happens depend on the clock, so it never looks at other requests.
        """
        if self._poll_serial == serial and step < self._poll_at:
            return False

        def answer(wanted: Sequence[bool]) -> tuple[bool, int]:
            return any(wanted), step + policy.steps_between_polls(step_seconds)

        wanted = bool(self._signals.received) or self.save_asked_from_outside
        due, self._poll_at = self._ranks.agree_in_pass(
            serial, f"the poll at step {step}", wanted, answer, attach=False
        ) or (False, sys.maxsize)
        self._poll_serial = serial
        return due

    def run(self, kind: BoundaryKind, within: tuple[int, int] | None = None) -> None:
        """Decides and acts. In the middle of a pass, ``within`` is its serial and the step."""
        if self._evidence.stopped_at is not None:
            self._state.pass_closed = False
            return
        with self._recorder.position.saving():
            self._run(kind, within)

    def _run(self, kind: BoundaryKind, within: tuple[int, int] | None) -> None:
        self._recorder.drain()
        self._recorder.write_means()
        self._evidence.check_verdict()
        began, self._at_start = perf_counter(), False
        report: dict[str, Any] = {}
        self._recorder.notify("on_report", kind, report)
        self._reports += [report | {"rank": self._ranks.rank}] if report else []
        if isinstance(decision := self._agree(kind, within), CheckpointError):
            raise decision
        self._state.record_boundary(kind, stop=bool(decision and decision.stop))
        if decision is None:
            return
        self._recorder.watched.clear()
        self._reports = []
        if decision.restore:
            self.saving.restore(*decision.restore)
            for item in map(self.saving.script.objects.get, decision.restore[1]):
                getattr(item, "zero_grad", lambda: None)()
            self._evidence.call_off()
        self._stages.save_if_due()
        for keep, score, held in self._scored.files(decision):
            self.saving.save(keep, score, began, decision.candidates, held=held)
            self._evidence.begin()
            self._warn_of_unsaved()
        self._scored.clear()
        if decision.signal:
            # torchrun ends the job as soon as one rank exits, so they all wait for the file.
            self._manager.wait_on_all_ranks("the last checkpoint")
            if decision.signal == signal.SIGINT or decision.stop or not decision.keep:
                self._evidence.steps_left = 0
            main = self._state.main_pass
            seconds, in_epoch = (
                main.progress.step_seconds if main else 0.0,
                bool(self._state.open_epoch),
            )
            self._evidence.train_on(decision.signal, seconds, in_epoch=in_epoch)

    def save_stage(self, kind: BoundaryKind) -> None:
        self._state.boundary = kind
        with self._recorder.position.saving():
            if self._stages.save_if_due():
                self._evidence.begin()

    def _warn_of_unsaved(self) -> None:
        variables = self.saving.script.state.variables
        for name in variables.over_the_limit():
            self._recorder.hints.too_large(name)
        for name in sorted(variables.unmatched) if self._state.boundary == "end" else ():
            self._recorder.hints.once(
                f"transient names {name!r}, but the script has no such variable"
            )

    def _agree(
        self, kind: BoundaryKind, within: tuple[int, int] | None
    ) -> Decision | CheckpointError | None:
        """Returns None if another rank has run out of data, so that the pass's end must decide."""

        def ask_callbacks(requests: Sequence[Requests], requested: bool) -> Verdict:
            values, kept = self._recorder.watched.latest, self._manager.kept
            reports = [report for each in requests for report in each.reports]
            boundary = Boundary(kind, values, requested, kept, reports, self._scored.score)
            boundary.candidates = self._recorder.watched.candidates_in(values)
            self._recorder.notify("on_boundary", boundary)
            return Verdict(
                self.stop_requested,
                boundary._keep,
                boundary._score,
                boundary._restore,
                boundary._candidates,
            )

        def decide(requests: Sequence[Requests]) -> Decision | CheckpointError:
            self._recorder.write_other_ranks()
            ask = partial(ask_callbacks, requests)
            decision = policy.decide(kind, requests, ask, bool(self.saving.script.objects))
            try:
                if decision.keep or self._manager.error:
                    self._manager.wait()
            except CheckpointError as error:
                return error  # every rank raises it, so that none is left in a collective
            return decision

        with self._recorder.lock:
            if self.save_asked_from_outside:
                self._save_requested, self.save_asked_from_outside = True, False
            own = Requests(
                self.stop_requested, self._save_requested, self._signals.received, self._reports
            )
            self._save_requested = self._urgent = False
        if within is None:
            return self._ranks.agree(_LABELS[kind], own, decide)
        decision = self._ranks.agree_in_pass(within[0], f"step {within[1]}", own, decide)
        self._save_requested |= decision is None and own.save
        return decision
