"""Saying at a checkpoint, and not days later, that a resume from it may not be exact."""

from dataclasses import dataclass, field

from tracker._bus import Dispatcher
from tracker._run.hints import Hints
from tracker._run.loop.attached import Attached
from tracker._run.loop.generators import Generators
from tracker._run.loop.source import Source
from tracker._run.loop.unsaved import UnsavedState
from tracker._run.recording.counter import StepCounter
from tracker._run.recording.recorder import Recorder
from tracker.events import Alert


@dataclass
class Exactness:
    """Gathers the risks from the data, the attached objects and the script. It owns the last."""

    attached: Attached
    generators: Generators
    counter: StepCounter
    recorder: Recorder
    dispatcher: Dispatcher
    hints: Hints

    _unsaved: UnsavedState = field(default_factory=UnsavedState)
    #: By phase, the loaders that start each pass afresh, so that a change in them does not matter.
    _evaluation_data: dict[str, object] = field(default_factory=dict)

    @property
    def _saving(self) -> bool:
        return bool(self.attached.objects) and self.dispatcher.saves_checkpoints

    def _saved(self, source: Source | None = None) -> list[object]:
        data = [source.data] if source and source.keeps_its_state else []
        objects = [*self.attached.objects.values(), *self.dispatcher.stateful]
        return [*objects, *self.generators.known, *data, *self._evaluation_data.values()]

    def begin_evaluation(self, phase: str, source: Source) -> None:
        if self._saving and source.is_resumable:
            self._evaluation_data[phase] = source.data

    def begin_loops(self) -> None:
        self.attached.look_at_settings(only_new=True)
        if self._saving:
            self._unsaved.begin_loops(self.counter.value, self._saved())

    def begin_pass(self, source: Source, *, in_epoch: bool) -> None:
        self.attached.look_at_settings(only_new=True)
        if self._saving and self._unsaved.wants_pass():
            if not in_epoch:
                self._unsaved.begin_loops(self.counter.value, self._saved(source))
            self._unsaved.begin_pass(self._saved(source), source.data)

    def end_pass(self, source: Source, *, in_epoch: bool) -> None:
        if self._saving:
            self._unsaved.end_pass(self.counter.value, self._saved(source), source.data)
            if not in_epoch:
                self.attached.look_at_settings()

    def end_epoch(self) -> None:
        if self._saving:
            self.attached.look_at_settings()

    def at_checkpoint(self, source: Source | None, next_epoch: int) -> list[str]:
        """Warns of each new risk, and returns those that a resume from this checkpoint must name."""
        self.attached.look_at_settings()
        self._unsaved.check(self.counter.value, self._saved(source), source and source.data)
        if self.attached.gradients.accumulated_by_hand:
            self._unsaved.check_accumulation()
        risks = [*self._unsaved.risks, *self.attached.risks(next_epoch)]
        # The data speaks for itself on a resume, where it knows more.
        for risk in filter(None, [*risks, source and source.risk()]):
            message = f"a resume may not be exact: {risk}"
            if self.hints.once(message):
                self.recorder.emit(Alert(kind="unsaved_state", message=message))
        return risks
