"""The path of every event: it is stamped, queued behind device values, written and announced."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracker._bus import Dispatcher
from tracker._log.format import encode
from tracker._log.writer import LogWriter
from tracker._run.hints import Hints
from tracker._run.recording.counter import StepCounter
from tracker._run.recording.device import Cuda
from tracker._run.recording.means import MeanCurves
from tracker._run.recording.other_ranks import OtherRanks
from tracker._run.recording.pending import PendingQueue
from tracker._run.recording.rerun import Rerun, RerunFilter
from tracker._run.recording.sums import Sums
from tracker._run.recording.watched import FALLBACK, WatchedValues
from tracker._watchdog.position import MOVES, STEP, Position
from tracker.errors import UsageError
from tracker.events import Event, FileEvent, Metrics, PassEnd, _MediaFile

_IDLE_SECONDS = 0.2
_METADATA_EVERY_BYTES = 2**20


@dataclass(eq=False, slots=True)
class PassScope:
    """The pass that ``run.log`` calls belong to. It owns the sums behind that pass's means."""

    phase: str
    training: bool
    outer: "PassScope | None"
    sums: Sums
    thread: int = field(default_factory=threading.get_ident)


class _Call(NamedTuple):
    """A ``run.log`` call in the queue. None stands for each number that is still on a device."""

    step: int
    time: float
    values: dict[str, Any]
    device_names: list[str]
    n: float | None
    scope: PassScope | None
    own_step: bool


