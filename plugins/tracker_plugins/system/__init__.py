"""Samples the machine on a thread of its own."""

import os
import threading
from collections.abc import Callable
from pathlib import Path

from pydantic import Field

from tracker import Run, hookimpl, plugin
from tracker.events import SystemSample
from tracker_plugins._forks import no_fork

#: The thread waits this long before it imports, so as not to slow the start, and again to sample.
_FIRST_PAUSE = 0.5
_CLOSE_TIMEOUT = 0.5


class System:
    """Records the CPU, memory, disk and GPU use of each node."""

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
        if is_first_on_node(run.rank):
            self._ended = threading.Event()
            self._thread = sample(self._options, run.rank, run.dir, run.emit, self._ended)

    @hookimpl
    def on_run_end(self) -> None:
        if self._thread:
            self._ended.set()
            self._thread.join(_CLOSE_TIMEOUT)  # a driver or a file system may hang


def is_first_on_node(rank: int) -> bool:
    return rank == 0 or os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID")) == "0"


def sample(
    options: System.Options,
    rank: int,
    folder: Path,
    emit: Callable[[SystemSample], None],
    ended: threading.Event,
) -> threading.Thread:
    """Starts a thread that passes on this node's readings until ``ended`` is set."""
    node = os.environ.get("GROUP_RANK") or os.environ.get("SLURM_NODEID") or rank
    prefix, name = (f"node{node}/", os.uname().nodename) if rank else ("", "")

    def work() -> None:
        pause = min(options.interval, _FIRST_PAUSE)
        if ended.wait(pause):
            return
        try:
            with no_fork:
                from tracker_plugins.system._readings import Host, gpu_reader

            host = Host(folder)
            with gpu_reader() as read_gpus:
                while not ended.wait(pause):
                    values = {prefix + k: v for k, v in (host.read() | read_gpus()).items()}
                    if not ended.is_set():
                        emit(SystemSample(values=values, host=name))
                    pause = options.interval
        except Exception as error:
            if not ended.is_set():
                plugin.warn(f"plugin 'system' is switched off: {error!r}")

    thread = threading.Thread(target=work, name="tracker-system", daemon=True)
    thread.start()
    return thread
