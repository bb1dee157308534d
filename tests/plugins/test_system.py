import os
import shutil
import subprocess
import sys
import threading

import psutil
import pynvml
import pytest

import tracker
from tracker.events import SystemSample
from tracker_plugins.system import _readings


class Samples:
    """Lets a test wait for a sample."""

    def __init__(self, accept):
        self.accept, self.seen = accept, threading.Event()

    @tracker.hookimpl
    def on_record(self, event):
        if isinstance(event, SystemSample) and self.accept(event.values):
            self.seen.set()


def sampled(folder, accept=bool):
    samples = Samples(accept)
    with tracker.start(folder, plugins=[{"system": {"interval": 0.05}}, samples]) as run:
        run.log(loss=1.0, step=7)
        assert samples.seen.wait(60)
    return [event for event in tracker.load(folder).events() if isinstance(event, SystemSample)]


def test_samples_reach_the_log_and_the_thread_ends(run_dir):
    values = sampled(run_dir)[-1].values

    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert values["memory/used"] + values["memory/available"] == pytest.approx(total, rel=0.01)
    assert values["disk/free"] == pytest.approx(shutil.disk_usage(run_dir).free, abs=2**32)
    assert 0 <= values["cpu/utilization"] <= 100
    assert values["process/memory"] > 10 * 2**20
    assert tracker.load(run_dir).names == ["loss"]
    for thread in threading.enumerate():
        if thread.name == "tracker-system":
            thread.join(30)
            assert not thread.is_alive()


def test_the_process_readings_include_workers(run_dir):
    script = "data = b'x' * 2**27\nprint(flush=True)\ninput()"
    host = _readings.Host(run_dir)
    before = host.read()["process/memory"]
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as worker:
        try:
            worker.stdout.readline()
            assert host.read()["process/memory"] > before + 2**26
        finally:
            worker.kill()
    assert host.read()["process/memory"] < before + 2**26


def test_a_reading_that_fails_leaves_the_others(run_dir, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(psutil, "disk_usage", refuse)
    monkeypatch.setattr(psutil, "disk_io_counters", lambda: None)
    values = sampled(run_dir)[-1].values
    assert "memory/used" in values
    assert not [name for name in values if name.startswith("disk/")]


def test_gpu_readings_skip_what_a_card_does_not_report(run_dir, monkeypatch):
    def power(gpu):
        if gpu == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return 250_500

    driver = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUtilizationRates": lambda gpu: pynvml.c_nvmlUtilization_t(gpu=90 + gpu),
        "nvmlDeviceGetMemoryInfo": lambda gpu: pynvml.c_nvmlMemory_t(used=2**30),
        "nvmlDeviceGetPowerUsage": power,
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    values = sampled(run_dir)[-1].values
    assert {name: value for name, value in values.items() if name.startswith("gpu/")} == {
        "gpu/0/utilization": 90,
        "gpu/0/memory": 2**30,
        "gpu/0/power": 250.5,
        "gpu/1/utilization": 91,
        "gpu/1/memory": 2**30,
    }


@pytest.mark.gpu
def test_a_real_gpu_is_sampled(run_dir):
    import torch

    held = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    values = sampled(run_dir)[-1].values
    used = [v for name, v in values.items() if name.startswith("gpu/") and "memory" in name]
    assert max(used) >= held.numel()
