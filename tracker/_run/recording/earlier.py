"""Reading what earlier attempts recorded, for a script that may only be adding to their history."""

from functools import cached_property
from pathlib import Path

from tracker._log.history import History
from tracker._record.record import Record
from tracker._record.summary import summarise


class EarlierAttempts:
    """Reads the log when it is first asked, which an ordinary resume never does."""

    def __init__(self, run_dir: Path, used_loops: bool) -> None:
        self._dir, self.used_loops = run_dir, used_loops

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
    def _last_steps(self) -> dict[tuple[str, str], int]:
        metrics = summarise(self._dir).metrics
        steps = {("metrics", name): stat.last_step for name, stat in metrics.items()}
        for event in History(self._dir).events(metrics=False):
            steps.update({(event.type, name): event.step for name in event._series()})
        return steps
