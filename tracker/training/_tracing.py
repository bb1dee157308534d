"""Chrome traces: of a test drive before training, and of a range of real steps."""

from collections.abc import Callable
from time import perf_counter

import torch

from tracker import Run
from tracker._shared.tracing import Tracer
from tracker.events import Alert, Metrics


class Trace(Tracer):
    """Traces rank 0 from step ``first`` to ``last``."""

    def __init__(self, run: Run, name: str, first: int, last: int) -> None:
        super().__init__(run.log_artifact)
        self._rank, self._name, self._first, self._last = run.rank, name, first, last

    def before(self, step: int) -> None:
        if self._first <= step <= self._last and self._rank == 0:
            self.start()

    def after(self, step: int) -> None:
        if step >= self._last:
            self.keep()

    def keep(self) -> None:
        self.save(self._name)


def test_drive(run: Run, take_step: Callable[[], None], steps: int, device: torch.device) -> None:
    """Times ``steps`` steps and then traces as many, since the profiler slows them."""

    def seconds_for(count: int) -> float:
        began = perf_counter()
        for _ in range(count):
            take_step()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return perf_counter() - began

    seconds_for(1)  # the first one allocates and compiles
    seconds = seconds_for(steps) / steps
    trace = Trace(run, "test-drive", 1, steps)
    trace.before(1)
    try:
        seconds_for(steps)
        trace.keep()
    finally:
        trace.stop()
    run.emit(Metrics(values={"test_drive/step_seconds": seconds}))
    message = f"test drive: {seconds * 1000:.1f} ms a step; see the artifact traces/test-drive.json"
    run.emit(Alert(kind="test_drive", message=message, level="info"))
