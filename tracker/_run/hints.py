"""Warnings about code that is allowed, but unlikely to do what its author meant. Each comes once."""

from collections.abc import Mapping
from typing import Any

from tracker._core.text import warn
from tracker._run.gradients import is_optimizer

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

    def _say(self, message: str) -> None:
        if message not in self._given and not self._silent:
            self._given.add(message)
            warn(message)

    def phase(self, phase: str, goal: str) -> None:
        if _MEANT.get(phase) == "train":
            self._say(f"the phase {phase!r} does not advance the step; only 'train' does")
        elif phase in _MEANT and goal == "valid/loss":
            self._say(
                f"checkpoints and early stop watch valid/loss, which the phase {phase!r} does not "
                f"record; call it 'valid', or use run.set_goal('{phase}/loss')"
            )

    def no_epochs_left(self, n: int, done: int) -> None:
        self._say(f"run.epochs({n}) is empty: n is the run's total, and {done} epochs are done")

    def own_counter(self) -> None:
        self._say(
            "step= is behind the step that the run resumed at; a counter of your own starts again "
            "unless it is attached, so leave step= out or use run.step"
        )

    def rates_restored(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
        for name in before:
            if before[name] != after[name]:
                self._say(
                    f"the config has changed, but the checkpoint put {name!r} back to the learning "
                    f"rate {after[name][0]:g}; to change it, set param_groups inside the step"
                )

    def failed_after_empty_pass(self) -> None:
        self._say(
            "the resume skipped a training pass that was done, so lists and variables that its body "
            "fills were empty; take its means from run.last_pass, or attach what must be kept"
        )
