"""A made-up run for ``tracker.testing``, with a real log and deliveries that can crash."""

import gc
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from tracker._delivery.delivery import Delivery
from tracker._log.liveness import RunLock
from tracker._log.writer import LogWriter
from tracker._shared.plugins import Plugin
from tracker.events import Config, End, EpochEnd, Event, Metrics, PassEnd, Start, Tags, Text

#: The moment of a crash: ``before`` or ``after``, and the name of a hook.
Crash = tuple[str, str]

_STEPS = 3
_FIRST_TIME = 1_700_000_000.0
_TIMEOUT_SECONDS = 30.0


class _SimulatedCrash(BaseException):
    pass


class _CrashingDelivery(Delivery):
    """Stops dead before or after one hook, as a killed process would."""

    crash: Crash | None = None

    def _call(self, hook: str, *arguments: object) -> Any:
        if self.crash == ("before", hook):
            raise _SimulatedCrash
        result = super()._call(hook, *arguments)
        if self.crash == ("after", hook):
            raise _SimulatedCrash
        return result


class ScriptedRun:
    """Owns a run folder with its writer and lock. Its events have fixed times, so copies are equal."""

    def __init__(self, run_dir: Path, make_sink: Callable[[], Plugin]) -> None:
        self.dir = run_dir
        self._make_sink = make_sink
        self._id = uuid.uuid4().hex
        self._events: list[Event] = []
        self._attempt = self._step = 0
        self._open: tuple[LogWriter, RunLock] | None = None
        #: This is kept alive, because collecting it would flush buffers that a killed process loses.
        self._last_delivery: Delivery | None = None
        run_dir.mkdir(parents=True)
        self.resume().add(Config(values={"lr": 0.5, "model": {"width": 8}}), Tags(tags={"a": "b"}))

    def resume(self, after_epoch: int | None = None) -> Self:
        self._attempt += 1
        from_step = None if after_epoch is None else after_epoch * _STEPS
        self._step = self._step if from_step is None else from_step
        start = Start(
            step=self._step, run_id="", attempt=self._attempt, name="a run", from_step=from_step
        )
        return self.add(start)

    def add(self, *events: Event) -> Self:
        for event in events:
            event = event.model_copy(update={"time": _FIRST_TIME + len(self._events)})
            self._events.append(event)
            if isinstance(event, Start):
                lock = RunLock(self.dir)
                writer = LogWriter(self.dir, event.model_copy(update={"run_id": self._id}))
                self._open = writer, lock
                continue
            assert self._open is not None
            self._open[0].write(event)
            if isinstance(event, End):
                self.release()
        return self

    def copy_of(self, other: "ScriptedRun") -> Self:
        """Makes this new run's log the same as the other's, but for the id."""
        return self.add(*other._events[len(self._events) :])

    def epoch(self, number: int, values: Mapping[str, float]) -> Self:
        self._step = step = number * _STEPS
        self.add(*(Metrics(step=step - back, values=dict(values)) for back in range(_STEPS)[::-1]))
        for phase in ("train", "valid"):
            means = {f"{phase}/{name}": value for name, value in values.items()}
            end = PassEnd(
                step=step,
                phase=phase,
                epoch=number,
                steps=_STEPS,
                seconds=2.0,
                data_seconds=0.5,
                means=dict(values),
                weights=dict.fromkeys(values, float(_STEPS)),
            )
            self.add(Metrics(step=step, values=means), end)
        return self.add(
            Text(step=step, name="sample", text=f"epoch {number}: {list(values.values())}"),
            EpochEnd(step=step, epoch=number, seconds=4.0, total_seconds=4.0 * number),
        )

    def epochs(self, *numbers: int, shift: float = 0.0) -> Self:
        for number in numbers:
            self.epoch(number, {"loss": 16.0 - number + shift})
        return self

    def end(self, status: Literal["finished", "failed", "killed"] = "finished") -> Self:
        return self.add(End(step=self._step, status=status))

    def deliver(self, *, from_start: bool = False, crash: Crash | None = None) -> Self:
        """Delivers the log to a new instance of the sink, as after a restart of the follower."""
        self._last_delivery = delivery = _CrashingDelivery(self.dir, self._make_sink())
        delivery.crash = crash
        with suppress(_SimulatedCrash):
            delivery.catch_up(from_start=from_start, timeout=_TIMEOUT_SECONDS)
        return self

    def drop_crashed_sink(self) -> Self:
        """Closes what a crashed instance held, as the end of its process would."""
        self._last_delivery = None
        gc.collect()
        return self

    def release(self) -> None:
        if self._open:
            (writer, lock), self._open = self._open, None
            writer.close()
            lock.release()
