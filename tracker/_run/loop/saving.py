"""Collecting what a checkpoint holds from the parts that own it, and putting objects back."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tracker._bus import Dispatcher
from tracker._checkpoints.contents import GRADIENTS
from tracker._checkpoints.manager import CheckpointManager, SaveRequest
from tracker._run.loop import rng
from tracker._run.loop.attached import Attached, restore_objects
from tracker._run.loop.exactness import Exactness
from tracker._run.loop.resume import Resume
from tracker._run.loop.state import BoundaryKind, LoopPosition, LoopState, SavedLoop
from tracker._run.recording.counter import StepCounter
from tracker._run.recording.recorder import Recorder
from tracker.events import Checkpoint, Role, Score


@dataclass(frozen=True)
class Saving:
    """It owns no state. It reads the other parts, and hands the result to the manager."""

    state: LoopState
    resume: Resume
    attached: Attached
    counter: StepCounter
    recorder: Recorder
    dispatcher: Dispatcher
    manager: CheckpointManager
    exactness: Exactness

    @property
    def has_objects(self) -> bool:
        return bool(self.attached.objects)

    def reserve_memory(self) -> None:
        """Runs at ``attach``, and again after the first step, when the optimizer has its state."""
        if self.has_objects and self.dispatcher.saves_checkpoints:
            self.manager.reserve(self._object_states)

    def save(
        self, kind: BoundaryKind, keep: Mapping[Role, int | None], score: Score | None, began: float
    ) -> None:
        """Takes a snapshot, which is then written in the background. Every rank calls it."""
        from tracker._checkpoints.codec import pack_copy

        loop = pack_copy(self._saved_loop(kind).to_dict(), "the loop")
        self.manager.wait()  # one snapshot at a time bounds the memory
        with self.recorder.lock:
            self.recorder.drain()
            request = SaveRequest(
                step=self.counter.value,
                epoch=self.state.epoch,
                keep=keep,
                score=score,
                position=self.recorder.writer.position,
                loop=loop,
                repeats=self.recorder.filter.saved(),
                plugins=self.dispatcher.states(pack_copy),
                began=began,
            )
        self.manager.save(
            request,
            partial(self._object_states, kind),
            self.recorder.writer,
            self.recorder.announce,
        )

    def restore(self, checkpoint: Checkpoint, names: Sequence[str]) -> None:
        """Serves ``boundary.restore``. Every rank calls it."""
        objects = {name: self.attached.objects[name] for name in names}
        restore_objects(self.manager.read(checkpoint)["objects"], objects)
        for item in objects.values():
            if hasattr(item, "zero_grad"):
                item.zero_grad()

    def _object_states(self, kind: BoundaryKind = "end") -> dict[str, object]:
        main = self.state.main_pass
        states = self.attached.states(training_data=main.source.data if main else None)
        if self.manager.sharded and kind != "end":
            states[GRADIENTS] = self.attached.gradients.pending(sharded=True)
        return states

    def _saved_loop(self, kind: BoundaryKind) -> SavedLoop:
        if target := self.resume.target:  # nothing was trained, so this is still the position
            return replace(target, kind="end") if target.kind == "epoch" else target
        state, main = self.state, self.state.main_pass
        epoch = state.open_epoch if kind == "step" else None
        place = LoopPosition(state.epochs_done, epoch is not None, state.passes_done)
        open_pass = main.saved() if main and not main.closed else None
        if main and kind == "end" and not (main.complete or state.main_pass_over):
            # `until`, a stop or a break ended it, so a longer run goes on within this same pass.
            place = place._replace(passes_done=place.passes_done - 1)
            open_pass = main.saved(sums=False)
        source = main.source.saved(mid_pass=bool(open_pass)) if main else self.resume.saved_source
        risks = []
        if kind != "end":  # by then the script may have undone its settings, as `fit` does
            risks = self.exactness.at_checkpoint(
                main.source if main else None, state.epochs_done + 1
            )
        generators, carried = self.resume.generators.saved()
        return SavedLoop(
            kind=kind,
            place=place,
            step=self.counter.value,
            counting=self.counter.source.value,
            epoch=state.epoch,
            stopped=state.stopped and kind != "end",
            uneven=state.uneven,
            open_pass=open_pass,
            last_pass=state.last_pass,
            source=source,
            gradients={} if kind == "end" else self.attached.gradients.pending(sharded=False),
            rng=rng.capture(),
            generators=generators,
            carried=carried,
            settings=self.attached.saved_settings(),
            stages=self.attached.saved_stages(),
            rates=dict(self.attached.rates.given),
            risks=risks,
            epoch_rng=epoch.rng if epoch else None,
            epoch_seconds=time.perf_counter() - epoch.began if epoch else 0.0,
            total_seconds=state.total_seconds,
            pass_numbers=self.resume.pass_numbers.saved(),
        )
