"""How many points a second the sinks deliver, reading and parsing the log included."""

import sys
import time
from pathlib import Path
from typing import Any

from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results
from benchmarks._loggers import TensorboardX
from benchmarks._runs import rows

_FULL_BATCH = 1000
_WIDTH = 10


def _logged(run_dir: Path, steps: int, width: int) -> Path:
    import tracker

    pool = rows(width)
    with tracker.start(run_dir, plugins=[]) as run:
        for step in range(steps):
            run.log(pool[step % len(pool)])
    return run_dir


def deliver(
    folder: Path, sink: str, options: dict[str, Any], steps: int, width: int
) -> dict[str, float]:
    from tracker._delivery.delivery import Delivery
    from tracker._shared.plugins import build, installed

    def seconds(run_dir: Path) -> float:
        delivery = Delivery(run_dir, build(sink, options, installed()))
        began = time.perf_counter()
        delivery.catch_up(from_start=True, timeout=0)
        return time.perf_counter() - began

    seconds(_logged(folder / "warm-up", 10, width))
    rate = steps * width / seconds(_logged(folder / "run", steps, width))
    if (arrived := _steps_in(sink, options, folder / "run", width)) != steps:
        raise AssertionError(f"{sink} holds {arrived} of {steps} steps")
    return {"rate": rate}


def _steps_in(sink: str, options: dict[str, Any], run_dir: Path, width: int) -> int:
    name = f"metric_{width - 1}"
    if sink == "tensorboard":
        return sum(path.read_bytes().count(name.encode()) for path in run_dir.glob("tensorboard/*"))
    from tests.support.mlflow_server import client, mlflow_runs

    (run,) = mlflow_runs(options["uri"], run_dir)  # type: ignore[no-untyped-call]
    store = client(options["uri"])  # type: ignore[no-untyped-call]
    return len(store.get_metric_history(run.info.run_id, name))


def add_scalars(folder: Path, steps: int) -> dict[str, float]:
    sys.modules["torch"] = None  # type: ignore[assignment]  # or it spends seconds importing that
    writer, pool = TensorboardX(folder, "").writer(), rows(_WIDTH)
    writer.add_scalar("warm-up", 0.0, 0)
    began = time.perf_counter()
    for step in range(steps):
        for name, value in pool[step % len(pool)].items():
            writer.add_scalar(name, value, step)
    writer.close()
    return {"rate": steps * _WIDTH / (time.perf_counter() - began)}


def log_batches(folder: Path, uri: str, steps: int) -> dict[str, float]:
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    client, pool, now = MlflowClient(uri), rows(_WIDTH), int(time.time() * 1000)
    points = [
        Metric(name, value, now + step, step)
        for step in range(steps)
        for name, value in pool[step % len(pool)].items()
    ]
    client.log_batch(client.create_run("0").info.run_id, points[:100])
    run_id = client.create_run("0").info.run_id
    began = time.perf_counter()
    for first in range(0, len(points), _FULL_BATCH):
        client.log_batch(run_id, points[first : first + _FULL_BATCH])
    return {"rate": len(points) / (time.perf_counter() - began)}


def measure(bench: Bench) -> Results:
    """The sinks' throughput."""
    yield from tensorboard(bench)
    yield from mlflow(bench)


def tensorboard(bench: Bench) -> Results:
    ours = {"sink": "tensorboard", "options": {}, "steps": bench.size(50_000, 500)}
    samples = bench.rounds(
        3,
        {
            "theirs": Job(add_scalars, {"steps": bench.size(1000, 20)}),
            "wide": Job(deliver, ours | {"width": _WIDTH}),
            "narrow": Job(deliver, ours | {"width": 1}),
        },
    )
    theirs, wide, narrow = (sample["rate"] for sample in samples.values())
    unit, target = "points/s", Target("≥", 20)
    yield Figure("tensorboardX add_scalar", theirs, unit)
    yield Figure("TensorBoard sink, 10 values a step", wide, unit, target, theirs, "add_scalar")
    yield Figure("TensorBoard sink, 1 value a step", narrow, unit, None, theirs, "add_scalar")


def mlflow(bench: Bench) -> Results:
    from tests.support.mlflow_server import mlflow_server

    steps = bench.size(3000, 100)
    with mlflow_server(bench.folder()) as uri:
        ours = {"sink": "mlflow", "options": {"uri": uri}, "steps": steps, "width": _WIDTH}
        jobs = {"bare": Job(log_batches, {"uri": uri, "steps": steps}), "sink": Job(deliver, ours)}
        bare, sink = (sample["rate"] for sample in bench.rounds(4, jobs).values())
    yield Figure("A bare loop of full log_batch calls", bare, "points/s")
    yield Figure("MLflow sink", sink, "points/s", Target("≥", 0.9), bare, "log_batch")
