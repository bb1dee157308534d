"""Decision points: where the loop waits for pending values and all ranks stop or save together."""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tracker._checkpoints.saver import Saver
from tracker._run.attached import Attached
from tracker._run.ranks import Ranks
from tracker._run.recorder import Recorder
from tracker._run.signals import Listener
from tracker.events import Checkpoint
from tracker.plugin import Boundary

if TYPE_CHECKING:
    from tracker._run.loop import Loop
    from tracker._run.run import Run

Kind = Literal["step", "epoch", "end"]


class _Wishes(NamedTuple):
    stop: bool
    save: bool
    signal: int


class Decisions:
    def __init__(
        self,
        run: "Run",
        recorder: Recorder,
        ranks: Ranks,
        attached: Attached,
        saver: Saver,
        listener: Listener,
        every: int,
        preempt: Callable[[int], None],
    ) -> None:
        #: Decided: the loops are to end.
        self.stopped = False
        #: A pass that all ranks made has closed since the last decision.
        self.pass_closed = False
        self.intervals = [every]
        self._run = run
        self._recorder = recorder
        self._ranks = ranks
        self._attached = attached
        self._saver = saver
        self._listener = listener
        self._preempt = preempt
        self.stop_requested = self._save = self._urgent = False

    def request(self, *, stop: bool = False, save: bool = False) -> None:
        with self._recorder.lock:
            self.stop_requested |= stop
            self._save |= save
            # What a late value prompts waits for a fixed point, or the step would vary by run.
            self._urgent |= not self._recorder.late

    def expect_saves(self, loop: "Loop") -> None:
        """Called at ``attach``, and after the first step, when the optimizer has made its state."""
        has_checkpointer = self._recorder.callbacks.has_essential
        if self._ranks.rank == 0 and has_checkpointer and self._attached.objects:
            self._saver.reserve(self._attached.states(but=loop.training_data))

    def due(self, step: int | None) -> bool:
        """Whether to decide after ``step``, or before a pass. The same on every rank."""
        if self.pass_closed:
            return True
        if step is not None:
            for interval in self.intervals:
                if step % interval == 0:
                    return True
        if self._ranks.size > 1:
            return False
        return bool(
            self._urgent or self._recorder.evaluated or self._listener.received or self._saver.error
        )

    def decide(self, loop: "Loop", kind: Kind, serial: int | None = None) -> None:
        """``serial`` is the pass that we are in the middle of."""
        self._recorder.drain()
        self.pass_closed = False
        if self._saver.error:
            self._saver.wait()
        boundaries: list[Boundary] = []

        def judge(wishes: Sequence[_Wishes]) -> _Wishes:
            signal = 0 if kind == "end" else max(wish.signal for wish in wishes)
            boundaries.append(
                self._ask_callbacks(kind, bool(signal) or any(w.save for w in wishes))
            )
            save = bool(boundaries[0]._keep and self._attached.objects)
            return _Wishes(self.stop_requested or any(wish.stop for wish in wishes), save, signal)

        with self._recorder.lock:
            mine = _Wishes(self.stop_requested, self._save, self._listener.received)
            self._save = self._urgent = False
        if serial is None:
            places = {"step": "the start of a training pass", "epoch": "the end of an epoch"}
            verdict = self._ranks.meet(places.get(kind, "the end of training"), mine, judge)
        elif not (
            verdict := self._ranks.meet_during(serial, f"step {self._recorder.step}", mine, judge)  # type: ignore[assignment]
        ):
            self._save |= mine.save  # a rank has run out of data: this waits for the pass's end
            return
        self._recorder.evaluated = False
        self._recorder.evaluations = {}
        self.stopped |= verdict.stop
        if verdict.save:
            from tracker._checkpoints.codec import pack

            place = pack(loop.state(kind), lambda tensor: tensor.detach().cpu().clone(), "the loop")
            self._ranks.meet(
                "a checkpoint", place, lambda places: self._checkpoint(loop, boundaries[0], places)
            )
        if verdict.signal:
            # torchrun ends the job as soon as one rank exits, so all wait for the file.
            self._ranks.meet("the last checkpoint", None, lambda _: self._saver.wait())
            self._preempt(verdict.signal)

    def _ask_callbacks(self, kind: Kind, requested: bool) -> Boundary:
        with self._recorder.lock:
            boundary = Boundary(kind, self._recorder.evaluations, requested, self._saver.kept)
            self._recorder.callbacks.call("on_boundary", self._run, boundary)
        return boundary

    def _checkpoint(self, loop: "Loop", boundary: Boundary, places: Sequence[Any]) -> None:
        from tracker._checkpoints.codec import pack

        recorder = self._recorder
        self._saver.wait()  # one snapshot at a time bounds the memory
        with recorder.lock:
            recorder.drain()
            position = recorder.writer.position
            extra = {
                "ranks": list(places),
                "repeats": recorder.repeats.state(),
                "plugins": recorder.callbacks.states(
                    lambda state, name: pack(state, lambda t: t.detach().cpu().clone(), name)
                ),
            }
        roles, score = list(boundary._keep), boundary._score
        draft = Checkpoint(
            step=recorder.step,
            time=time.time(),
            path=self._saver.path_for(loop.epoch, recorder.step, score, "final" in roles),
            epoch=loop.epoch,
            roles=roles,
            score=score,
            position=position,
            size=0,
            sha256="",
        )
        objects = self._attached.states(but=loop.training_data)
        self._saver.save(draft, objects, extra, boundary._keep)
