"""Finds the passes over the training data, from which the page tells a step's batch."""

from typing import Any

from tracker.events import Checkpoint, EpochEnd, Event, Horizon, PassEnd, Start


class Passes:
    """A pass takes the steps up to its end, one for each batch. Other steps have no known batch."""

    def __init__(self) -> None:
        self.ended: list[dict[str, Any]] = []
        self._last_step = 0
        self._epochs_done = 0
        self._horizon: Horizon | None = None
        #: Other libraries' trainers give a horizon too, but never epochs, passes or checkpoints.
        self._has_own_loop = False
        self._is_unbroken = True

    def apply(self, event: Event) -> None:
        if isinstance(event, Horizon):
            self._horizon = event
            self._has_own_loop |= event.epochs is not None
        elif isinstance(event, Checkpoint):
            self._has_own_loop = True
        elif isinstance(event, Start):
            self._is_unbroken &= event.from_step is None
        elif isinstance(event, EpochEnd):
            self._epochs_done = event.epoch
        elif isinstance(event, PassEnd) and event.phase == "train":
            self._has_own_loop = True
            after = event.step - event.steps
            self._is_unbroken &= after == self._last_step
            if after >= self._last_step:  # or else it had another pass inside it
                self.ended.append({"after": after, "steps": event.steps, "epoch": event.epoch})
            self._last_step = event.step

    def open(self) -> list[dict[str, Any]]:
        """Returns the pass that has not ended, if the passes have been all that moved the step."""
        if not (self._horizon and self._has_own_loop and self._is_unbroken):
            return []
        epoch = 0 if self._horizon.epochs is None else self._epochs_done + 1
        return [{"after": self._last_step, "steps": None, "epoch": epoch}]
