"""What a run held before an adapter opened it, so that new values go after it."""

from bisect import bisect
from functools import cached_property

import tracker


class Earlier:
    """Reads the log when it is first asked, which a script that gives its steps never does."""

    def __init__(self, record: tracker.Record) -> None:
        self._record = record
        self._next_steps: dict[str, int] = {}
        self._counted: dict[str, bool] = {}

    def next_step(self, name: str) -> int:
        """The step after the name's last point, picture or text."""
        if name not in self._next_steps:
            if name in self._record.names:
                self._next_steps[name] = max(self._record.metric(name).steps, default=-1) + 1
            else:
                self._next_steps[name] = self._events[0].get(name, -1) + 1
        return self._next_steps[name]

    def end(self) -> int:
        """The step after everything in the run."""
        if self._record.names:
            return self._record.step + 1
        return max(self._events[0].values(), default=-1) + 1

    def was_counted(self, name: str) -> bool:
        """Whether the script gave the metric steps. If not, each attempt put it at a single one."""
        if name not in self._counted:
            self._counted[name] = False
            if name in self._record.names:
                series, starts = self._record.metric(name), self._events[1]
                attempts = {bisect(starts, time) for time in series.times}
                self._counted[name] = series.steps[0] > 0 or len(set(series.steps)) > len(attempts)
        return self._counted[name]

    @cached_property
    def _events(self) -> tuple[dict[str, int], list[float]]:
        """The last step of each name that is no metric, and the time at which each attempt began."""
        steps, starts = {}, []
        for event in self._record.events():
            if event.type == "start":
                starts.append(event.time)
            elif name := getattr(event, "name", None):
                steps[name] = event.step
        return steps, starts
