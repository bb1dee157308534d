"""Whether each resume reproduced the steps that it trained again. Their first values are on disk."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Literal

from tracker._log.history import UNLIMITED, Attempt, History
from tracker._log.reader import CHUNK, Damage, read_events
from tracker.events import Alert, Config, Event, Metrics, Start

if TYPE_CHECKING:
    from tracker._record.differences import Curves

Verdict = Literal["reproduced", "diverged", "approximate", "unchecked"]

#: No more than this is compared, so that the check takes milliseconds.
_MOST_EVENTS = 2000
_MOST_BYTES = 2**24
_CAUSES = "state that was not attached, such as a scheduler, a generator or a counter"


class CheckedResume:
    """One resume, from ``step``. The log is read when its verdict is first asked for."""

    step: int
    attempt: int

    def __init__(self, history: History, attempt: Attempt, start: Start) -> None:
        self.step, self.attempt = start.step, attempt.number
        self._history, self._own, self._start = history, attempt, start

    def __repr__(self) -> str:
        return f"<Resume from step {self.step}: {self.verdict}>"

    @property
    def verdict(self) -> Verdict:
        return self._outcome[0]

    @property
    def message(self) -> str:
        """The verdict in a sentence, with where and by how much the values differ."""
        return f"the resume from step {self.step:,} {self._outcome[1]}"

    @property
    def last_repeated_step(self) -> int:
        """The verdict is final once training has passed this step."""
        return max((event.step for event in self._before), default=self.step)

    @cached_property
    def _earlier(self) -> tuple[Attempt, int] | None:
        """The latest attempt that went on from this same state, and where in its file that was."""
        position = self._start.from_position
        for number in range(self.attempt - 1, position.attempt - 1 if position else 0, -1):
            other = self._history.attempts.get(number)
            if other is None or other.start is None or other.start.edit:
                continue
            begin = max(0, other.size - _MOST_BYTES) if position is None else 0
            if position and number == position.attempt:
                begin = position.offset
            elif position and other.start.from_position != position:
                continue
            if any(self._metrics(_events(other, begin))):
                return other, begin
        return None

    @cached_property
    def _before(self) -> list[Metrics]:
        return list(self._metrics(_events(*self._earlier))) if self._earlier else []

    def _metrics(self, events: Iterable[Event]) -> Iterator[Metrics]:
        later = (e for e in events if isinstance(e, Metrics) and e.step > self.step)
        return islice(later, _MOST_EVENTS)

    @cached_property
    def _outcome(self) -> tuple[Verdict, str]:
        from tracker._record.differences import ROUNDING, compare, describe

        again = self._metrics(_events(self._own, 0)) if self._before else ()
        span, differences, _ = compare(_curves(self._before), _curves(again))
        opening = list(_opening(self._own))
        known = [e.message for e in opening if isinstance(e, Alert) and e.kind == "inexact_resume"]
        if span is None:
            why = "has no step that was trained twice"
            return ("approximate", f"is approximate, and {why}") if known else ("unchecked", why)
        steps = f"step {span[0]:,}" if span[0] == span[1] else "steps {:,}-{:,}".format(*span)
        if known and not differences:
            return "approximate", f"is approximate, although {steps} came out the same"
        if not differences:
            return "reproduced", f"reproduced {steps} exactly"
        first, largest = differences[0], max(each.largest for each in differences)
        found = f"at step {first.step:,}, {describe(first, 'at first', 'now')}"
        if largest <= ROUNDING:
            return "approximate", (
                f"reproduced {steps} to within rounding ({largest:.1g} of the values): {found}. "
                "The usual cause is a non-deterministic kernel"
            )
        found += f"; the largest difference in {steps} is {100 * largest:.3g}%"
        if change := self._intended_change(opening):
            return "approximate", f"had {change}, and so differs: {found}"
        if first.size <= ROUNDING:
            causes = (
                f"It began at rounding size, so suspect a non-deterministic kernel, or {_CAUSES}"
            )
        else:
            causes = f"The usual causes are {_CAUSES}, and non-deterministic kernels"
        return "diverged", f"diverged: {found}. {causes}"

    def _intended_change(self, opening: list[Event]) -> str:
        assert self._earlier and self._earlier[0].start
        if self._earlier[0].start.world_size != self._start.world_size:
            return "another number of ranks"
        old, new = (
            [event for event in events if isinstance(event, Config)]
            for events in (_opening(self._earlier[0]), opening)
        )
        if not (old and new):
            return ""
        before, now = old[-1].values, new[-1].values
        # A key that the script adds on its way is no change: the first attempt may not have got there.
        keys = (before.keys() | now.keys()) - (set(new[-1].later) - before.keys())
        return "another config" if any(before.get(key) != now.get(key) for key in keys) else ""


def resumes_of(history: History) -> list[CheckedResume]:
    """Lists the attempts that trained on from a checkpoint. A fork's parent has its own."""
    found: list[CheckedResume] = []
    for attempt in history.attempts.values():
        if not (start := attempt.start) or start.edit:
            continue
        if start.parent:
            found.clear()
        elif start.deferred:
            found += (
                [CheckedResume(history, attempt, start)] if attempt.rewind_at(UNLIMITED) else []
            )
        elif start.step and (start.from_position or start.from_step) and attempt.number > 1:
            later = (
                e for e in _events(attempt, 0) if isinstance(e, Metrics) and e.step > start.step
            )
            found += [CheckedResume(history, attempt, start)] if any(later) else []
    return found


def _events(attempt: Attempt, begin: int) -> Iterator[Event]:
    end = min(attempt.size, begin + _MOST_BYTES)
    return (event for _, _, event in read_events(attempt.path, begin, end, Damage(quiet=True)))


def _opening(attempt: Attempt) -> Iterator[Event]:
    lines = read_events(
        attempt.path, 0, min(attempt.size, 8 * CHUNK), Damage(quiet=True), metrics=False
    )
    return (event for _, _, event in lines)


def _curves(events: Iterable[Metrics]) -> "Curves":
    import numpy as np

    steps, values = defaultdict(list), defaultdict(list)
    for event in events:
        for name, value in event.values.items():
            steps[name].append(event.step)
            values[name].append(value)
    return {name: (np.array(steps[name]), np.array(values[name])) for name in steps}
