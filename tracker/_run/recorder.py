"""The path of every event: stamped, queued behind device values, written, shown to callbacks."""

import threading
import time
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple

from tracker._bus import Callbacks
from tracker._log.format import encode
from tracker._log.writer import LogWriter
from tracker._run.fifo import Fifo
from tracker._run.hints import Hints
from tracker._run.passes import Pass
from tracker._run.repeats import Repeats
from tracker._run.values import check_names
from tracker.errors import UsageError
from tracker.events import Event, Metrics

if TYPE_CHECKING:
    from tracker._run.run import Run

STAND_IN = "train/loss"
_QUIET_SECONDS = 0.2
_METADATA_EVERY_BYTES = 2**20


class _Call(NamedTuple):
    """A ``run.log`` call in the queue. None stands for each number that is on a device."""

    step: int
    time: float
    values: dict[str, Any]
    #: The names whose values are on a device.
    pending: list[str]
    n: float | None
    during: Pass | None


class Recorder:
    """Safe to call from any thread. It also holds the step, since ``log`` may move that."""

    def __init__(
        self, run: "Run", writer: LogWriter, callbacks: Callbacks, repeats: Repeats, step: int
    ) -> None:
        self.lock = threading.RLock()
        self.writer = writer
        self.callbacks = callbacks
        self.repeats = repeats
        self.fifo: Fifo[_Call | Event] = Fifo()
        self.hints = Hints(run.rank)
        self.step = self._resumed_at = step
        #: ``run.log`` counts its calls until ``step=`` is used; passes take over from both.
        self.counts_calls = True
        self.passes_count = False
        self.current: Pass | None = None
        self.closed = False
        #: The names that plugins watch, and their values since the last boundary.
        self.watched = {"valid/loss"}
        self.evaluations: dict[str, float] = {}
        self.evaluated = False
        #: Callbacks are hearing of values whose time of arrival was up to the device.
        self.late = False
        #: Events that tracker's own threads wrote, which the callbacks have yet to hear of.
        self.mail: deque[Event] = deque()
        self._run = run
        self._validate = Metrics.__pydantic_validator__.validate_python  # skips a Python __init__
        self._unheard: deque[tuple[Any, ...]] = deque()
        self._background = False
        self._pumped = 0.0

    def log(self, values: dict[str, Any], n: Any, step: int | None, on_device: bool) -> None:
        with self.lock:
            if self.closed:
                raise self._closed_error()
            familiar = self.repeats.familiar.issuperset(values)
            if not familiar:
                check_names(values)
                self.hints.names(values)
            during = self.current
            if during and not during.training and during.thread != threading.get_ident():
                during = None  # a monitoring thread's values must not vanish into a mean
            if step is None:
                step = self.step = self.step + (self.counts_calls and self.current is None)
            elif not self.passes_count:
                self.step, self.counts_calls = max(self.step, step), False
            elif 0 <= step < self._resumed_at and during is not None and during.training:
                self.hints.own_counter()
            if not values:
                return
            for name in self.watched:
                if name in values and (during is None or during.training):
                    self.evaluated = True
            if on_device or self.fifo.entries:
                self._queue(step, values, n, during)
            else:
                fields = {"step": step, "time": time.time(), "values": values, "n": n}
                self._take(self._validate(fields), during, familiar)

    def emit(self, event: Event) -> None:
        with self.lock:
            if self.closed:
                raise self._closed_error()
            if "time" in event.model_fields_set and isinstance(event, Metrics):
                self._pump(wait=True)
                self._record(event, evaluates=False)
                return
            stamps = {"step": self.step, "time": time.time()}
            event = event.model_copy(
                update={key: v for key, v in stamps.items() if key not in event.model_fields_set}
            )
            if isinstance(event, Metrics) and not self.watched.isdisjoint(event.values):
                self.evaluated = True
            if (
                self.fifo.entries and not event._persistent
            ):  # an alert cannot wait for a hung device
                encode(event)  # so that a bad event fails at its own call
                self.fifo.put(event.model_copy(deep=True))
                self._pump(wait=False)
            else:
                self._record(event)

    def _closed_error(self) -> UsageError:
        return UsageError(
            f"the run in {self._run.dir} has ended; open it again with tracker.start(resume=True)"
        )

    def _queue(self, step: int, values: dict[str, Any], n: Any, during: Pass | None) -> None:
        pending = [name for name, value in values.items() if type(value) is not float]
        tensors = list(map(values.__getitem__, pending))
        if type(n) not in (int, float):
            tensors.append(n)
            n = None
        blanks = values | dict.fromkeys(pending)
        self.fifo.put(_Call(step, time.time(), blanks, pending, n, during), tensors)
        self._pump(wait=False)

    def _pump(self, *, wait: bool) -> None:
        if self.late:
            return  # a callback is logging: the loop below gets to that
        self.late = True
        try:
            for item, numbers in self.fifo.take(wait=wait):
                if isinstance(item, Event):
                    self._record(item)
                elif numbers is None:
                    self.writer.lost += 1
                else:
                    item.values.update(zip(item.pending, numbers, strict=False))
                    n = numbers[-1] if item.n is None else item.n
                    fields = {"step": item.step, "time": item.time, "values": item.values, "n": n}
                    self._take(self._validate(fields), item.during)
        finally:
            self.late = False
            self._pumped = time.monotonic()

    def _take(self, event: Metrics, during: Pass | None, familiar: bool = False) -> None:
        """The hot path: a ``run.log`` call whose numbers are all known."""
        values = event.values
        if during is not None:
            during.sums.add(values, event.n)
        if during is None or during.training:
            if familiar or self.repeats.familiar.issuperset(values):
                self.writer.write(event)
            elif screened := self._write(event):
                assert isinstance(screened, Metrics)
                event = screened
            else:
                return
            if self.evaluated or (during is None and STAND_IN in values):
                self._note(event, stand_in=during is None)
        elif self.repeats.muted:
            return
        phase = None if during is None else during.progress.phase
        if self._background or self._unheard:
            self._tell("on_log", event, phase)
        else:
            self.callbacks.call("on_log", self._run, event, phase)

    def _record(self, event: Event, *, evaluates: bool = True) -> None:
        if written := self._write(event):
            if evaluates and isinstance(written, Metrics):
                self._note(written, stand_in=True)
            self._tell("on_record", written)

    def _write(self, event: Event) -> Event | None:
        screened = self.repeats.screen(event)
        for each in screened:
            self.writer.write(each)
        return screened[-1] if screened else None

    def _note(self, event: Metrics, *, stand_in: bool) -> None:
        # A "train/loss" logged at every step is a curve, not an evaluation.
        values = event.values
        if stand_in and STAND_IN in values:
            self.evaluations[STAND_IN] = values[STAND_IN]
        for name in self.watched:
            if name in values:
                self.evaluations[name] = values[name]

    def _tell(self, hook: str, *arguments: Any) -> None:
        self._unheard.append((hook, self._run, *arguments))
        if not self._background:
            self._catch_callbacks_up()

    def _catch_callbacks_up(self) -> None:
        was_late = self.late
        try:
            while self._unheard:
                self.late = was_late or len(self._unheard) > 1
                self.callbacks.call(*self._unheard.popleft())
        finally:
            self.late = was_late

    def drain(self) -> None:
        """Waits for the device. Afterwards the log and the callbacks have everything."""
        with self.lock:
            while self.mail:
                self._tell("on_record", self.mail.popleft())
            self._catch_callbacks_up()
            self._pump(wait=True)

    # The background thread does not wait long for the lock: it has the heartbeat to keep up.

    def tick(self) -> None:
        """Writes what has arrived while the loop is busy or stuck."""
        if self.fifo.entries and self.lock.acquire(timeout=_QUIET_SECONDS):
            self._background = True
            try:
                if not self.closed and time.monotonic() - self._pumped > _QUIET_SECONDS:
                    self._pump(wait=False)
            finally:
                self._background = False
                self.lock.release()

    def tidy(self) -> None:
        if self.lock.acquire(timeout=_QUIET_SECONDS):
            try:
                self.writer.report_losses(self.step)
                self.writer.save_metadata(_METADATA_EVERY_BYTES)
            finally:
                self.lock.release()

    def become_child(self) -> None:
        """In a forked process, events go straight to the file; the rest is the parent's business."""
        self.lock = threading.RLock()
        self.callbacks = Callbacks([])
        self.repeats = Repeats(False, None)
        self.fifo = Fifo()
        self.current = None
        self.late = self._background = False
        self._unheard.clear()
