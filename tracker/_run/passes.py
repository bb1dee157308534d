"""One pass over data: its running means and times, and summing them across ranks."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from tracker._run.sums import Sums
from tracker.events import PassEnd, RankTime
from tracker.plugin import Progress


@dataclass(eq=False, slots=True)
class Pass:
    progress: Progress
    training: bool
    #: All ranks make it. ``serial`` counts such passes, so it is the same on each.
    shared: bool
    serial: int
    outer: "Pass | None"
    thread: int = field(default_factory=threading.get_ident)
    sums: Sums = field(default_factory=Sums)
    began: float = field(default_factory=perf_counter)
    #: When the current step began, moved on by the length of any nested pass; None between steps.
    step_began: float | None = None
    #: Its loop is over. It closes, recording its means, at the next call that may communicate.
    left: bool = False
    closed: bool = False

    def end_step(self) -> None:
        if self.step_began is not None:
            progress = self.progress
            progress.steps += 1
            progress.step_seconds = perf_counter() - self.step_began
            progress.seconds += progress.step_seconds
            progress.data_seconds += progress.step_data_seconds
            self.step_began = None

    def state(self) -> dict[str, Any]:
        return {
            "steps": self.progress.steps,
            "seconds": self.progress.seconds,
            "data_seconds": self.progress.data_seconds,
            "sums": self.sums.state(),
        }

    def load(self, state: Mapping[str, Any]) -> None:
        self.progress.steps = self.progress.skipped = state["steps"]
        self.progress.seconds = state["seconds"]
        self.progress.data_seconds = state["data_seconds"]
        self.sums = Sums(state["sums"])


def summarise(phase: str, epoch: int, states: Sequence[Mapping[str, Any]]) -> PassEnd:
    """The end of a pass, from each rank's ``Pass.state`` and its ``step``."""
    sums: dict[str, float] = {}
    weights: dict[str, float] = {}
    for state in states:
        for name, (total, weight) in Sums(state["sums"]).totals().items():
            sums[name] = sums.get(name, 0.0) + total
            weights[name] = weights.get(name, 0.0) + weight
    ranks = [RankTime.model_validate(state) for state in states]
    return PassEnd(
        step=max(state["step"] for state in states),
        phase=phase,
        epoch=epoch,
        steps=max(rank.steps for rank in ranks),
        seconds=ranks[0].seconds,
        data_seconds=ranks[0].data_seconds,
        means={name: sums[name] / weights[name] for name in sums if weights[name]},
        weights=weights,
        ranks=ranks if len(ranks) > 1 else [],
    )
