"""Reading what earlier attempts recorded, for a script that may only be adding to their history."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path

from tracker._log.history import History
from tracker._log.reader import read_events
from tracker._record.record import Record
from tracker._record.summary import summarise
from tracker._run.recording.rerun import Names
from tracker.events import Horizon


class EarlierAttempts:
    """Reads the log when it is first asked, which an ordinary resume never does."""

    def __init__(self, run_dir: Path, used_loops: bool) -> None:
        self._dir, self.used_loops = run_dir, used_loops

    def setup_names(self) -> Names:
        return self._setup_names if self.used_loops else {}

    def last_step(self, event_type: str, name: str) -> int | None:
        return self._last_steps.get((event_type, name))

    def was_logged_by(self, time: float, name: str) -> bool:
        """Whether the metric has a point from before that time."""
        return name in self._record.names and bool(
            self._record.metric(name).to_numpy()[1][0] <= time
        )

    @cached_property
    def _record(self) -> Record:
        return Record(self._dir)

    @cached_property
    def _setup_names(self) -> Names:
        """Reads the files as they were written, since a rerun abandons the very events it repeats."""
        names, history = defaultdict(set), History(self._dir)
        for attempt in history.attempts.values():
            opening: set[tuple[str, str]] = set()
            for _, _, event in read_events(attempt.path, 0, attempt.size, history.damage):
                if isinstance(event, Horizon):  # only an attempt that trained has one
                    for kind, name in opening:
                        names[kind].add(name)
                    break
                opening.update((event.type, name) for name in event._series())
        return names

    @cached_property
    def _last_steps(self) -> dict[tuple[str, str], int]:
        metrics = summarise(self._dir).metrics
        steps = {("metrics", name): stat.last_step for name, stat in metrics.items()}
        for event in History(self._dir).events(metrics=False):
            steps.update({(event.type, name): event.step for name in event._series()})
        return steps
