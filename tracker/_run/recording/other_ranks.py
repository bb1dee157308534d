"""What the other ranks record, on its way to rank 0's log with the messages that they send anyway."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from tracker._shared.direction import OVER_RANKS
from tracker.events import Alert, Event, Metrics, Text

if TYPE_CHECKING:
    from tracker._run.recording.rank_values import Rows

#: A script without loops has no boundaries, so its steps are merged after this many calls.
_CALLS_AT_ONCE = 500
#: There, a rank that is this many steps behind rank 0 is not waited for.
_MOST_STEPS_BEHIND = 10_000


class Batch(NamedTuple):
    """What one rank has recorded since its previous message."""

    rank: int
    last_step: int
    rows: "list[Rows]"
    events: list[Text | Alert]


class OtherRanks:
    """Owns this rank's unsent calls, and on rank 0 what has come and is not in the log yet."""

    def __init__(self, rank: int, size: int, received: Callable[[], Iterable[Batch]]) -> None:
        self.calls: deque[Metrics] = deque()
        self._rank, self._size, self._received = rank, size, received
        self._events: deque[Text | Alert] = deque()
        self._rows: list[Rows] = []
        self._last_steps: dict[int, int] = {}
        self._differing: set[str] = set()
        self._own: deque[tuple[object, ...]] = deque(maxlen=10_000)

    def state_dict(self) -> list[str]:
        return sorted(self._differing)

    def load_state_dict(self, state: Iterable[str]) -> None:
        self._differing = set(state)

    def add(self, event: Event) -> None:
        if isinstance(event, Text | Alert):
            self._events.append(event) if self._rank else self._own.append(_content(event))

    @property
    def is_overdue(self) -> bool:
        return self._rank == 0 and len(self.calls) >= _CALLS_AT_ONCE

    def take(self) -> Batch | None:
        """One thread at a time may call it, while another records."""
        from tracker._run.recording.rank_values import pack

        calls = [self.calls.popleft() for _ in range(len(self.calls))]
        events = [self._events.popleft() for _ in range(len(self._events))]
        last_step = calls[-1].step if calls else 0
        return (
            Batch(self._rank, last_step, pack(self._rank, calls), events)
            if calls or events
            else None
        )

    def merged(self, *, all_are_here: bool) -> Iterator[Event]:
        """Yields the events for rank 0's log. Unless all ranks have met, late steps stay back."""
        from tracker._run.recording.rank_values import merge, split

        batches = [*filter(None, [self.take()]), *self._received()]
        rows = [*self._rows, *(each for batch in batches for each in batch.rows)]
        self._last_steps |= {batch.rank: batch.last_step for batch in batches if batch.rows}
        self._rows = []
        if not all_are_here:
            limit = self._last_steps.get(0, 0) - _MOST_STEPS_BEHIND
            if len(self._last_steps) == self._size:
                limit = max(limit, min(self._last_steps.values()))
            rows, self._rows = split(rows, limit)
        if rows:
            yield from merge(rows, self._differing)
        yield from self._news([(each.rank, event) for each in batches for event in each.events])

    def _news(self, events: list[tuple[int, Text | Alert]]) -> Iterator[Event]:
        """Leaves out what rank 0 has said too, and gives one alert for all ranks that raise it."""
        own = set(self._own) if events else set()
        alerts: dict[str, list[tuple[int, Alert]]] = {}
        for rank, event in sorted(events, key=lambda each: (each[1].step, each[0])):
            if _content(event) in own:
                continue
            if isinstance(event, Text):
                yield event.model_copy(update={"name": f"{OVER_RANKS}{event.name}/{rank}"})
            else:
                alerts.setdefault(event.kind, []).append((rank, event))
        for (rank, first), *rest in alerts.values():
            message = first.message if first.rank is not None else f"rank {rank}: {first.message}"
            more = len({each for each, _ in rest} - {rank})
            message += f" (and on {more} more)" if more else ""
            yield first.model_copy(update={"message": message, "rank": rank})


def _content(event: Text | Alert) -> tuple[object, ...]:
    if isinstance(event, Alert):
        return event.kind, event.message
    return event.name, event.step, hash(event.text)