class Recorder:
    """Owns the order of events: the device queue, the open pass, and callbacks that are due.

    Any thread may call it. ``lock`` is held while an event is ordered or a callback runs.
    """

    def __init__(
        self,
        writer: LogWriter,
        counter: StepCounter,
        dispatcher: Dispatcher,
        hints: Hints,
        rerun: Rerun,
        cuda: Cuda,
        position: Position,
        others: OtherRanks | None,
    ) -> None:
        self.lock = threading.RLock()
        self.writer, self.position, self.others = writer, position, others
        self.means = MeanCurves(writer.write, hints.once)
        self.filter = RerunFilter(rerun, self.means.write)
        self.watched = WatchedValues(lambda: writer.metadata.goal is not None)
        self.scope: PassScope | None = None
        self.closed = False
        #: Whether any ``run.log`` call or ``Metrics`` event has come in.
        self.has_metrics = False
        #: Callbacks are getting events at a moment that depended on the device or on a thread.
        self.delivering_late = False
        #: This is called once a watched name has been logged.
        self.on_watched: Callable[[], None] = lambda: None
        self.counter, self.hints, self._dispatcher, self._cuda = counter, hints, dispatcher, cuda
        self._pending: PendingQueue[_Call | tuple[Event, bool]] = PendingQueue(cuda)
        self._validate = Metrics.__pydantic_validator__.validate_python  # skips a Python __init__
        self._to_json = Metrics.__pydantic_serializer__.to_json
        self._due_hooks: deque[tuple[Any, ...]] = deque()
        self._announced: deque[Event] = deque()
        self._in_background = False
        self._last_flush = 0.0

    def log(
        self, values: dict[str, Any], n: Any, step: int | None, on_device: bool, known: bool
    ) -> None:
        """``known`` says that all the names are among the filter's ``known_metrics``."""
        with self.lock:
            if self.closed:
                raise self._closed_error()
            if not known:
                self.hints.names(values)
                self.has_metrics = True
            scope = self.scope
            own_step = step is not None
            step = self.counter.for_call(step, scope is not None)
            if scope is None:  # in a pass, only a step shows that the run is not hung
                cells = self.position.cells
                cells[STEP], cells[MOVES] = step, cells[MOVES] + 1
            elif not scope.training and scope.thread != threading.get_ident():
                scope = None  # a monitoring thread's values must not vanish into a mean
            watched = False
            if scope is None or scope.training:
                if not known:
                    values, taken = self.means.of_script(values)
                    self.watched.withdrawn |= taken
                    self.watched.see(values, in_pass=scope is not None)
                for name in self.watched.names:
                    if name in values:
                        watched = self.watched.boundary_due = True
            if not values:
                return
            if on_device or self._pending.items:
                self._queue(step, values, n, scope, own_step)
            else:
                fields = {"step": step, "time": time.time(), "values": values, "n": n}
                self._write_call(self._validate(fields), scope, own_step, known)
            if watched:
                self.on_watched()

    def emit(self, event: Event) -> None:
        """Records an event, with the current step and time unless it has its own."""
        with self.lock:
            if self.closed:
                raise self._closed_error()
            given, step, watched = event.model_fields_set, self.counter.value, False
            if isinstance(event, Metrics):
                self.has_metrics = True
                if "time" in given:  # it is history, and so not an evaluation of these weights
                    self._flush(wait=True)
                    self._write_event(event, own_step=True, evaluates=False)
                    return
                self.watched.see(event.values, in_pass=False)
                watched = not self.watched.names.isdisjoint(event.values)
                self.watched.boundary_due |= watched
            own_step = "step" in given and event.step != step
            stamps = {"step": step, "time": time.time()}
            event = event.model_copy(update={k: v for k, v in stamps.items() if k not in given})
            if self._pending.items and not event._persistent:  # an alert cannot wait for a device
                encode(event)  # so that a bad event fails at its own call
                self._pending.put((event.model_copy(deep=True), own_step))
                self._flush(wait=False)
            else:
                self._write_event(event, own_step)
            if watched:
                self.on_watched()

    def emit_pass_end(self, end: PassEnd) -> None:
        with self.lock, self.means.of_pass(end.phase, end.means) as means:
            if means:
                self.emit(Metrics(step=end.step, values=means))
            if end.steps:
                self.emit(end)

    def write_means(self) -> None:
        if self.means.is_waiting:
            with self.lock:
                self.means.flush()

    def write_other_ranks(self, *, all_are_here: bool = True) -> None:
        """Rank 0 records what the other ranks have sent, once they have all met it."""
        if self.others and self.writer.rank == 0:
            with self.lock:
                now = time.time()
                for event in self.others.merged(all_are_here=all_are_here):
                    stamped = event if event.time else event.model_copy(update={"time": now})
                    self._write_event(stamped, own_step=True, evaluates=False)

    def write_reserved(self, event: Event) -> None:
        """Writes an event that is not a part of the history, so that no callback hears of it."""
        with self.lock:
            self.writer.write(event.model_copy(update={"time": time.time()}))

    def mute(self) -> None:
        """From now on, only persistent events are recorded."""
        with self.lock:
            self.drain()
            self.filter.mute()

    def notify(self, hook: str, *arguments: object) -> None:
        """Calls a hook that is not about a recorded event."""
        with self.lock:
            self._dispatcher.call(hook, *arguments)

    def has_listener(self, hook: str) -> bool:
        return self._dispatcher.implements(hook)

    def notify_of_end(self, end: Event) -> None:
        """This holds no lock, because a callback may wait here for a thread that still records."""
        self._dispatcher.call("on_run_end", end)

    def announce(self, event: Event) -> None:
        """Has the next ``drain`` tell callbacks of an event that is in the log. It takes no lock."""
        self._announced.append(event)

    def drain(self) -> None:
        """Waits for the device. Afterwards the log and the callbacks have everything."""
        with self.lock:
            while self._announced:
                self._call_hook("on_record", self._announced.popleft())
            self._call_due_hooks()
            self._flush(wait=True)

    def enter_loops(self, *, muted: bool) -> None:
        with self.lock:
            self.drain()
            if not self.filter.in_loops:
                self.means.flush()
                self.means.begin_loops()
            self.filter.enter_loops(muted=muted, step=self.counter.value, time=time.time())

    def add_held_events(self) -> None:
        with self.lock:
            self.filter.add_held()

    def emit_with_file(self, store: Callable[[], FileEvent | _MediaFile], step: int | None) -> None:
        """Has ``store`` put a file in the run, and records its event. Only rank 0's are kept."""
        if self.writer.rank != 0:
            return
        try:
            event = store()
        except OSError as error:
            self.writer.count_lost()
            message = (
                f"could not keep a file in {self.writer.dir}: {error}. Training goes on without it."
            )
            self.hints.once(message, topic="files")
        else:
            self.writer.sync_later(event.path)
            self.emit(event if step is None else event.model_copy(update={"step": step}))

    def report_losses(self) -> None:
        with self.lock:
            if alert := self.writer.report_losses(self.counter.value):
                self._call_hook("on_record", alert)

    def enter_pass(self, phase: str, training: bool, sums: Sums) -> PassScope:
        self.scope = PassScope(phase, training, self.scope, sums)
        return self.scope

    def leave_pass(self, scope: PassScope) -> None:
        if self.scope is scope:
            self.scope = scope.outer

    def close(self, last_event: Callable[[], Event], *, drain: bool) -> None:
        with self.lock:
            if drain:
                self.drain()
            self.means.flush()
            self.closed = True
            self.writer.write(last_event())

    def _closed_error(self) -> UsageError:
        return UsageError(
            f"the run in {self.writer.dir} has ended; open it again with tracker.start(resume=True)"
        )

    def _queue(
        self, step: int, values: dict[str, Any], n: Any, scope: PassScope | None, own_step: bool
    ) -> None:
        names = [name for name, value in values.items() if type(value) is not float]
        tensors = list(map(values.__getitem__, names))
        if type(n) not in (int, float):
            tensors.append(n)
            n = None
        blanks = values | dict.fromkeys(names)
        self._pending.put(_Call(step, time.time(), blanks, names, n, scope, own_step), tensors)
        self._flush(wait=False)

    def _flush(self, *, wait: bool) -> None:
        if self.delivering_late:
            return  # a callback is logging, and the loop below will get to that
        self.delivering_late = True
        try:
            for item, numbers in self._pending.take(wait=wait):
                if not isinstance(item, _Call):
                    self._write_event(*item)
                elif numbers is None:
                    self.writer.count_lost()
                else:
                    item.values.update(zip(item.device_names, numbers, strict=False))
                    n = numbers[-1] if item.n is None else item.n
                    fields = {"step": item.step, "time": item.time, "values": item.values, "n": n}
                    self._write_call(self._validate(fields), item.scope, item.own_step)
        finally:
            self.delivering_late = False
            self._last_flush = time.monotonic()

    def _write_call(
        self, event: Metrics, scope: PassScope | None, own_step: bool, known: bool = False
    ) -> None:
        """This is the hot path: a ``run.log`` call whose numbers are all on the host."""
        values = event.values
        if scope is not None:
            scope.sums.add(values, event.n)
        if scope is None or scope.training:
            if known or self.filter.known_metrics.issuperset(values):
                # These names have been written before, so the line needs none of `encode`'s checks.
                self.writer.append(self._to_json(event) + b"\n")
            elif isinstance(kept := self.filter.write(event, own_step=own_step), Metrics):
                event = kept
                self.filter.note_known(kept)
            else:
                return
            if self.others:
                self.others.calls.append(event)
                if scope is None and self.others.is_overdue:
                    self.write_other_ranks(all_are_here=False)
            if self.watched.boundary_due or (scope is None and FALLBACK in values):
                self.watched.store(event.values, in_pass=scope is not None)
        elif self.filter.muted:
            return
        phase = None if scope is None else scope.phase
        if self._in_background or self._due_hooks:
            self._call_hook("on_log", event, phase)
        else:
            self._dispatcher.call("on_log", event, phase)

    def _write_event(self, event: Event, own_step: bool, evaluates: bool = True) -> None:
        if kept := self.filter.write(event, own_step=own_step):
            if evaluates and isinstance(kept, Metrics):
                self.watched.store(kept.values, in_pass=False)
            elif self.others:
                self.others.add(kept)
            self._call_hook("on_record", kept)

    def _call_hook(self, *call: Any) -> None:
        """Callbacks never run on the background thread. There the call waits for the next one."""
        self._due_hooks.append(call)
        if not self._in_background:
            self._call_due_hooks()

    def _call_due_hooks(self) -> None:
        was_late = self.delivering_late
        try:
            while self._due_hooks:
                self.delivering_late = was_late or len(self._due_hooks) > 1
                self._dispatcher.call(*self._due_hooks.popleft())
        finally:
            self.delivering_late = was_late

    def catch_up_in_background(self) -> None:
        """Writes the values that arrived while the loop was busy or stuck, and reports losses."""
        if not self.lock.acquire(timeout=_IDLE_SECONDS):
            return  # this thread also has the heartbeat to keep up
        self._in_background = True
        try:
            if self._pending.items and time.monotonic() - self._last_flush > _IDLE_SECONDS:
                self._flush(wait=False)
            self.report_losses()
            self.writer.save_metadata(_METADATA_EVERY_BYTES)
        finally:
            self._in_background = False
            self.lock.release()

    def reset_after_fork(self) -> None:
        """In a forked process events go straight to the file. The rest is left to the parent."""
        self.lock = threading.RLock()
        self.means = MeanCurves(self.writer.write, self.hints.once)
        self.filter = RerunFilter(Rerun(), self.writer.write)
        self.scope, self.others, self.on_watched = None, None, lambda: None
        self.delivering_late = self._in_background = False
        self._dispatcher = Dispatcher([])
        self._pending = PendingQueue(self._cuda)
        self._due_hooks.clear()
