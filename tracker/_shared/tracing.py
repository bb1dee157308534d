"""Records a Chrome trace with torch's profiler, and keeps it with a run."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import profile


class Tracer:
    """Owns the profiler while a trace is under way. ``keep`` is the run's ``log_artifact``."""

    def __init__(self, keep: Callable[[str, str], object]) -> None:
        self._keep = keep
        self._profile: profile | None = None

    def start(self) -> None:
        """Does nothing while any profiler is running, since torch allows only one."""
        if not torch._C._autograd._profiler_enabled():
            self._profile = profile(record_shapes=True, acc_events=True)
            self._profile.start()

    def stop(self) -> profile | None:
        """Ends the trace without keeping it."""
        stopped, self._profile = self._profile, None
        if stopped:
            stopped.stop()
        return stopped

    def save(self, name: str) -> None:
        """Ends the trace, and keeps it as ``traces/NAME.json``."""
        if stopped := self.stop():
            with tempfile.TemporaryDirectory() as folder:
                stopped.export_chrome_trace(path := str(Path(folder, "trace.json")))
                self._keep(path, f"traces/{name}.json")
