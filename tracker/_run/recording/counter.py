"""The run's step. It is kept here and nowhere else."""

from enum import Enum


class StepSource(Enum):
    """What moves the step. Checkpoints store it as two flags: calls count, and passes do."""

    #: Each ``run.log`` call outside a pass is one step.
    CALLS = (True, False)
    #: The script gives ``step=``, and the step is the highest one so far.
    ARGUMENT = (False, False)
    #: Training passes advance the step, and nothing else does.
    PASSES = (False, True)


_CALLS = StepSource.CALLS  # looking an enum member up takes a hundredth of a `run.log` call


class StepCounter:
    """Owns the current step and its source. The source only ever moves down the list above."""

    def __init__(self, start: int, loops_start: int, source: StepSource = StepSource.CALLS) -> None:
        """The first training pass counts on from ``loops_start``, whatever was logged before it."""
        self.value = self._start = start
        self.source = source
        self._loops_start = loops_start

    def for_call(self, given: int | None, in_pass: bool) -> int:
        """Returns the step of a ``run.log`` call whose ``step=`` argument was ``given``."""
        if given is None:
            if not in_pass and self.source is _CALLS:
                self.value += 1
            return self.value
        if self.source is not StepSource.PASSES:
            unused = self.source is StepSource.CALLS and self.value == self._start
            self.value = max(self._loops_start if unused else self.value, given)
            self.source = StepSource.ARGUMENT
        return given

    def state_dict(self) -> tuple[bool, bool]:
        return self.source.value

    def load_state_dict(self, state: tuple[bool, bool]) -> None:
        self.source = StepSource(tuple(state))

    def begin_epochs(self) -> None:
        if self.source is StepSource.CALLS and self.value == self._start:
            self.value = self._start = self._loops_start

    def begin_pass(self, training: bool) -> None:
        """A training pass takes the step over. A script that counts calls keeps it in other passes."""
        if self.source is StepSource.PASSES:
            return
        if training:
            self.value, self.source = self._loops_start, StepSource.PASSES
        elif self.value == self._start:
            self.source = StepSource.ARGUMENT

    def advance(self) -> None:
        self.value += 1

    def move_to(self, step: int) -> None:
        """Takes the step from a checkpoint, or from the rank that has made the most steps."""
        self.value = step

    def start_loops_after(self, step: int) -> None:
        """Serves ``run.epochs(first_step=...)``."""
        self.value = self._start = self._loops_start = step
