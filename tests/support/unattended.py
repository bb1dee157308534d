"""Jobs under ``tracker run``, each in a folder of its own, so that several can wait side by side."""

import subprocess
import sys
from pathlib import Path

import psutil
import torch

import tracker
from support.processes import wait_for

SCRIPT = Path(__file__).with_name("unattended_job.py")


class Job:
    def __init__(self, folder, flags, *arguments, script=SCRIPT, launcher=("tracker", "run")):
        folder.mkdir(exist_ok=True)
        self.folder, self._output = folder, folder / f"output-{id(self)}"
        command = [
            sys.executable,
            "-m",
            *launcher,
            *flags.split(),
            str(script),
            *map(str, arguments),
        ]
        with self._output.open("w") as file:
            self.process = subprocess.Popen(
                command, cwd=folder, stdin=subprocess.PIPE, stdout=file, stderr=file
            )

    def wait(self):
        try:
            return self.process.wait(240)
        finally:
            self.end()

    def end(self):
        self.process.kill()
        self.process.stdin.close()
        self.process.wait()

    def until(self, kind, condition=lambda event: True, run=None):
        def found():
            assert self.process.poll() is None, self.output
            if run or any(self.folder.glob("runs/*/log/0001.jsonl")):
                try:
                    return next(filter(condition, self.events(kind, run)), None)
                except tracker.errors.LogError:
                    return None
            return None

        return wait_for(found, pause=0.2)

    @property
    def output(self):
        return self._output.read_text()

    @property
    def starts(self):
        return sum(rank in ("0", "alone") for rank in (self.folder / "starts").read_text().split())

    @property
    def dir(self):
        (only,) = (self.folder / "runs").iterdir()
        return only

    def events(self, kind, run=None):
        return [event for event in tracker.load(run or self.dir).events() if event.type == kind]

    def result(self, run=None):
        """The final weights, and every curve."""
        record = tracker.load(run := run or self.dir)
        weights = tracker.checkpoints.read(run, "final")["model"]
        curves = {name: record.metric(name) for name in record.names}
        curves = {name: (list(each.steps), list(each.values)) for name, each in curves.items()}
        return torch.cat([each.flatten() for each in weights.values()]).tolist(), curves

    def processes_left(self):
        found = psutil.process_iter(["cwd", "status"])
        return [each for each in found if each.info["cwd"] == str(self.folder)]
