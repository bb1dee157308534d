"""Warnings that come once a run, mostly about code that is allowed but probably a mistake."""

from collections.abc import Mapping
from typing import Any

from tracker._shared.text import warn


class Hints:
    """Owns the set of warnings that were given. Only rank 0 prints them."""

    def __init__(self, rank: int) -> None:
        self._given: set[str] = set()
        self._silent = rank != 0

    def once(self, message: str, topic: str = "") -> bool:
        """Warns unless this message or topic has come before, and returns whether it was new."""
        if (topic or message) in self._given:
            return False
        self._given.add(topic or message)
        if not self._silent:
            warn(message)
        return True

    def phase(self, phase: str) -> None:
        if phase in ("training", "Train"):
            self.once(f"the phase {phase!r} does not advance the step; only 'train' does")

    def names(self, values: Mapping[str, Any]) -> None:
        if "commit" in values:
            self.once(
                "run.log has no commit option, so that was recorded as a metric; "
                "to put several calls at one step, give them the same step="
            )

    def no_epochs_left(self, n: int, done: int) -> None:
        self.once(f"run.epochs({n}) is empty: n is the run's total, and {done} epochs are done")

    def uneven_streams(self) -> None:
        self.once(
            "one rank's stream ended first, so the training pass left out the rest of the others'; "
            "to use it all, make the stream's files about equally long"
        )

    def too_large(self, name: str) -> None:
        self.once(
            f"{name!r} is not saved, since checkpoints hold at most 1 GiB of variables; attach it, "
            "or name it in tracker.start(transient=[...]) if a resume does not need it"
        )

    def missing_variable(self) -> None:
        self.once(
            "a resume restores a variable that is first set inside a pass only if it is small and "
            "can be saved; set it before the pass, if only to None"
        )

    def failed_after_empty_pass(self) -> None:
        self.once(
            "the resume skipped a training pass that was done, so the variables that its body sets "
            "were not as it had left them; loop with run.epochs, or use run.last_pass for its means"
        )
