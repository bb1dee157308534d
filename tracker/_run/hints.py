"""Warnings that come once a run: mostly of code that is allowed, but unlikely to be what was meant."""

from collections.abc import Mapping
from typing import Any

from tracker._run.gradients import is_optimizer
from tracker._shared.text import warn

_MEANT = {"training": "train", "Train": "train", "val": "valid", "validation": "valid"}


def rates(objects: Mapping[str, Any]) -> dict[str, list[float]]:
    return {
        name: [float(group.get("initial_lr", group.get("lr") or 0)) for group in item.param_groups]
        for name, item in objects.items()
        if is_optimizer(item)
    }


class Hints:
    def __init__(self, rank: int) -> None:
        self._given: set[str] = set()
        self._silent = rank != 0

    def once(self, message: str, about: str = "") -> bool:
        """Warns, unless it has of this or about the same thing. Returns whether it is new."""
        if (about or message) in self._given:
            return False
        self._given.add(about or message)
        if not self._silent:
            warn(message)
        return True

    def phase(self, phase: str, goal: str) -> None:
        if _MEANT.get(phase) == "train":
            self.once(f"the phase {phase!r} does not advance the step; only 'train' does")
        elif phase in _MEANT and goal == "valid/loss":
            self.once(
                f"checkpoints and early stop watch valid/loss, which the phase {phase!r} does not "
                f"record; call it 'valid', or use run.set_goal('{phase}/loss')"
            )

    def names(self, values: Mapping[str, Any]) -> None:
        if "commit" in values:
            self.once(
                "run.log has no commit option, so that was recorded as a metric; "
                "to put several calls at one step, give them the same step="
            )

    def no_epochs_left(self, n: int, done: int) -> None:
        self.once(f"run.epochs({n}) is empty: n is the run's total, and {done} epochs are done")

    def own_counter(self) -> None:
        self.once(
            "step= is behind the step that the run resumed at; a counter of your own starts again "
            "unless it is attached, so leave step= out or use run.step"
        )

    def rates_restored(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
        for name in before:
            if before[name] != after[name]:
                self.once(
                    f"the config has changed, but the checkpoint put {name!r} back to the learning "
                    f"rate {after[name][0]:g}; to change it, set param_groups inside the step"
                )

    def failed_after_empty_pass(self) -> None:
        self.once(
            "the resume skipped a training pass that was done, so lists and variables that its body "
            "fills were empty; take its means from run.last_pass, or attach what must be kept"
        )
