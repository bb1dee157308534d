"""``best`` is the weights that were scored, although training moves on before the next boundary."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tracker._run.loop.policy import Decision
from tracker._run.loop.saving import Saving
from tracker.events import Role, Score
from tracker.plugin import Evaluation

_NOT_ON_ALL_RANKS = (
    "a sharded model was scored on some ranks only, and has changed since, so that score saves no "
    "best checkpoint; log the same score on every rank, or in a validation pass"
)


@dataclass
class Scored:
    """Owns a host copy of the weights with the best score since the previous boundary."""

    saving: Saving
    score: Score | None = None
    _objects: dict[str, Any] = field(default_factory=dict)
    _marks: dict[str, Any] = field(default_factory=dict)

    def offer(self, values: Mapping[str, float]) -> None:
        """Asks the callbacks whether the weights, which have just got these scores, are wanted."""
        saving = self.saving
        evaluation = Evaluation(
            values, saving.manager.kept, self.score, saving.recorder.watched.candidates_in(values)
        )
        saving.recorder.notify("on_score", evaluation)
        if evaluation.held and evaluation.held is not self.score:
            script = saving.script.state
            self.clear()
            self.score = evaluation.held.model_copy(update={"step": saving.recorder.counter.value})
            self._marks = script.marks_of(script.attached.with_weights())
            self._objects = script.copy_of(self._marks)

    def clear(self) -> None:
        self.score, self._objects, self._marks = None, {}, {}

    def files(self, decision: Decision) -> Iterator[tuple[Mapping[Role, Any], Score | None, Any]]:
        """Yields the roles, the score and the held objects of each file to save, on every rank."""
        keep, score = dict(decision.keep), decision.score
        if score and score.step is not None:
            own = self.score is not None and self.score.step == score.step
            now = self.saving.script.state.marks_of(self._marks) if own else {}
            held = {
                k: state for k, state in self._objects.items() if own and now[k] != self._marks[k]
            }
            changed, on_all = self.saving.ranks.agree(
                "the scored weights", (bool(held), own), _of_ranks
            )
            if score.step == self.saving.recorder.counter.value:
                score = score.model_copy(update={"step": None})
            if changed:
                best: dict[Role, Any] = {
                    role: keep.pop(role) for role in ("best", "candidate") if role in keep
                }
                if best and (on_all or not self.saving.manager.sharded):
                    yield best, score, held
                elif best:
                    self.saving.recorder.hints.once(_NOT_ON_ALL_RANKS)
                score = None
        if keep:
            yield keep, score, {}


def _of_ranks(reports: Any) -> tuple[bool, bool]:
    return reports[0][0], all(own for _, own in reports)
