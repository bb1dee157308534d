"""Reads event files back with TensorBoard's own reader, and through its real server."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

import tracker

_UNSAMPLED = ",".join(f"{kind}=10000000" for kind in ("scalars", "images", "histograms", "text"))
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def accumulator(run_dir):
    """An ``EventAccumulator`` that has read all of a run's files and dropped nothing."""
    from tensorboard.backend.event_processing import event_accumulator

    reader = event_accumulator.EventAccumulator(
        str(Path(run_dir) / "tensorboard"), event_accumulator.STORE_EVERYTHING_SIZE_GUIDANCE
    )
    return reader.Reload()


def scalars(run_dir, system=False):
    """``{tag: [(step, value), ...]}`` in file order. A point written twice appears twice.

    Whether a run has readings of the machine depends on how long it took, so they are left out.
    """
    reader = accumulator(run_dir)
    return {
        tag: [(point.step, point.value) for point in reader.Scalars(tag)]
        for tag in reader.Tags()["scalars"]
        if system or not tag.startswith("system/")
    }


def logged_scalars(run_dir):
    """What ``scalars`` should give: the log's points, in TensorBoard's single precision."""
    record = tracker.load(run_dir)
    series = {name: record.metric(name) for name in record.names}
    return {
        name: [(int(s), float(np.float32(v))) for s, v in zip(one.steps, one.values, strict=True)]
        for name, one in series.items()
    }


class Server:
    """A running TensorBoard. ``run`` is a folder of event files, relative to its log folder."""

    def __init__(self, url):
        self.url = url

    def get(self, path, **query):
        """The JSON at ``/data/<path>``."""
        return json.loads(self.fetch(path, **query))

    def fetch(self, path, **query):
        address = f"{self.url}/data/{path}?{urllib.parse.urlencode(query)}"
        with _OPENER.open(address, timeout=60) as reply:
            return reply.read()

    def scalars(self, run="tensorboard"):
        """``{tag: [(step, value), ...]}`` as the dashboard has it now."""
        return {
            tag: [
                (step, float(np.float32(value)))
                for _, step, value in self.get("plugin/scalars/scalars", run=run, tag=tag)
            ]
            for tag in self.get("plugin/scalars/tags").get(run, {})
        }

    def settled_scalars(self, expected, run="tensorboard"):
        """``scalars`` once it equals ``expected``, as loading takes a while, or at the timeout."""
        return until(lambda: self.scalars(run), lambda found: found == expected)


def until(read, accept=bool, timeout=60):
    """The first result of ``read`` that is accepted, or else the last before the timeout."""
    deadline, found = time.monotonic() + timeout, None
    while True:
        with suppress(urllib.error.HTTPError):  # what has not been loaded yet is not found
            found = read()
        if accept(found) or time.monotonic() > deadline:
            return found
        time.sleep(0.1)


@contextmanager
def serve(logdir):
    """A real TensorBoard on loopback, with its default loader and no sampling."""
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", str(logdir)]
    command += ["--host", "127.0.0.1", "--port", "0", "--reload_interval", "1"]
    command += ["--samples_per_plugin", _UNSAMPLED]
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "output"
        with output.open("w") as file:
            process = subprocess.Popen(
                command,
                stdout=file,
                stderr=file,
                env={**os.environ, "TMPDIR": scratch},
                start_new_session=True,
            )
        try:
            found = until(
                lambda: re.search(r"http://127\.0\.0\.1:\d+", output.read_text()),
                lambda match: match or process.poll() is not None,
                timeout=180,
            )
            assert found, f"TensorBoard did not start:\n{output.read_text()}"
            yield Server(found[0])
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its data server too
            process.wait()
