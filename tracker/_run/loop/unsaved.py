"""Finding state that training depends on and a checkpoint does not hold.

The script's variables are compared with what they were when the loops began, and when the training
pass began. Only a change that has been seen counts, so that a script which is exact gets no warning.
"""

import itertools
from collections.abc import Iterable

from tracker._run.loop.marks import Mark, change_of, script_marks
from tracker._run.loop.variables import script_frames

_ATTACH = "pass it to run.attach"
_WRAP = "keep it in an attached object that has state_dict and load_state_dict"
#: For each kind of state, what was seen and what to do about it.
_MESSAGES = {
    "object": f"changes during training and is not attached; {_ATTACH}",
    "random": f"is a random generator of your own; use the global ones, or {_WRAP}",
    "iterator": "is an iterator that would start again; give the data to run.steps instead",
    "order": "is reordered from epoch to epoch; shuffle a fresh copy, or use a DataLoader",
    "buffer": f"collects samples that a resume would lose; {_WRAP}",
    "counter": "counts steps and would start again; use run.step",
    "position": f"keeps a position in the data; {_WRAP}",
    "carried": f"is carried from step to step; {_WRAP}",
}


class UnsavedState:
    """Owns the earlier marks of the script's variables, and the risks that have been found."""

    def __init__(self) -> None:
        #: Each says why a resume may not be exact, and what to do.
        self.risks: dict[str, None] = {}
        self._before_loops: dict[str, tuple[Mark, int]] = {}
        self._before_pass: dict[str, Mark] = {}
        self._passes = 0

    def add(self, risk: str) -> None:
        self.risks[risk] = None

    def begin_loops(self, step: int, saved: Iterable[object]) -> None:
        """``saved`` are the objects whose state a checkpoint holds."""
        for name, mark in script_marks(saved).items():
            earlier = self._before_loops.get(name)
            if earlier is None or earlier[0].identity != mark.identity or mark.kind == "number":
                self._before_loops[name] = (mark, step)

    def wants_pass(self) -> bool:
        """Looking takes a millisecond, so passes are sampled: the 1st, 2nd, 4th, 8th and so on."""
        self._passes += 1
        self._before_pass = {}
        return self._passes.bit_count() == 1

    def begin_pass(self, saved: Iterable[object], data: object) -> None:
        self._before_pass = script_marks([*saved, data])  # a resume replays the data of this pass

    def end_pass(self, step: int, saved: Iterable[object], data: object) -> None:
        if self._before_pass:
            self.check(step, saved, data)
            self._before_pass = {}

    def check(self, step: int, saved: Iterable[object], data: object) -> None:
        for name, now in script_marks(saved).items():
            before, since = self._before_loops.get(name, (None, step))
            kinds = [change_of(before, now, step - since)] if before else []
            if (before := self._before_pass.get(name)) and now.kind != "number":
                # Within a pass, a new object with the same items is only the next batch.
                another_batch = before.kind == "order" and before.identity != now.identity
                kinds.append(None if another_batch else change_of(before, now, 0))
            if (kind := next(filter(None, kinds), None)) and (
                now.identity != id(data) or kind == "order"
            ):
                self.add(f"{name!r} {_MESSAGES[kind]}")

    def check_accumulation(self) -> None:
        """For a loop whose optimizer does not run at every step."""
        names = {
            name for frame in itertools.islice(script_frames(), 1) for name in frame.f_code.co_names
        }
        if "enumerate" in names and "batch" not in names:
            self.add(
                "enumerate starts again on a resume, so count accumulated batches with run.batch"
            )
