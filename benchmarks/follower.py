"""What the follower costs when there is nothing to deliver, and at the end of a run."""

import time
from pathlib import Path

from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results
from benchmarks._runs import follower_cpu_seconds, rows, wait_for_sinks, with_mlflow


def idle_then_finish(folder: Path, seconds: float, store: str | None) -> dict[str, float]:
    import tracker

    run = tracker.start(folder / "run", plugins=with_mlflow(store) if store else None)
    for values in run.steps(rows()):
        run.log(values)
    wait_for_sinks(run.dir)
    used = follower_cpu_seconds()
    time.sleep(seconds)
    idle = (follower_cpu_seconds() - used) / seconds
    began = time.perf_counter()
    run.finish()
    return {"idle": 100 * idle, "finish": 1e3 * (time.perf_counter() - began)}


def measure(bench: Bench) -> Results:
    """The follower at rest."""
    stores: dict[str, str | None] = {"default plugins": None}
    if not bench.quick:
        stores["with MLflow on SQLite"] = str(bench.scratch / "calls.db")
    jobs = {
        name: Job(idle_then_finish, {"seconds": bench.size(3.0, 0.2), "store": store})
        for name, store in stores.items()
    }
    for name, sample in bench.rounds(3, jobs).items():
        yield Figure(f"Idle follower, {name}", sample["idle"], "% of a core", Target("<", 1))
        yield Figure(f"finish, sinks caught up, {name}", sample["finish"], "ms", Target("<", 200))
