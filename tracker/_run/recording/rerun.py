"""What becomes of an event when earlier attempts have recorded the same name.

A rerun of the training script must leave one value for each step, and a script that opens the run
only to add something must leave the history alone. The two look the same until the loops begin.
So nothing is abandoned before then, and events that a rerun would repeat are held back.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from tracker._log.history import CONFIRM_REWIND
from tracker._shared.resume_policy import EVALUATION
from tracker._shared.text import warn
from tracker.events import Event, Metrics, Supersede

#: Series names by event type.
Names = Mapping[str, set[str]]

_MOST_HELD = 1000


class EarlierHistory(Protocol):
    """Answers questions about the earlier attempts. Either may have to read the log."""

    #: Without loops nothing would show that a script is a rerun, so no event is held back.
    used_loops: bool

    def last_step(self, event_type: str, name: str) -> int | None: ...


@dataclass(frozen=True)
class Rerun:
    """How this attempt relates to the earlier ones. The default is that there are none."""

    #: A name's first step abandons the earlier attempts' points from that step on.
    supersedes: bool = False
    #: What came after the checkpoint is to be abandoned when the loops begin.
    rewinds: bool = False
    #: The step at which the run had finished, if it had. Values from there on are new.
    finished_step: int | None = None
    #: Given if events before the loops may be additions, which must then replace nothing.
    history: EarlierHistory | None = None
    #: In an edit, this tells the metrics that the run itself logged, whose curves must not change.
    is_trained: Callable[[str], bool] | None = None


class RerunFilter:
    """Owns the names that have been recorded, and the events that are held back."""

    def __init__(self, rerun: Rerun, write: Callable[[Event], object]) -> None:
        self._rerun, self._write = rerun, write
        #: The names that this history has superseded already.
        self._seen: dict[str, set[str]] = defaultdict(set)
        #: The names that the script records before its loops. A checkpoint may tell them.
        self._setup: Names | None = None
        self._repeated: Names = {}
        self._held: list[tuple[Event, bool]] = []
        self._added: dict[tuple[str, str], int] = {}
        self._may_add = rerun.history is not None
        #: Whether ``run.epochs`` or a training pass has begun.
        self.in_loops = False
        #: The loops are going over what was done before the checkpoint, so events are dropped.
        self.muted = False
        #: Metrics with only these names may go straight to the log. The hot path tests this.
        self.known_metrics: set[str] = set()
        self._has_trained = self._muted_for_good = False

    def state_dict(self) -> dict[str, Any]:
        seen, setup = (
            {k: [*v] for k, v in each.items()} for each in (self._seen, self._setup or {})
        )
        return {"supersedes": self._rerun.supersedes, "seen": seen, "prelude": setup}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._setup = self._repeated = {
            kind: set(names) for kind, names in state["prelude"].items()
        }
        if self._rerun.finished_step is None:
            self._seen.update({kind: set(names) for kind, names in state["seen"].items()})

    def note_known(self, event: Metrics) -> None:
        """Call it with a ``run.log`` call that has been written."""
        if not self._may_add and (self.in_loops or not self._repeated):
            self.known_metrics.update(event.values)

    def go_back_to(self, step: int) -> None:
        """Has additions go at this step in place of the run's last."""
        self._rerun = replace(self._rerun, finished_step=step)

    def enter_loops(self, *, muted: bool, step: int, time: float) -> None:
        if not self.in_loops:
            self._treat_as_rerun()
            if self._setup is None:
                self._setup = {kind: set(names) for kind, names in self._seen.items() if names}
        if self._rerun.rewinds and not (muted or self._has_trained):
            self._write(Supersede(step=step, time=time, of=CONFIRM_REWIND, names=[]))
        self._has_trained |= not muted
        if muted or not self.in_loops:
            self.known_metrics = set()
        self.in_loops, self.muted = True, muted or self._muted_for_good

    def mute(self) -> None:
        self.muted = self._muted_for_good = True
        self.known_metrics = set()

    def write(self, event: Event, *, own_step: bool) -> Event | None:
        """Writes, holds or drops the event. Returns what callbacks are to see of it.

        ``own_step`` says that the caller chose the step, which is then never changed.
        """
        if event._persistent:
            self._write(event)
            return event
        if self.muted:
            return None
        if self._rerun.is_trained and isinstance(event, Metrics):
            event = _off_the_curves(event, self._rerun.is_trained)
        if self._may_add and self._may_be_a_repeat(event):
            self._held.append((event, own_step))
            if len(self._held) > _MOST_HELD:
                self._treat_as_rerun() if self._is_setup(self._held[0][0]) else self.add_held()
            return self._without_repeats(event)
        if self._may_add and not own_step:
            return self._add(event)
        new = self._without_repeats(event)
        return new and self._replace(new)

    def _may_be_a_repeat(self, event: Event) -> bool:
        history = self._rerun.history
        assert history is not None
        ends = (history.last_step(event.type, name) for name in event._series())
        return history.used_loops and (self._is_setup(event) or any(e is not None for e in ends))

    def _is_setup(self, event: Event) -> bool:
        return not self._repeated.get(event.type, set()).isdisjoint(event._series())

    def add_held(self) -> None:
        """Writes what was held back as an addition, for a script that does not train."""
        held, self._held = self._held, []
        for event, own_step in held:
            if not own_step:
                self._add(event)
            elif new := self._without_repeats(event):
                self._replace(self._beside_curves(new))

    def _beside_curves(self, event: Event) -> Event:
        """A value in the middle of a curve would abandon the rest of it, so it gets another name."""
        history = self._rerun.history
        assert history is not None

        def is_inside(name: str) -> bool:
            return event.step < (history.last_step(event.type, name) or 0)

        return _off_the_curves(event, is_inside) if isinstance(event, Metrics) else event

    def _treat_as_rerun(self) -> None:
        held, self._held, self._may_add = self._held, [], False
        for event, _ in held:
            if new := self._without_repeats(event):
                self._replace(new)

    def _without_repeats(self, event: Event) -> Event | None:
        """Leaves out what the code before the loops recorded on the way to the checkpoint."""
        setup, finished = self._repeated, self._rerun.finished_step
        if self.in_loops or not setup or (finished is not None and event.step >= finished):
            return event
        names = [name for name in event._series() if name not in setup.get(event.type, ())]
        if names and isinstance(event, Metrics):
            return event.model_copy(update={"values": {n: event.values[n] for n in names}})
        return event if names else None

    def _replace(self, event: Event) -> Event:
        seen = self._seen[event.type]
        first = [name for name in event._series() if name not in seen]
        seen.update(first)
        if first and self._rerun.supersedes:
            self._write(Supersede(step=event.step, time=event.time, of=event.type, names=first))
        self._write(event)
        return event

    def _add(self, event: Event) -> Event:
        """Writes the event after the last point of each of its names."""
        assert self._rerun.history is not None
        keys = [(event.type, name) for name in event._series()]
        ends = [self._added.get(key, self._rerun.history.last_step(*key)) for key in keys]
        step = max(event.step, self._rerun.finished_step or event.step)
        step = max([step, *(end + 1 for end in ends if end is not None)])
        if step != event.step:
            event = event.model_copy(update={"step": step})
            self._added.update(dict.fromkeys(keys, step))
        elif isinstance(event, Metrics):
            self.known_metrics.update(event.values)
        self._write(event)
        return event


def _off_the_curves(event: Metrics, is_trained: Callable[[str], bool]) -> Metrics:
    values = {}
    for name, value in event.values.items():
        if is_trained(name):
            warn(f"the run's own {name!r} stays as it is, so this value is {EVALUATION + name!r}")
            name = EVALUATION + name
        values[name] = value
    return event.model_copy(update={"values": values})
