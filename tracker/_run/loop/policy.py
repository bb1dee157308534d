"""When a boundary is due, and what it decides. These functions keep no state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tracker._run.loop.state import BoundaryKind
from tracker.events import Checkpoint, Role, Score

#: A checkpoint, and the names of the attached objects to load from it.
Restore = tuple[Checkpoint, tuple[str, ...]]


class Requests(NamedTuple):
    """What one rank has been asked to do since the previous boundary."""

    stop: bool = False
    save: bool = False
    #: The number of the signal that it received, or 0.
    signal: int = 0
    reports: Sequence[Mapping[str, Any]] = ()


class Verdict(NamedTuple):
    """What the callbacks want: to stop, and how many checkpoints of each role to keep."""

    stop: bool
    keep: Mapping[Role, int | None]
    score: Score | None
    restore: Restore | None = None
    candidates: Sequence[Score] = ()


class Decision(NamedTuple):
    """What all ranks do. They save if ``keep`` has a role, and exit if there is a ``signal``."""

    stop: bool
    keep: Mapping[Role, int | None]
    score: Score | None
    signal: int
    restore: Restore | None = None
    candidates: Sequence[Score] = ()


def is_routine(step: int, intervals: Sequence[int]) -> bool:
    """Whether a boundary follows this step on every rank, whatever was requested."""
    for interval in intervals:  # noqa: SIM110 (this runs at every step, and a generator is slower)
        if step % interval == 0:
            return True
    return False


def steps_between_polls(step_seconds: float) -> int:
    """Returns how many steps make about two seconds, or 20 in case the steps turn slow."""
    return max(1, int(2.0 / max(step_seconds, 0.1)))


def decide(
    kind: BoundaryKind,
    requests: Sequence[Requests],
    ask_callbacks: Callable[[bool], Verdict],
    has_objects: bool,
) -> Decision:
    """``ask_callbacks`` is told whether a checkpoint was requested."""
    signal = 0 if kind == "end" else max(each.signal for each in requests)
    verdict = ask_callbacks(bool(signal) or any(each.save for each in requests))
    stop = verdict.stop or any(each.stop for each in requests)
    return Decision(
        stop,
        verdict.keep if has_objects else {},
        verdict.score,
        signal,
        verdict.restore,
        verdict.candidates,
    )
