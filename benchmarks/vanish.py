"""Kills a run at an S3 URL at random moments, deletes its cache each time, and reruns it.

The store is moto's server on loopback. A kill takes the follower too, as the loss of a machine does.
"""

import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import tracker
from benchmarks._harness import Bench, Job, Results
from benchmarks._kills import KILLS_IN_A_RUN, add_up

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import jobs, processes, s3, tensorboard
from support.proxy import FaultProxy, Request

#: Each kill comes at most this many seconds after the first request with this method and path.
_MOMENTS = {
    "claiming": ("PUT", "/attempts/", 0.05),
    "sending the log": ("PUT", "/log/", 0.02),
    "sending a checkpoint": ("PUT", "/checkpoints/", 0.03),
    "pruning": ("DELETE", "/checkpoints/", 0.01),
    "anywhere": ("PUT", "/checkpoints/", 0.8),
}
_STEPS_PER_KILL = 10
_LONGEST_WAIT = 20.0


def _train(url: str, epochs: int, hold_at: int = 0) -> None:
    """``hold_at`` keeps an attempt from finishing the run while kills are still to come."""

    def during(run: tracker.Run, where: str) -> None:
        if hold_at:
            time.sleep(600 if run.step >= hold_at else 0.1)

    plugins = ["tensorboard", "stats", {"checkpoint": {"last_every_steps": 2}}]
    sizes = {"ballast": 2**16, "frozen": 2**19}
    jobs.train(url, epochs=epochs, during=during, plugins=plugins, deadline=300, **sizes)


def _until(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + _LONGEST_WAIT
    while not (met := bool(condition())) and time.monotonic() < deadline:
        time.sleep(0.001)
    return met


def _kill(job: Any, moment: str, requests: list[Request], rng: random.Random) -> bool:
    """Returns whether the moment came. If it does not, the kill comes later."""
    method, part, longest = _MOMENTS[moment]
    came = _until(lambda: any(r.method == method and part in r.path for r in list(requests)))
    time.sleep(rng.uniform(0, longest))
    with suppress(ProcessLookupError):
        os.killpg(job.pid, signal.SIGKILL)
    processes.wait_for(lambda: job.exitcode is not None and not processes.members(job.pid))
    return came


def _moments(kills: int, rng: random.Random) -> Iterator[str]:
    while kills > 0:
        yield from rng.sample(list(_MOMENTS), min(kills, len(_MOMENTS)))
        kills -= len(_MOMENTS)


def _weights(run: str | Path) -> list[bytes]:
    final = tracker.checkpoints.read(run, "final")
    return [tensor.numpy().tobytes() for tensor in final["model"].values()]


def _stats(run_dir: Path) -> list[str]:
    lines = (run_dir / "Stats").read_text().splitlines()
    return [line.partition(" (checkpoints/")[0] for line in lines if " time " not in line]


def run(kills: int = 200, seed: int = 0, endpoint: str = "") -> dict[str, Any]:
    """Counts, and under ``checks`` whether each promise held. ``endpoint`` is an S3 server to use."""
    epochs = (kills + 4) * _STEPS_PER_KILL // jobs.STEPS_PER_EPOCH
    rng, seen = random.Random(seed), Counter[str]()
    requests: list[Request] = []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        whole, cache, output = folder / "whole", folder / "cache", folder / "output.txt"
        endpoint = endpoint or stack.enter_context(s3.s3_server())
        proxy = stack.enter_context(FaultProxy(endpoint, rule=requests.append))
        url = f"s3://{(bucket := s3.new_bucket(endpoint))}/runs/a"
        machine = (s3.on_machine, s3.environment(proxy.uri, cache), _train, url, epochs)
        processes.exit_code(processes.launch(_train, whole, epochs), timeout=900)
        for number, moment in enumerate(_moments(kills, rng), 1):
            requests.clear()
            job = processes.launch(*machine, (number + 3) * _STEPS_PER_KILL, log=output)
            seen[moment if _kill(job, moment, requests, rng) else "anywhere"] += 1
            if job.exitcode != -signal.SIGKILL:
                raise RuntimeError(f"attempt {number} ended:\n{output.read_text()[-3000:]}")
            shutil.rmtree(cache)
        processes.exit_code(processes.launch(*machine, log=output), timeout=900)

        stack.enter_context(
            mock.patch.dict(os.environ, s3.environment(endpoint, folder / "reader"))
        )
        local, record = cache / "mirrored/s3" / bucket / "runs/a", tracker.load(url)
        stored = s3.client(endpoint).list_objects_v2(Bucket=bucket, Prefix="runs/a/checkpoints/")
        kept = tracker.checkpoints.kept(url)
        needed = {each.path for each in kept} | {part.path for each in kept for part in each.parts}
        checks = {
            "finished": record.status == "finished",
            "weights": _weights(url) == _weights(whole),
            "load": jobs.points(url) == jobs.points(whole),
            "tensorboard": tensorboard.scalars(local) == tensorboard.logged_scalars(whole),
            "stats": _stats(local) == _stats(whole),
            "files": processes.cli("check", url).returncode == 0,
            "nothing left over": stored["KeyCount"] == len(needed),
            "no warning": output.read_text() == "",
        }
        steps = {event.step for event in record.events() if event.type == "start"}
        return {"kills": kills, **seen, "steps resumed from": len(steps - {0}), "checks": checks}


def kill_repeatedly(folder: Path, kills: int, seed: int) -> dict[str, Any]:
    return run(kills, seed)


def measure(bench: Bench) -> Results:
    """SIGKILL at random moments, with the disk lost each time."""
    kills, seeds = bench.size(KILLS_IN_A_RUN // 2, 2), range(bench.size(40, 1))
    yield from add_up(bench.run(Job(kill_repeatedly, {"kills": kills, "seed": n})) for n in seeds)
