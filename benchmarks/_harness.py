"""Running contenders in turn, each time in a fresh process and an empty folder."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from benchmarks._figures import Figure
from benchmarks._offline import OFFLINE

ROOT = Path(__file__).parents[1]
_LONGEST_SECONDS = 4 * 3600
_Size = TypeVar("_Size")

#: What a benchmark's ``measure`` gives: figures, and remarks to print under them.
Results = Iterator[Figure | str]
#: By contender, then by name, one number from each round.
Samples = dict[str, dict[str, list[float]]]


class WorkerError(Exception):
    """A measuring process ended without a result."""


@dataclass(frozen=True)
class Job:
    """A call of ``function(folder, **arguments)``, which returns a dict of numbers."""

    function: Callable[..., dict[str, Any]]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    #: The distribution that it needs in the peers' environment. Without one it runs in ours.
    peer: str = ""
    #: It takes part in only this many rounds.
    most_rounds: int = sys.maxsize


@dataclass
class Bench:
    scratch: Path
    quick: bool = False
    #: The peers' environment, and the versions installed there.
    peers_python: Path | None = None
    peers: Mapping[str, str] = field(default_factory=dict)
    #: Peers that a benchmark wanted and did not find.
    absent: set[str] = field(default_factory=set)

    def size(self, full: _Size, quick: _Size) -> _Size:
        return quick if self.quick else full

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def available(self, jobs: Mapping[str, Job]) -> dict[str, Job]:
        self.absent |= {job.peer for job in jobs.values() if job.peer} - self.peers.keys()
        return {name: job for name, job in jobs.items() if job.peer not in self.absent}

    def rounds(self, count: int, jobs: Mapping[str, Job]) -> Samples:
        """Every job once a round. The order is reversed each time, so none always goes first."""
        order = list(self.available(jobs).items())
        samples: Samples = {name: defaultdict(list) for name, _ in order}
        for index in range(self.size(count, 1)):
            for name, job in reversed(order) if index % 2 else order:
                if index < job.most_rounds:
                    for key, value in self.run(job).items():
                        samples[name][key].append(value)
        return {name: dict(numbers) for name, numbers in samples.items()}

    def run(self, job: Job, folder: Path | None = None) -> dict[str, Any]:
        """In ``folder``, or else in a new one that is removed afterwards."""
        own = self.folder()
        result, output = own / "result.json", own / "output.txt"
        python = self.peers_python if job.peer else sys.executable
        call = [job.function.__module__, job.function.__name__, json.dumps(job.arguments)]
        with output.open("wb") as file:
            process = subprocess.Popen(
                [str(python), "-m", "benchmarks._worker", str(result), *call],
                cwd=folder or own,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_LONGEST_SECONDS)
            if not result.exists():
                tail = output.read_text(errors="replace")[-3000:]
                raise WorkerError(f"{' '.join(call)} gave no result:\n{tail}")
            return dict(json.loads(result.read_text()))
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            shutil.rmtree(own, ignore_errors=True)

    def _environment(self) -> dict[str, str]:
        # Neither the user's plugins, servers and accounts nor the settings in their home apply.
        theirs = ("TRACKER_", "MLFLOW_", "WANDB_", "TRACKIO_", "AIM_", "HF_", "XDG_")
        kept = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
        kept.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled already
        return kept | OFFLINE | {"HOME": str(self.scratch), "PYTHONPATH": str(ROOT)}
