"""A pass's means never join a curve that the script logs itself.

A name's first mean waits until the next boundary or training pass. If the script has logged that name
by then, the curve is the script's. Otherwise it is the means'.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tracker._shared.resume_policy import EVALUATION
from tracker.events import Event, Metrics

_SUFFIX = "_mean"


class MeanCurves:
    """Owns the names of the script's curves and of the means', and the events that wait."""

    def __init__(self, write: Callable[[Event], object], warn: Callable[[str], object]) -> None:
        self._write, self._warn = write, warn
        self._scripts: set[str] = set()
        self._saved_scripts: list[str] = []
        self._means: set[str] = set()
        self._undecided: set[str] = set()
        self._waiting: list[Event] = []
        self._holds = self._in_loops = False

    def state_dict(self) -> dict[str, list[str]]:
        return {
            "script": [name for name in self._scripts if "/" in name],
            "means": list(self._means),
        }

    def load_state_dict(self, state: Mapping[str, list[str]]) -> None:
        self._saved_scripts, self._means = state["script"], set(state["means"])

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting or self._undecided)

    def of_script(self, values: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
        """Returns a call's values by their recorded names, and the names that it took from means."""
        taken = self._undecided & values.keys()
        self._undecided -= taken
        self._scripts.update(values.keys() - self._means)
        if not self._in_loops:  # it is a score from before training, or one that is added later
            return values, taken
        for name in self._means & values.keys():
            self._warn(
                f"{name!r} has the means of a pass, so your own value is {EVALUATION + name!r}"
            )
        return {EVALUATION + k if k in self._means else k: v for k, v in values.items()}, taken

    def begin_loops(self) -> None:
        """A score from before training is the first point of the curve that the means go on with."""
        self._scripts, self._in_loops = set(self._saved_scripts), True

    @contextmanager
    def of_pass(self, phase: str, means: Mapping[str, float]) -> Iterator[dict[str, float]]:
        """Gives the means by their recorded names. Record them and the pass's end in this block."""
        named: dict[str, float] = {}
        for name in sorted(means, key=lambda name: name.startswith(f"{phase}/")):
            full = f"{phase}/" + name.removeprefix(f"{phase}/")
            full += _SUFFIX if full in self._scripts else ""
            named[f"{phase}/{name}" if full in named else full] = means[name]
        self._undecided |= named.keys() - self._means
        self._holds = bool(self._undecided or self._waiting)
        try:
            yield named
        finally:
            self._holds = False

    def write(self, event: Event) -> None:
        if self._holds and not event._persistent:
            self._waiting.append(event)
        else:
            self._write(event)

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._means, self._undecided = self._means | self._undecided, set()
        for event in waiting:
            if isinstance(event, Metrics):
                values = {k + _SUFFIX * (k in self._scripts): v for k, v in event.values.items()}
                event = event.model_copy(update={"values": values})
            self._write(event)
