"""Samples the machine on a thread of its own."""

import threading

from pydantic import Field

from tracker import Run, hookimpl, plugin
from tracker.events import SystemSample
from tracker_plugins._forks import no_fork

#: The thread waits this long before it imports, so as not to slow the start, and again to sample.
_FIRST_PAUSE = 0.5
_CLOSE_TIMEOUT = 0.5


class System:
    """Records the CPU, memory, disk and GPU use of rank 0's machine."""

    class Options(plugin.Options):
        interval: float = Field(
            default=10.0, ge=0.05, le=86_400, description="Seconds between samples."
        )

    def __init__(self, options: Options) -> None:
        """Owns the sampling thread, from the start of the run to its end."""
        self._options = options
        self._thread: threading.Thread | None = None

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        if run.rank == 0:
            self._ended = threading.Event()
            self._thread = threading.Thread(
                target=self._sample, args=(run, self._ended), name="tracker-system", daemon=True
            )
            self._thread.start()

    @hookimpl
    def on_run_end(self) -> None:
        if self._thread:
            self._ended.set()
            self._thread.join(_CLOSE_TIMEOUT)  # a driver or a file system may hang

    def _sample(self, run: Run, ended: threading.Event) -> None:
        pause = min(self._options.interval, _FIRST_PAUSE)
        if ended.wait(pause):
            return
        try:
            with no_fork:
                from tracker_plugins.system._readings import Host, gpu_reader

            host = Host(run.dir)
            with gpu_reader() as read_gpus:
                while not ended.wait(pause):
                    sample = SystemSample(values=host.read() | read_gpus())
                    if not ended.is_set():
                        run.emit(sample)
                    pause = self._options.interval
        except Exception as error:
            if not ended.is_set():
                plugin.warn(f"plugin 'system' is switched off: {error!r}")
