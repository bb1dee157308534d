"""One pass over data: its timers and sums, and its result over all ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypedDict

from tracker._run.loop.source import Source
from tracker._run.recording.recorder import PassScope
from tracker._run.recording.sums import SavedSums, Sums
from tracker.events import PassEnd, RankTime
from tracker.plugin import Progress


class SavedPass(TypedDict):
    steps: int
    seconds: float
    data_seconds: float
    sums: SavedSums | None


@dataclass(eq=False, slots=True)
class Pass:
    """Owns the progress and timers of one ``run.steps`` call."""

    progress: Progress
    source: Source
    scope: PassScope
    #: Counts the passes that all ranks make, so it names the same pass on each. None for any other.
    serial: int | None
    began: float = field(default_factory=perf_counter)
    #: When the current step began, moved on by the length of any nested pass. None between steps.
    step_began: float | None = None
    #: Its for-loop is over. It closes, recording its means, at the next call that may communicate.
    left: bool = False
    closed: bool = False
    #: It reached the end of its data or its ``limit``, so a longer run has nothing to add to it.
    complete: bool = False

    @property
    def training(self) -> bool:
        return self.scope.training

    def end_step(self) -> None:
        if self.step_began is not None:
            progress = self.progress
            progress.steps += 1
            progress.step_seconds = perf_counter() - self.step_began
            progress.seconds += progress.step_seconds
            progress.data_seconds += progress.step_data_seconds
            self.step_began = None

    def saved(self, *, sums: bool = True) -> SavedPass:
        return {
            "steps": self.progress.steps,
            "seconds": self.progress.seconds,
            "data_seconds": self.progress.data_seconds,
            "sums": self.scope.sums.saved() if sums else None,
        }


def restore_progress(progress: Progress, saved: SavedPass) -> None:
    progress.steps = progress.skipped = saved["steps"]
    progress.seconds, progress.data_seconds = saved["seconds"], saved["data_seconds"]


def with_merged_sums(loops: Sequence[dict[str, Any]], rank: int, size: int) -> dict[str, Any]:
    """On another number of ranks, ranks borrow a saved loop, but no sum is lost or repeated."""
    own = loops[rank % len(loops)]
    if len(loops) == size or own["open_pass"] is None:
        return own
    sums = Sums.merged(each["open_pass"]["sums"] for each in loops[rank::size] if each["open_pass"])
    return own | {"open_pass": own["open_pass"] | {"sums": sums.saved()}}


def combine(phase: str, epoch: int, reports: Sequence[tuple[int, SavedPass]]) -> PassEnd:
    """Builds the end of a pass from each rank's step and its part of the pass."""
    totals = Sums.merged(part["sums"] for _, part in reports).totals()
    ranks = [RankTime.model_validate(part) for _, part in reports]
    return PassEnd(
        step=max(step for step, _ in reports),
        phase=phase,
        epoch=epoch,
        steps=max(rank.steps for rank in ranks),
        seconds=ranks[0].seconds,
        data_seconds=ranks[0].data_seconds,
        means={name: total / weight for name, (total, weight) in totals.items() if weight},
        weights={name: weight for name, (_, weight) in totals.items()},
        ranks=ranks if len(ranks) > 1 else [],
    )
