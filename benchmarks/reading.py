"""How fast runs are read: ``tracker.load`` beside TensorBoard's reader, the report, and ``ls``."""

import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results
from benchmarks._runs import peak_mb


def _growth(what: str, large: list[float], usual: list[float]) -> Figure:
    """From rates. Ten times the work may take twelve times as long."""
    slow, quick = ([1e3 / rate for rate in rates] for rates in (large, usual))
    label, target = f"{what}: first load, a point", Target("≤", 1.2)
    return Figure(label, slow, "ns", target, quick, "a run a tenth the size")


def _read_figures(began: float, read: int, points: int) -> dict[str, float]:
    seconds = time.perf_counter() - began
    if read != points:
        raise AssertionError(f"read {read} points of {points}")
    return {"rate": points / seconds / 1e6, "peak": peak_mb()}


def _delete_caches(folder: Path) -> None:
    for cache in list(folder.rglob(".cache")):
        shutil.rmtree(cache)


def _ready_memory() -> None:
    """A virtual machine's host takes idle memory back, and returning it can outlast a second load."""
    subprocess.run([sys.executable, "-c", "import numpy; numpy.ones(2**30, 'u1')"], check=True)


def load(folder: Path, run: str, points: int, lists: bool, cached: bool) -> dict[str, float]:
    import numpy  # noqa: F401 (a caller who wants arrays has it already)

    from tracker import load

    if not cached:
        _delete_caches(Path(run))
    if points >= 10**6:
        _ready_memory()
    before, began = peak_mb(), time.perf_counter()
    record = load(run)
    names = [name for name in record.names if name != "train/loss"]
    if lists:
        return _read_figures(began, sum(len(record.metric(name).values) for name in names), points)
    kept = [record.metric(name).to_numpy() for name in names]
    figures = _read_figures(began, sum(len(values) for _, _, values in kept), points)
    returned = {id(array): array.nbytes for arrays in kept for array in arrays}
    return figures | {"growth": figures["peak"] - before, "arrays": sum(returned.values()) / 1e6}


def accumulate(folder: Path, run: str, points: int) -> dict[str, float]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    began = time.perf_counter()
    reader = EventAccumulator(run, size_guidance={"scalars": 0}).Reload()
    return _read_figures(
        began, sum(len(reader.Scalars(t)) for t in reader.Tags()["scalars"]), points
    )


def report(folder: Path, run: str) -> dict[str, float]:
    subprocess.run([sys.executable, "-m", "tracker", "report", run], check=True)
    return {"size": (folder / "report.html").stat().st_size / 1e6}


def _written(bench: Bench, lines: int, width: int, **shape: int) -> dict[str, Any]:
    from benchmarks._logs import write_run

    folder = bench.folder()
    write_run(folder, lines, width, **shape)
    return {"run": str(folder), "points": lines * width}


def _first_load(run: dict[str, Any]) -> Job:
    return Job(load, run | {"lists": False, "cached": False})


def loads(bench: Bench, width: int) -> Results:
    from benchmarks._logs import write_event_file

    points, sample = bench.size((10_000_000, 300_000 if width > 1 else 100_000), (1000, 100))
    run, events = _written(bench, points // width, width), bench.folder()
    write_event_file(events, sample // width, width)
    jobs = {
        "theirs": Job(accumulate, {"run": str(events), "points": sample}),
        "first": _first_load(run),
        "tenth": _first_load(_written(bench, points // width // 10, width)),
        # Every load leaves the cache behind, so these find it whatever the order.
        "again": Job(load, run | {"lists": False, "cached": True}),
        "lists": Job(load, run | {"lists": True, "cached": False}),
        "lists again": Job(load, run | {"lists": True, "cached": True}),
    }
    samples = bench.rounds(5, jobs)
    theirs, first, tenth, again, lists, lists_again = (
        sample["rate"] for sample in samples.values()
    )
    what, unit = f"{points:,} points, {width} a step", "M points/s"
    yield Figure(f"EventAccumulator, {width} a step", theirs, unit)
    yield Figure(f"{what}: first load", first, unit, Target("≥", 50), theirs, "EventAccumulator")
    yield _growth(what, first, tenth)
    yield Figure(f"{what}: second load", again, unit, Target("≥", 10), first, "first load")
    yield Figure(f"{what}: into lists, first load", lists, unit, None, theirs, "EventAccumulator")
    yield Figure(f"{what}: into lists, second load", lists_again, unit, None, lists, "first load")
    growth, arrays = (samples["first"][key] for key in ("growth", "arrays"))
    yield Figure(
        f"{what}: first load's peak memory", growth, "MB", Target("≤", 3), arrays, "its arrays"
    )
    yield Figure(f"{what}: into lists, peak memory", samples["lists"]["peak"], "MB")
    size = bench.run(Job(report, {"run": run["run"]}))["size"]
    yield Figure(f"{what}: report", [size], "MB", Target("<", 5))
    shutil.rmtree(run["run"])


def growth(bench: Bench) -> Results:
    names, attempts = bench.size((1000, 100), (10, 2))
    shapes = {
        f"{10 * names:,} names": [
            _written(bench, 20 * n, 10, names=n) for n in (names, 10 * names)
        ],
        f"{10 * attempts:,} attempts": [
            _written(bench, 1000 * n, 1, attempts=n) for n in (attempts, 10 * attempts)
        ],
    }
    for what, (usual, large) in shapes.items():
        jobs = {"usual": _first_load(usual), "large": _first_load(large)}
        few, many = (sample["rate"] for sample in bench.rounds(3, jobs).values())
        yield _growth(what, many, few)


def make_runs(folder: Path, count: int) -> dict[str, float]:
    import tracker

    for index in range(count):
        config = {"lr": 10 ** -(index % 5), "seed": index, "model": {"depth": 4, "width": 64}}
        with tracker.start(folder / f"run-{index}", config=config, plugins=[]) as run:
            for epoch in run.epochs(2):
                for _ in run.steps(range(50)):
                    run.log(loss=1 / run.step, accuracy=1 - 1 / run.step)
                for _ in run.steps(range(2), "valid"):
                    run.log(loss=1 / epoch, accuracy=1 - 1 / epoch)
    return {}


def ls(folder: Path, runs: str, count: int, cached: bool) -> dict[str, float]:
    if not cached:
        _delete_caches(Path(runs))
    began = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-m", "tracker", "ls", runs])
    seconds = time.perf_counter() - began
    if output.count(b"finished") != count:
        raise AssertionError(f"ls showed {output.count(b'finished')} runs of {count}")
    return {"ms": 1e3 * seconds}


def listings(bench: Bench) -> Results:
    most = bench.size(1000, 3)
    folders = {1: bench.folder(), most: bench.folder()}
    for count, folder in folders.items():
        bench.run(Job(make_runs, {"count": count}), folder)
    for when, rounds, cached in (
        ("first", 1, True),
        ("again", 5, True),
        ("caches deleted", 1, False),
    ):
        jobs = {
            str(count): Job(ls, {"runs": str(folder), "count": count, "cached": cached})
            for count, folder in folders.items()
        }
        one, many = (sample["ms"] for sample in bench.rounds(rounds, jobs).values())
        target = Target("≤", 3) if cached else None
        yield Figure(f"ls of {most:,} runs, {when}", many, "ms", target, one, "one run")


def measure(bench: Bench) -> Results:
    """Reading runs."""
    for width in (10, 1):
        yield from loads(bench, width)
    yield from growth(bench)
    yield from listings(bench)
