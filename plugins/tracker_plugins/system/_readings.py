"""Reads the machine's load in percent, bytes and watts, leaving out what it does not report."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from tracker_plugins._forks import no_fork

Readings = dict[str, float]


class Host:
    """Owns the previous CPU and disk counters, so that rates cover the time since the last read."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._processes: dict[psutil.Process, psutil.Process] = {}
        self._disk: tuple[float, Any] | None = None
        self.read()

    def read(self) -> Readings:
        readings: Readings = {}
        for source in (
            self._cpu,
            self._memory,
            self._own_processes,
            self._disk_space,
            self._disk_rates,
        ):
            with suppress(OSError, NotImplementedError, psutil.Error):
                readings |= source()
        return readings

    def _cpu(self) -> Readings:
        return {"cpu/utilization": psutil.cpu_percent()}

    def _memory(self) -> Readings:
        memory = psutil.virtual_memory()
        return {
            "memory/used": memory.total - memory.available,
            "memory/available": memory.available,
        }

    def _own_processes(self) -> Readings:
        """Sums over this process and its children, such as DataLoader workers."""
        me = psutil.Process()
        # An object remembers its process's previous CPU time, so the old ones are kept.
        family = [me, *me.children(recursive=True)]
        self._processes = {process: self._processes.get(process, process) for process in family}
        cpu = memory = 0.0
        for process in self._processes.values():
            with suppress(psutil.Error), process.oneshot():
                cpu += process.cpu_percent()
                memory += process.memory_info().rss
        return {"process/cpu_utilization": cpu, "process/memory": memory}

    def _disk_space(self) -> Readings:
        return {"disk/free": psutil.disk_usage(str(self._folder)).free}

    def _disk_rates(self) -> Readings:
        now, counters = time.monotonic(), psutil.disk_io_counters()
        if counters is None:
            return {}
        previous, self._disk = self._disk, (now, counters)
        if previous is None:
            return {}
        then, before = previous
        return {
            "disk/read_rate": (counters.read_bytes - before.read_bytes) / (now - then),
            "disk/write_rate": (counters.write_bytes - before.write_bytes) / (now - then),
        }


@contextmanager
def gpu_reader() -> Iterator[Callable[[], Readings]]:
    """Yields a function that reads every NVIDIA GPU. NVML needs no CUDA context or GPU memory."""
    try:
        with no_fork:
            import pynvml

        pynvml.nvmlInit()
    except Exception:  # no package, no driver or no GPU
        yield dict
        return
    try:
        yield lambda: _read_gpus(pynvml)
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _read_gpus(nvml: Any) -> Readings:
    queries: dict[str, Callable[[Any], float]] = {
        "utilization": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
        "memory": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used,
        "power": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    }
    readings = {}
    with suppress(nvml.NVMLError):
        for index in range(nvml.nvmlDeviceGetCount()):
            for name, query in queries.items():
                with suppress(nvml.NVMLError):  # as for utilization under MIG
                    readings[f"gpu/{index}/{name}"] = query(nvml.nvmlDeviceGetHandleByIndex(index))
    return readings
