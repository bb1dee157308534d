"""A two-rank job meets faults at random steps, under ``tracker run`` and under plain ``torchrun``."""

import json
import random
import socket
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import psutil

import tracker
from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results

_SCRIPT = str(Path(__file__).with_name("_faulty_job.py"))
_KINDS = ("kill", "GIL", "stop", "SIGTERM")
#: tracker ends a hang after this long, and torchrun's ranks give up on a collective after as long.
_TIMEOUT = 5
_STEP_SECONDS, _STEPS_PER_FAULT = 0.05, 60


def _launcher(name: str, faults: int) -> list[str]:
    if name == "tracker":
        return ["tracker", "run", "--nproc=2", "--restarts=3", f"--hang-timeout={_TIMEOUT}"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    return ["torch.distributed.run", "--nproc-per-node=2", f"--max-restarts={2 * faults}", *address]


def run_job(folder: Path, launcher: str, faults: int, disturbed: bool) -> dict[str, Any]:
    rng = random.Random(0)
    planned = {
        number * _STEPS_PER_FAULT + rng.randrange(10, _STEPS_PER_FAULT): (kind, rng.randrange(2))
        for number, kind in enumerate(rng.sample(_KINDS * -(-faults // len(_KINDS)), faults))
    }
    plan = {"faults": planned if disturbed else {}, "steps": (faults + 1) * _STEPS_PER_FAULT}
    plan |= {
        "step_seconds": _STEP_SECONDS,
        "collective_timeout": _TIMEOUT * (launcher != "tracker"),
    }
    (folder / "plan.json").write_text(json.dumps(plan))
    subprocess.run([sys.executable, "-m", *_launcher(launcher, faults), _SCRIPT], check=True)
    time.sleep(1)
    ours = {each.pid for each in [psutil.Process(), *psutil.Process().parents()]}
    here = [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder)]
    trace = [json.loads(line) for line in (folder / "trace").read_text().splitlines()]
    trained = [each for each in trace if each[1] == "trained"]
    lost: dict[str, list[float]] = {kind: [] for kind in _KINDS}
    for at, _, kind, _ in (each for each in trace if each[1] == "fault"):
        lost[kind].append(next(each[0] for each in trained if each[0] > at) - at)
    hangs = [each[3] for each in trace if each[1] == "fault" and each[2] in ("GIL", "stop")]
    failures = [each for each in tracker.load("run").events() if each.type == "failure"]
    named = [each.rank for each in failures if each.cause == "hang"]
    weights = tracker.checkpoints.read("run", "final")["model"]
    return {
        "seconds": trace[-1][0] - trained[0][0],
        "cold start": median(each[2] for each in trained),
        "lost": lost,
        "weights": [each.tolist() for each in weights.values()],
        "left": sum(each.pid not in ours for each in here),
        "wrongly named": sum(a != b for a, b in zip(hangs, named, strict=False)),
        "needless": len(trained) - 1 - sum(map(len, lost.values())),
    }


def measure(bench: Bench) -> Results:
    """Useful time through faults, beside torchrun."""
    faults = bench.size(50, 1)

    def run(launcher: str, disturbed: bool) -> dict[str, Any]:
        arguments = {"launcher": launcher, "faults": faults, "disturbed": disturbed}
        return bench.run(Job(run_job, arguments))

    calm, ours, theirs = run("tracker", False), run("tracker", True), run("torchrun", True)
    none = Target("≤", 0)
    for name, result in {"tracker": ours, "torchrun": theirs}.items():
        yield Figure(f"{name}: useful time", [100 * calm["seconds"] / result["seconds"]], "%")
        for kind, seconds in result["lost"].items():
            if seconds:
                target = Target("≤", 1.2) if (name, kind) == ("tracker", "kill") else None
                cold = [result["cold start"]] * len(seconds)
                label = f"{name}: from {kind} to the next step"
                yield Figure(label, seconds, "s", target, cold, "the script's cold start")
        yield Figure(f"{name}: other weights", [result["weights"] != calm["weights"]], "", none)
        yield Figure(f"{name}: processes left", [result["left"]], "", none)
    yield Figure("tracker: hangs with the wrong rank named", [ours["wrongly named"]], "", none)
    yield Figure("tracker: healthy jobs ended", [ours["needless"] + calm["needless"]], "", none)
