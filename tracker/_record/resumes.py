"""Whether each resume reproduced the steps that it trained again. Both attempts are on disk.

The verdict comes from the evidence: readings of the batches and the state. A logged value that
differs while those agree is only listed. One that agrees there and differs later is a divergence.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Literal, NamedTuple

from tracker._log.history import UNLIMITED, Attempt, History
from tracker._log.reader import Damage, read_events
from tracker._shared.direction import OVER_RANKS
from tracker.events import Alert, Config, Event, Evidence, Metrics, Start

Verdict = Literal["reproduced", "diverged", "approximate", "unchecked"]

#: This many steps after each checkpoint leave evidence.
CHECKED_STEPS = 3
#: Another order of summing in single precision stays below this, relative to the values' size.
ROUNDING = 1e-5
#: A cause with these words is state that is certainly gone. Any other may be harmless.
NOT_RESTORED = "was not restored"
#: No more than this is compared, so that the check takes milliseconds.
_MOST_EVENTS, _MOST_BYTES, _MOST_NAMED = 2000, 2**24, 5
_UNKNOWN = "Look for state that cannot be saved, such as a simulator's, or an unseeded generator"


class _Steps:
    """What an attempt recorded after a step."""

    def __init__(self, events: Iterator[Event], after: int) -> None:
        #: By its step, and whether it is from after that step.
        self.evidence: dict[tuple[int, bool], Evidence] = {}
        self.values: dict[str, dict[int, float]] = defaultdict(dict)
        self.alerts: list[Alert] = []
        self.config = Config(values={})
        self.last = after
        for event in islice(events, _MOST_EVENTS):
            if isinstance(event, Alert):
                self.alerts.append(event)
            elif isinstance(event, Config):
                self.config = event
            elif isinstance(event, Evidence) and event.step > after:
                self.evidence[event.step, not event.before] = event
                self.last = max(self.last, event.step - event.before)
            elif isinstance(event, Metrics) and event.step > after:
                self.last = max(self.last, event.step)
                for name, value in event.values.items():
                    if not name.startswith(OVER_RANKS):
                        self.values[name].setdefault(event.step, value)


class Difference(NamedTuple):
    step: int
    text: str
    size: float


class _Comparison(NamedTuple):
    #: The last step whose evidence both attempts have, and the last that they share at all.
    proved: int
    last: int
    difference: Difference | None
    #: The names of the logged values that differ, and do not count.
    listed: list[str]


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
        """The verdict in a sentence, with what differs and its likely cause."""
        return f"the resume from step {self.step:,} {self._outcome[1]}"

    @property
    def last_repeated_step(self) -> int:
        """The verdict is final once training has passed this step."""
        return self._earlier[1].last if self._earlier else self.step

    @property
    def difference(self) -> Difference | None:
        return self._compared.difference

    @property
    def is_unintended(self) -> bool:
        """Whether the evidence differs although the script, the config and the ranks are the same."""
        return bool(
            self._compared.difference and self._again.evidence and not self._intended_change()
        )

    @cached_property
    def _again(self) -> _Steps:
        return _Steps(_events(self._own, 0), self.step)

    @cached_property
    def _earlier(self) -> tuple[Attempt, _Steps] | None:
        """The latest attempt that went on from this same state, and what it recorded then."""
        position = self._start.from_position
        for number in range(self.attempt - 1, position.attempt - 1 if position else 0, -1):
            other = self._history.attempts.get(number)
            if other is None or other.start is None or other.is_edit:
                continue
            begin = max(0, other.size - _MOST_BYTES) if position is None else 0
            if position and number == position.attempt:
                begin = position.offset
            elif position and other.start.from_position != position:
                continue
            events = (e for e in _events(other, begin) if e.step >= self.step)
            if (steps := _Steps(events, self.step)).last > self.step or steps.evidence:
                return other, steps
        return None

    @cached_property
    def _compared(self) -> _Comparison:
        if not self._earlier:
            return _Comparison(self.step, self.step, None, [])
        return _compare(self._earlier[1], self._again, self.step)

    @cached_property
    def _outcome(self) -> tuple[Verdict, str]:
        (proved, last, difference, listed), again = self._compared, self._again
        steps = f"steps {self.step + 1:,}-{last:,}" if last > self.step + 1 else f"step {last:,}"
        if difference:
            return self._explained(difference, steps)
        known = any(a.kind == "inexact_resume" and a.step <= self.step for a in again.alerts)
        names = ", ".join(listed[:_MOST_NAMED]) + (", ..." if listed[_MOST_NAMED:] else "")
        if last == self.step or (listed and proved == self.step == last - 1):
            why = "has no step that was trained twice"
            return ("approximate", f"is approximate, and {why}") if known else ("unchecked", why)
        if listed and proved == self.step:
            return "approximate", f"logged other values of {names} in {steps}, perhaps timings"
        if known:
            return "approximate", f"is approximate, although {steps} came out the same"
        if listed:
            return "reproduced", f"reproduced {steps} exactly, but for the logged {names}"
        return "reproduced", f"reproduced {steps} exactly"

    def _explained(self, difference: Difference, steps: str) -> tuple[Verdict, str]:
        found = f"at step {difference.step:,}, {difference.text}"
        if change := self._intended_change():
            return "approximate", f"had {change}, and so differs: {found}"
        causes = "; ".join(cause for each in self._again.evidence.values() for cause in each.causes)
        if difference.size <= ROUNDING:
            return "approximate", (
                f"reproduced {steps} to within rounding ({difference.size:.1g} of the values): "
                f"{found}. The usual cause is a non-deterministic kernel"
                + (causes and f". Other possible causes: {causes}")
            )
        return (
            "diverged",
            f"diverged: {found}. {f'Possible causes: {causes}' if causes else _UNKNOWN}",
        )

    def _intended_change(self) -> str:
        assert self._earlier and self._earlier[0].start
        if self._earlier[0].start.world_size != self._start.world_size:
            return "another number of ranks"
        if any(each.kind in ("learning_rate", "changed_setting") for each in self._again.alerts):
            return "another setting"
        lines = read_events(
            self._earlier[0].path,
            0,
            min(self._earlier[0].size, _MOST_BYTES),
            Damage(quiet=True),
            metrics=False,
        )
        configs = [event.values for _, _, event in lines if isinstance(event, Config)]
        before, now = configs[-1] if configs else {}, self._again.config
        # A key that the script adds on its way is no change: either attempt may not have got there.
        keys = (before.keys() | now.values.keys()) - (set(now.later) - before.keys())
        return "another config" if any(before.get(k) != now.values.get(k) for k in keys) else ""


def _compare(then: _Steps, now: _Steps, start: int) -> _Comparison:
    shared = sorted(then.evidence.keys() & now.evidence.keys())
    found = [d for key in shared if (d := in_state(then.evidence[key], now.evidence[key]))][:1]
    last = proved = max((step for step, after in shared if after), default=start)
    listed, any_agrees = {}, False
    for name, first in then.values.items():
        second = now.values.get(name, {})
        steps = [step for step in first if step in second]
        differing = [step for step in steps if repr(first[step]) != repr(second[step])]
        last, agreed = max([last, *steps]), steps[: len(steps) - len(differing)]
        # A rounded timing may agree by chance, but not with several values and then never again.
        telling = len({first[step] for step in agreed}) > 1 and differing == steps[len(agreed) :]
        any_agrees |= telling and not differing
        if differing:
            step = differing[0]
            listed[name] = in_value(name, step, first[step], second[step])
            found += [listed.pop(name)] if telling and step > proved else []
    if proved == start < last - 1 and not any_agrees:
        found += listed.values()  # there is no evidence, and no value speaks for the resume
    return _Comparison(proved, last, min(found, key=lambda d: d.step, default=None), sorted(listed))


def in_state(then: Evidence, now: Evidence) -> Difference | None:
    """The size is that of the first difference, since the weights come before what is noisier."""
    names = [k for k, reading in then.state.items() if now.state.get(k, reading)[0] != reading[0]]
    if not names:
        return None
    (_, size, signed), (_, other_size, other_signed) = then.state[names[0]], now.state[names[0]]
    apart = max(abs(size - other_size), abs(signed - other_signed)) / size if size else 1.0
    return Difference(
        then.step, f"there is a difference in {', '.join(names[:_MOST_NAMED])}", apart
    )


def in_value(name: str, step: int, then: float, now: float) -> Difference:
    size = abs(then - now) / max(abs(then), abs(now), 1e-300)
    digits = 9 if size < 1e-3 else 5
    text = f"{name} is {then:.{digits}g} at first and {now:.{digits}g} now"
    return Difference(step, text, size if size == size else 1.0)


def resumes_of(history: History, only: int | None = None) -> list[CheckedResume]:
    """Lists the attempts that trained on from a checkpoint, or ``only`` the one of that number."""
    found = []
    for number in history.starts if only is None else [only]:
        attempt = history.attempts.get(number)
        if not attempt or not (start := attempt.start) or start.parent or number == 1:
            continue
        if start.deferred:
            trained = attempt.rewind_at(UNLIMITED) is not None
        else:
            later = (e for e in _events(attempt, 0) if isinstance(e, Metrics | Evidence))
            went_back = start.step and (start.from_position or start.from_step)
            trained = bool(went_back) and any(event.step > start.step for event in later)
        found += [CheckedResume(history, attempt, start)] if trained else []
    return found


def _events(attempt: Attempt, begin: int) -> Iterator[Event]:
    end = min(attempt.size, begin + _MOST_BYTES)
    return (event for _, _, event in read_events(attempt.path, begin, end, Damage(quiet=True)))
