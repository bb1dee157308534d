"""What a save costs when 99% of the model is frozen, beside the same model when all of it trains."""

import threading
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results
from benchmarks.saving import change, training_step

_TENSORS = 100


def save_often(folder: Path, megabytes: float, trained: int, saves: int) -> dict[str, float]:
    """Stretches of steps with a save and without one alternate. The first save is left out."""
    import torch

    import tracker

    torch.set_num_threads(1)
    size = int(megabytes * 1e6 / 4 / _TENSORS)
    model = torch.nn.ParameterList(torch.rand(size) for _ in range(_TENSORS))
    step, process, rows = training_step(), psutil.Process(), []
    plugins = [{"checkpoint": {"final": False, "last_every_minutes": None}}]
    with tracker.start(folder / "run", plugins=plugins, transient=["rows"]) as run:
        run.attach(model=model)
        steps = run.steps(range(10**9))

        def stretch(least: int) -> tuple[float, int]:
            began, count = time.perf_counter(), 0
            while count < least or any(t.name == "tracker-save" for t in threading.enumerate()):
                next(steps)
                step()
                count += 1
            return time.perf_counter() - began, count

        stretch(int(megabytes))
        for _ in range(1 + saves):
            change(model[:trained])
            run.request_checkpoint()
            before = process.io_counters().write_chars
            seconds, count = stretch(10)
            written = (process.io_counters().write_chars - before) / 1e6 / megabytes
            saved = tracker.checkpoints.find(run.dir)
            lost = seconds - stretch(count)[0]
            rows.append((100 * written, 1e3 * lost, 1e3 * saved.seconds, 1e3 * saved.write_seconds))
    columns = zip(("written", "lost", "held", "writing"), zip(*rows[1:], strict=True), strict=True)
    return {name: median(numbers) for name, numbers in columns}


def measure(bench: Bench) -> Results:
    """Saves of a model that is 99% frozen."""
    common = {"megabytes": (size := bench.size(500, 8)), "saves": bench.size(6, 1)}
    jobs = {str(n): Job(save_often, common | {"trained": n}) for n in (_TENSORS, 1)}
    whole, frozen = bench.rounds(3, jobs).values()
    yield Figure(f"Share of {size} MB that a save writes", frozen["written"], "%", Target("≤", 2))
    labels = {"lost": "Training time lost", "held": "The loop is held", "writing": "Writing takes"}
    for key, label in labels.items():
        target = Target("≤", 1 / 3) if key == "lost" else None
        yield Figure(f"{label}: all trained", whole[key], "ms")
        yield Figure(f"{label}: 99% frozen", frozen[key], "ms", target, whole[key], "all trained")
