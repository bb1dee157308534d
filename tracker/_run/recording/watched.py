"""The values that plugins decide by, such as the validation loss."""

from collections.abc import Iterable, Mapping

#: Plugins watch this name until the one that they asked for appears.
FALLBACK = "train/loss"


class WatchedValues:
    """Owns the watched names, and the latest value of each since the previous boundary."""

    def __init__(self) -> None:
        self.names = {"valid/loss"}
        self.latest: dict[str, float] = {}
        #: A watched name was logged, so a boundary is due. Its value may still be on a device.
        self.boundary_due = False

    def watch(self, names: Iterable[str]) -> None:
        self.names.update(names)

    def request_boundary(self) -> None:
        """Runs when a watched name is logged, which is at the same step in every rerun."""
        self.boundary_due = True

    def store(self, values: Mapping[str, float], *, in_pass: bool) -> None:
        """Keeps the call's values once they are known."""
        # Logged at every step of a pass, the fallback is a curve and not an evaluation.
        if not in_pass and FALLBACK in values:
            self.latest[FALLBACK] = values[FALLBACK]
        for name in self.names:
            if name in values:
                self.latest[name] = values[name]

    def cancel_boundary(self) -> None:
        self.boundary_due = False

    def clear(self) -> None:
        self.latest, self.boundary_due = {}, False
