"""Kills a real training process at random moments, reruns it, and compares with no crash at all.

``python -m benchmarks.crash [KILLS] [--faulty]``. Each attempt is forked from a server that has
imported torch, so that the time goes on training and resuming rather than on imports.
"""

import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import click

import tracker

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import jobs, mlflow_server, processes, tensorboard
from support.proxy import FaultProxy

_FAULTS = {"delay": 0.1, "drop": 0.1, 429: 0.1, 503: 0.1}
_MOMENTS = {"anywhere": 4, "start": 1, "resume": 1, "save": 3, "delivered": 1}
_STEPS_PER_KILL = 10


def _train(run_dir: Path, epochs: int, uri: str | None, pause: float = 0, hold_at: int = 0) -> None:
    """``hold_at`` keeps an attempt from finishing the run while kills are still to come."""

    def during(run: tracker.Run, where: str) -> None:
        time.sleep(600 if hold_at and run.step >= hold_at else pause)

    plugins: list[object] = ["tensorboard", "stats", {"checkpoint": {"last_every_steps": 3}}]
    plugins += [{"mlflow": {"uri": uri}}] if uri else []
    options = {"plugins": plugins, "loader": {"workers": 1}, "deadline": 300}
    options |= {"ballast": 2**20, "frozen": 2**20}
    jobs.train(run_dir, epochs=epochs, during=during, **options)


def _until(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)


def _attempt_in_mlflow(run_dir: Path) -> int:
    cursors = (json.loads(path.read_bytes()) for path in run_dir.glob("sinks/mlflow*.json"))
    return max((cursor["done"][0] for cursor in cursors), default=0)


def _await_moment(moment: str, run_dir: Path, pid: int, rng: random.Random) -> None:
    """Each moment counts from a sign of the attempt, so that a busy machine meets the same ones."""

    def fresh(folder: str, pattern: str, seconds: float) -> None:
        old = set(run_dir.glob(f"{folder}/{pattern}"))
        _until(lambda: set(run_dir.glob(f"{folder}/{pattern}")) - old, seconds)

    if moment == "start":
        time.sleep(rng.uniform(0, 0.12))
    elif moment == "resume":
        fresh("log", "*.jsonl", 60)
        time.sleep(rng.uniform(0, 0.12))
    elif moment == "save":
        fresh("checkpoints", "*.partial", 60)
        time.sleep(rng.uniform(0, 0.008))
    elif moment == "end":
        fresh("checkpoints", "*final*", 120)
    elif moment == "delivered":  # late enough for MLflow to hold points that will be abandoned
        before = len(list(run_dir.glob("log/*.jsonl")))
        _until(lambda: _attempt_in_mlflow(run_dir) > before, 60)
        time.sleep(rng.uniform(0, 1))
    else:
        _until(lambda: _has_stepped(run_dir, pid), 60)
        time.sleep(rng.uniform(0, 0.4))


def _kill_repeatedly(
    run_dir: Path, uri: str, kills: int, epochs: int, rng: random.Random
) -> tuple[list[int], Counter[str]]:
    pids, seen = [], Counter[str]()
    moments = [*_MOMENTS, *rng.choices(list(_MOMENTS), list(_MOMENTS.values()), k=kills)]
    for index, moment in enumerate([*rng.sample(moments[: kills - 1], kills - 1), "end"], 1):
        pause = {"delivered": 0.3, "anywhere": 0.03}.get(moment, 0.002)
        hold_at = 0 if moment == "end" else index * _STEPS_PER_KILL
        log = run_dir.with_name("output.txt")
        job = processes.launch(_train, run_dir, epochs, uri, pause, hold_at, log=log)
        pids.append(job.pid)
        _await_moment(moment, run_dir, job.pid, rng)
        # Half the time the follower and the loader's worker are left to notice by themselves.
        if rng.random() < 0.5:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
        job.kill()
        if processes.exit_code(job) != -signal.SIGKILL:
            raise RuntimeError(f"attempt {index} ended by itself:\n{log.read_text()[-3000:]}")
        seen["in mid-save"] += any(run_dir.glob(f"checkpoints/.{job.pid}-*"))
        seen["before its first step"] += not _has_stepped(run_dir, job.pid)
    return pids, seen


def _has_stepped(run_dir: Path, pid: int) -> bool:
    text = b"".join(path.read_bytes() for path in sorted(run_dir.glob("log/*.jsonl"))[-1:])
    return b'"pid":%d,' % pid in text and b'"values":{"loss"' in text


def _stats(run_dir: Path) -> list[str]:
    lines = (run_dir / "Stats").read_text().splitlines()
    return [line.partition(" (checkpoints/")[0] for line in lines if " time " not in line]


def _state(run_dir: Path) -> list[Any]:
    final = tracker.checkpoints.read(run_dir, "final")
    return [tensor.numpy().tobytes() for tensor in final["model"].values()]


def run(kills: int = 200, seed: int = 0, faulty: bool = False, uri: str = "") -> dict[str, Any]:
    """Counts, and under ``checks`` whether each promise held. ``uri`` is an MLflow server to use."""
    epochs = (kills + 1) * _STEPS_PER_KILL // jobs.STEPS_PER_EPOCH
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        whole, crashed = folder / "whole", folder / "crashed"
        uri = uri or stack.enter_context(mlflow_server.mlflow_server(folder / "mlflow"))
        proxy = stack.enter_context(FaultProxy(uri, chances=_FAULTS, delay=0.3, seed=seed))
        address = proxy.uri if faulty else uri
        processes.exit_code(processes.launch(_train, whole, epochs, None), timeout=900)
        pids, seen = _kill_repeatedly(crashed, address, kills, epochs, random.Random(seed))
        if tracker.load(crashed).status == "finished":  # the last kill came just too late
            processes.cli("sync", crashed, "-o", f"mlflow.uri={address}", check=True)
        else:
            pids.append((job := processes.launch(_train, crashed, epochs, address)).pid)
            processes.exit_code(job, timeout=900)
        _until(lambda: not processes.members(*pids), 30)

        expected, shown = jobs.points(whole), tensorboard.logged_scalars(whole)
        with tensorboard.serve(crashed) as server:
            served = server.settled_scalars(shown)
        checks = {
            "weights": _state(crashed) == _state(whole),
            "load": jobs.points(crashed) == expected,
            "mlflow": mlflow_server.mlflow_points(uri, crashed) == expected,
            "tensorboard": served == shown == tensorboard.scalars(crashed),
            "stats": _stats(crashed) == _stats(whole),
            "files": processes.cli("check", crashed).returncode == 0,
            "no process left": not processes.members(*pids),
        }
        return {
            "kills": kills,
            **seen,
            "points": sum(map(len, expected.values())),
            "MLflow runs replaced": len(mlflow_server.mlflow_runs(uri, crashed, deleted=True)),
            "faults injected": sum(count for fault, count in proxy.counts.items() if fault),
            "checks": checks,
        }


@click.command()
@click.argument("kills", default=200, type=click.IntRange(min=5))
@click.option("--seed", default=0)
@click.option("--faulty", is_flag=True, help="Put a proxy that injects faults before MLflow.")
def _main(kills: int, seed: int, faulty: bool) -> None:
    from benchmarks import crash  # by this name, so that the attempts can import `_train`

    result = crash.run(kills, seed, faulty)
    click.echo(result)
    sys.exit(not all(result["checks"].values()))


if __name__ == "__main__":
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true", OMP_NUM_THREADS="1")
    _main()
