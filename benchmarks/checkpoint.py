"""How long a checkpoint holds the loop."""

import os
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results
from benchmarks.saving import change

_TENSORS = 30
_SAVES = 3
#: Training comes before any save, and meanwhile tracker reserves its buffers in the background.
_STEPS_BEFORE = 5


def _model(megabytes: float, device: str) -> Any:
    import torch

    size = int(megabytes * 1e6 / 4 / _TENSORS)
    return torch.nn.ParameterList(torch.rand(size, device=device) for _ in range(_TENSORS))


def now(device: str) -> float:
    """Once the device is done: copies that are queued there hold the next step up too."""
    import torch

    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _first_and_later(seconds: list[float]) -> dict[str, float]:
    return {"first": 1e3 * seconds[0], "later": 1e3 * median(seconds[1:])}


def torch_saves(folder: Path, megabytes: float, device: str) -> dict[str, float]:
    import torch

    model, holds = _model(megabytes, device), []
    for index in range(_SAVES):
        began = now(device)
        with (folder / f"{index}.pt").open("wb") as file:
            torch.save(model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())
        holds.append(now(device) - began)
    return _first_and_later(holds)


def tracker_saves(folder: Path, megabytes: float, device: str) -> dict[str, float]:
    import tracker
    from benchmarks._runs import wait_for_sinks

    model, holds = _model(megabytes, device), []
    plugins = ["console", "tensorboard", "stats", {"checkpoint": {"final": False, "keep_last": 1}}]
    with tracker.start(folder / "run", plugins=plugins) as run:
        run.attach(model=model)
        wait_for_sinks(run.dir)
        steps = run.steps(range(_STEPS_BEFORE + _SAVES))
        for _ in range(_STEPS_BEFORE):
            next(steps)
            time.sleep(min(1.0, megabytes / 500) / _STEPS_BEFORE)
        for _ in range(_SAVES):
            change(model)
            step, began = run.step, now(device)
            run.request_checkpoint()
            next(steps)
            holds.append(now(device) - began)
            # Training would go on here. Saves that come faster than the disk wait for each other.
            while not (saved := [c for c in tracker.checkpoints.kept(run.dir) if c.step == step]):
                if time.perf_counter() > began + 300:
                    raise TimeoutError(f"the checkpoint of step {step} did not appear")
                time.sleep(0.05)
            if saved[0].size < 0.99e6 * megabytes:
                raise AssertionError(f"the checkpoint has only {saved[0].size} bytes")
            while len(list((run.dir / "checkpoints").glob("*.pt"))) > 1:
                time.sleep(0.05)  # the old file is still being removed
    return _first_and_later(holds)


def holds(bench: Bench, megabytes: float, device: str, target: Target) -> Results:
    arguments = {"megabytes": megabytes, "device": device}
    jobs = {"torch": Job(torch_saves, arguments), "ours": Job(tracker_saves, arguments)}
    theirs, ours = bench.rounds(3, jobs).values()
    for key, which in {"first": "first save", "later": "later saves"}.items():
        yield Figure(f"{megabytes:,g} MB, {which}: torch.save with fsync", theirs[key], "ms")
        label = f"{megabytes:,g} MB, {which}: tracker"
        yield Figure(label, ours[key], "ms", target, theirs[key], "torch.save")


def measure(bench: Bench) -> Results:
    """A checkpoint's hold on the loop."""
    yield from holds(bench, bench.size(500, 2), "cpu", Target("≤", 1 / 3))
