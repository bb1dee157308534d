"""What recording a run's circumstances adds to its start and to a short step."""

import os
import time
from pathlib import Path

from benchmarks._figures import Figure, Target
from benchmarks._harness import ROOT, Bench, Job, Results

_STEP_SECONDS = 0.005


def train(folder: Path, edits: str, steps: int) -> dict[str, float]:
    """A step holds the interpreter for 5 ms of its own CPU time, so any thread's work delays it."""
    import tracker

    os.environ["TRACKER_PLUGINS"] = edits
    os.chdir(ROOT)  # git has a repository to describe
    began = time.perf_counter()
    with tracker.start(folder / "run") as run:
        start, before = time.perf_counter() - began, time.process_time()
        for step in run.steps(range(steps)):
            end = time.thread_time() + _STEP_SECONDS
            while time.thread_time() < end:
                pass
            run.log(loss=1 / (1 + step), accuracy=0.5, lr=0.1)
        cpu, wall = time.process_time() - before, time.perf_counter() - began - start
    return {"start": 1e3 * start, "cpu": 1e3 * cpu / steps, "wall": 1e3 * wall / steps}


def measure(bench: Bench) -> Results:
    """The default plugins, with and without provenance, system and alerts."""
    edits = {"with": "", "without": "-provenance,-system,-alerts"}
    steps = bench.size(4000, 5)
    jobs = {name: Job(train, {"edits": each, "steps": steps}) for name, each in edits.items()}
    starts = {name: Job(train, {"edits": each, "steps": 1}) for name, each in edits.items()}
    on, off = bench.rounds(9, starts).values()
    added = [a - b for a, b in zip(on["start"], off["start"], strict=True)]
    yield Figure("start without them", off["start"], "ms")
    yield Figure("added to start", added, "ms", Target("≤", 100))
    on, off = bench.rounds(3, jobs).values()
    # Other programs on the machine move the first of these, but not the second.
    for key, label in (("wall", "a 5 ms step"), ("cpu", "its CPU time, over all threads")):
        yield Figure(label, on[key], "ms", Target("≤", 1.01), off[key], "without them")
