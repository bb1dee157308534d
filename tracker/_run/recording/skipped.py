"""Values that cannot be recorded. They may depend on the data, so they must not end a run."""

from collections import Counter

from tracker._run.hints import Hints
from tracker._run.recording.counter import StepCounter
from tracker._run.recording.recorder import Recorder
from tracker._shared.text import encodable, warn
from tracker.errors import UsageError
from tracker.events import Alert

_MOST_NAMES = 100


class SkippedValues:
    """Owns the count of unusable values, by name."""

    def __init__(
        self, recorder: Recorder, counter: StepCounter, hints: Hints, reopened: bool, edit: bool
    ) -> None:
        self._counter, self._edit = counter, edit
        self._recorder, self._hints, self._reopened = recorder, hints, reopened
        self._counts: Counter[str] = Counter()

    def reject(self, name: object, error: UsageError) -> None:
        """Raises in an edit, or if a new run has recorded nothing yet. No training is lost then."""
        under_way = self._reopened or self._recorder.has_metrics or self._counter.value > 1
        if self._recorder.closed or self._edit or not under_way:
            raise error
        label = encodable(str(name))[:100]
        label = label if label in self._counts or len(self._counts) < _MOST_NAMES else "others"
        self._counts[label] += 1
        self._hints.once(f"{error}. Training goes on without it.", topic=f"skipped {label}")

    def report(self) -> None:
        if self._counts:
            listed = ", ".join(f"{count} of {name!r}" for name, count in self._counts.items())
            message = f"some values could not be recorded: {listed}"
            self._recorder.emit(Alert(kind="skipped_values", message=message))
            if self._recorder.writer.rank == 0:
                warn(message)
