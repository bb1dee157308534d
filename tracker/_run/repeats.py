"""Keeping one value per step when a rerun records what an earlier attempt already has.

With a checkpoint, the code before its place runs again and what that records is dropped. Without
one, the new values win: a name's first step abandons its earlier points from there on.
"""

from collections import defaultdict
from typing import Any

from tracker._log.history import series_names
from tracker.events import Event, Metrics, Supersede


class Repeats:
    def __init__(
        self, supersedes: bool, saved: dict[str, Any] | None, finished_step: int | None = None
    ) -> None:
        """``finished_step`` is given if the run had finished: any script may go on from there."""
        self._supersedes = supersedes
        self._finished_step = finished_step
        seen = _sets(saved["seen"]) if saved and finished_step is None else {}
        self._seen: dict[str, set[str]] = defaultdict(set, seen)
        self._prelude = _sets(saved["prelude"]) if saved else None
        self._dropped = self._prelude or {}
        self.muted = False
        #: Metrics with only these names need no screening: the test on the hot path.
        self.familiar = set() if self._dropped else self._seen["metrics"]

    def enter_loops(self, *, muted: bool) -> None:
        """The script's opening lines are over. While ``muted``, the loop is only catching up."""
        if self._prelude is None:
            self._prelude = {kind: set(names) for kind, names in self._seen.items() if names}
        self._dropped, self.muted = {}, muted
        self.familiar = set() if muted else self._seen["metrics"]

    def screen(self, event: Event) -> list[Event]:
        """What to write in this event's place."""
        if event._persistent:
            return [event]
        is_past = self._finished_step is None or event.step < self._finished_step
        dropped = self._dropped.get(event.type, ()) if is_past else ()
        names = [name for name in series_names(event) if name not in dropped]
        if self.muted or not names:
            return []
        if dropped and isinstance(event, Metrics):
            event = event.model_copy(update={"values": {n: event.values[n] for n in names}})
        seen = self._seen[event.type]
        fresh = [name for name in names if name not in seen]
        seen.update(fresh)
        if fresh and self._supersedes:
            return [Supersede(step=event.step, time=event.time, of=event.type, names=fresh), event]
        return [event]

    def state(self) -> dict[str, Any]:
        return {
            "supersedes": self._supersedes,
            "seen": {kind: list(names) for kind, names in self._seen.items()},
            "prelude": {kind: list(names) for kind, names in (self._prelude or {}).items()},
        }


def _sets(lists: dict[str, list[str]]) -> dict[str, set[str]]:
    return {kind: set(names) for kind, names in lists.items()}
