"""Where a rank is, in memory that it shares with its watchdog."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager

#: The file has the count of moves, the step and the place.
SIZE = 24
MOVES, STEP, PLACE = range(3)

NO_LOOPS, FIRST_STEP, TRAINING, EVALUATING, BETWEEN_PASSES, SAVING = range(6)
WORDS = (
    "outside the loops",
    "in the first step of a pass",
    "in a training step",
    "in an evaluation",
    "between passes",
    "saving or loading a checkpoint",
)


class Position:
    """Owns the shared cells. Without a file they are this process's alone."""

    def __init__(self, descriptor: int = -1) -> None:
        self.cells = memoryview(mmap.mmap(descriptor, SIZE)).cast("q")

    def move(self, step: int, place: int) -> None:
        cells = self.cells
        cells[STEP], cells[PLACE] = step, place
        cells[MOVES] += 1

    @contextmanager
    def saving(self) -> Iterator[None]:
        step, before = self.cells[STEP], self.cells[PLACE]
        self.move(step, SAVING)
        try:
            yield
        finally:
            self.move(step, before)
