"""Whether a job that has failed is started again, and recording why it failed."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tracker._launch.causes import Cause
from tracker._log.history import History
from tracker._log.metadata import read_metadata
from tracker._run.editing import open_to_edit
from tracker._shared import plugins as registry
from tracker._shared.text import warn
from tracker._shared.urls import location_of
from tracker.errors import TrackerError
from tracker.events import Alert, Failure

#: How far a start got: the number of runs that it opened, and its step in the last of them.
Progress = tuple[int, int]


class Budget:
    """Owns the count of restarts since the job last got further, and the previous failure."""

    def __init__(self, restarts: int) -> None:
        self.used = 0
        self._restarts = restarts
        self._furthest: Progress = (0, 0)
        self._previous: tuple[list[str], Progress] | None = None

    def refusal(self, cause: Cause, progress: Progress) -> str:
        """Returns why the job is not started again, or spends a restart."""
        previous, self._previous = self._previous, (cause.origin, progress)
        if progress > self._furthest:
            self._furthest, self.used = progress, 0
        if not self._restarts:
            return "no restarts were asked for"
        if cause.is_refusal:
            return "the run refuses to go on"
        if cause.origin and previous == self._previous:
            where = f"at step {progress[1]:,}" if progress[0] else "before the run was opened"
            return f"the same error came twice {where}"
        if self.used >= self._restarts:
            count = "its one restart" if self._restarts == 1 else f"all {self._restarts} restarts"
            return f"it has used {count} without getting further"
        self.used += 1
        return ""


def progress_of(cause: Cause, opened: Sequence[tuple[str, int]]) -> Progress:
    runs = len({folder for folder, _ in opened})
    if opened and cause.step is None:
        with suppress(TrackerError, OSError, KeyError):
            history = History(Path(opened[-1][0]))
            end = history.attempts[opened[-1][1]].missing_end() or read_metadata(history).end
            return runs, end.step if end else 0
    return runs, cause.step or 0


def record(
    folder: str, attempt: int | None, cause: Cause, step: int, launched: float, gave_up: str
) -> None:
    failure = Failure(
        step=step,
        time=cause.time or time.time(),
        cause=cause.kind,
        attempt=attempt,
        launched=launched,
        gave_up=gave_up,
        **cause.model_dump(include={"message", "rank", "host", "traceback"}),
    )
    try:
        with open_to_edit(folder, feed_sinks=False) as run:
            run.emit(failure)
    except (TrackerError, OSError) as error:
        warn(f"the cause could not be recorded in {location_of(Path(folder))}: {error}")


def describe_giving_up(cause: Cause, gave_up: str) -> str:
    return f"{cause.message}. The job is not started again, since {gave_up}"


def announce(folder: Path, cause: Cause, step: int, gave_up: str) -> None:
    """Tells the webhook that the job is over, since a rank that was killed could not."""
    message = describe_giving_up(cause, gave_up)
    alert = Alert(step=step, time=time.time(), kind="gave_up", level="error", message=message)
    run_id = ""
    with suppress(TrackerError, OSError):
        start = read_metadata(History(folder)).start
        run_id = start.run_id if start else ""
    with suppress(TrackerError):  # the ranks have already refused such settings
        for plugin in registry.resolve(["alerts"]):
            if listener := getattr(plugin.instance, "stall_listener", None):
                listener(folder.name, run_id, alert)
