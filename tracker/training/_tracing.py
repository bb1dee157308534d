"""Chrome traces: of a test drive before training, and of a range of real steps."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import torch
from torch.profiler import profile

from tracker import Run
from tracker.events import Alert, Metrics


class Trace:
    """Owns rank 0's profiler from step ``first`` to ``last``, and logs its trace as an artifact."""

    def __init__(self, run: Run, name: str, first: int, last: int) -> None:
        self._run, self._name, self._first, self._last = run, name, first, last
        self._profile: profile | None = None

    def before(self, step: int) -> None:
        if self._profile is None and self._first <= step <= self._last and self._run.rank == 0:
            self._profile = profile(record_shapes=True, acc_events=True)
            self._profile.start()

    def after(self, step: int) -> None:
        if step >= self._last:
            self.keep()

    def stop(self) -> profile | None:
        stopped, self._profile = self._profile, None
        if stopped:
            stopped.stop()
        return stopped

    def keep(self) -> None:
        if stopped := self.stop():
            with tempfile.TemporaryDirectory() as folder:
                stopped.export_chrome_trace(path := str(Path(folder, "trace.json")))
                self._run.log_artifact(path, f"traces/{self._name}.json")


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
