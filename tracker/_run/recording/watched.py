"""The values that plugins decide by, such as the validation loss."""

from collections.abc import Callable, Iterable, Mapping

from tracker._shared.direction import is_validation, validation_goals
from tracker.events import Goal, Score

#: Plugins watch this name until the one that they asked for, or any validation score, appears.
FALLBACK = "train/loss"


class WatchedValues:
    """Owns the watched names, and the latest value of each since the previous boundary."""

    def __init__(self, has_goal: Callable[[], bool]) -> None:
        self._has_goal = has_goal
        #: The validation scores that the run has, and those of them that could be its goal.
        self._scores: dict[str, None] = {}
        self._goals: list[Goal] = []
        #: The names whose latest value was a pass's mean that the script's own has replaced.
        self.withdrawn: set[str] = set()
        self.names = {"valid/loss"}
        self.latest: dict[str, float] = {}
        self._new: dict[str, float] = {}
        #: A watched name was logged, so a boundary is due. Its value may still be on a device.
        self.boundary_due = False

    def state_dict(self) -> list[str]:
        return list(self._scores)

    def load_state_dict(self, state: Iterable[str]) -> None:
        self.see(state, in_pass=False)

    def see(self, names: Iterable[str], *, in_pass: bool) -> None:
        """Watches the validation scores that could be the goal, as they appear."""
        if new := [n for n in names if n not in self._scores and is_validation(n, clear=in_pass)]:
            self._scores |= dict.fromkeys(new)
            self._goals = validation_goals(self._scores)
            self.watch(() if self._has_goal() else (goal.name for goal in self._goals))

    @property
    def default_goal(self) -> Goal:
        return self._goals[0] if len(self._goals) == 1 else Goal(name="valid/loss", mode="min")

    def candidates_in(self, values: Mapping[str, float]) -> list[Score]:
        goals = self._goals if len(self._goals) > 1 and not self._has_goal() else ()
        return [
            Score(name=g.name, mode=g.mode, value=values[g.name]) for g in goals if g.name in values
        ]

    def watch(self, names: Iterable[str]) -> None:
        self.names.update(names)

    def store(self, values: Mapping[str, float], *, in_pass: bool) -> None:
        """Keeps the call's values once they are known."""
        # Logged at every step of a pass, the fallback is a curve and not an evaluation.
        if self._goals and FALLBACK not in self.names:
            self.latest.pop(FALLBACK, None)
        elif not in_pass and FALLBACK in values:
            self.latest[FALLBACK] = values[FALLBACK]
        for name in self.names:
            if name in values:
                self.latest[name] = self._new[name] = values[name]

    def take_new(self) -> dict[str, float]:
        new, self._new, self.withdrawn = self._new, {}, set()
        return new

    def cancel_boundary(self) -> None:
        self.boundary_due = False

    def clear(self) -> None:
        self.latest, self._new, self.boundary_due = {}, {}, False
