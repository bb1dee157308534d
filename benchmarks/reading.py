"""How fast runs are read: ``tracker.load`` beside TensorBoard's reader, and ``tracker ls``.

Each function builds its own data in a folder and returns figures by name. Every timing is the median
of fresh processes. A load is timed from after the imports that its caller writes, and ``ls`` whole.

    python benchmarks/reading.py [load] [ls] [growth] [--scale 0.1] [--repeats 3]
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import tracker
from tracker.events import Config, End, Start

Figures = dict[str, float]

#: Parsing uses several cores, so the two differ. CPU time is the steadier on a busy machine.
_CLOCKS = ("wall", "cpu")
_MEASURED = """
import json, sys, time
{imports}
wall, cpu = time.perf_counter(), time.process_time()
{work}
wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
if sys.platform == "linux":  # ru_maxrss would count the process that started this one
    peak = 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
else:
    import resource
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps(dict(wall=wall, cpu=cpu, points=points, megabytes=peak / 1e6)))
"""
_OURS = "import numpy; from tracker import load"
_ARRAYS = """
record = load(sys.argv[1])
points = sum(len(arrays[2]) for arrays in [record.metric(n).to_numpy() for n in record.names])
"""
_LISTS = """
record = load(sys.argv[1])
points = sum(len(record.metric(name).values) for name in record.names)
"""
_THEIRS = "from tensorboard.backend.event_processing.event_accumulator import EventAccumulator"
_ACCUMULATE = """
reader = EventAccumulator(sys.argv[1], size_guidance={"scalars": 0}).Reload()
points = sum(len(reader.Scalars(tag)) for tag in reader.Tags()["scalars"])
"""


def write_run(folder: Path, lines: int, width: int, *, names: int = 0, attempts: int = 1) -> None:
    """A log as ``run.log`` writes it, with ``width`` of ``names`` names on each line.

    Each later attempt takes back the last ten steps of the one before, and logs them again.
    """
    (folder / "log").mkdir(parents=True)
    rng, now, each = random.Random(0), 1.7e9, lines // attempts
    groups = [
        ",".join(f'"metric/{first + i}":%s' for i in range(width))
        for first in range(0, names or width, width)
    ]
    numbers = [repr(rng.random()) for _ in range(100_003)]
    for attempt in range(1, attempts + 1):
        resumed = max(0, (attempt - 1) * each - 10)
        opening = [
            Start(run_id="bench", attempt=attempt, time=now, from_step=resumed or None),
            Config(values={"lr": 1e-3}, time=now),
        ]
        with (folder / "log" / f"{attempt:04d}.jsonl").open("w") as file:
            file.write('{"type":"header","format":1}\n')
            file.writelines(event.model_dump_json() + "\n" for event in opening)
            for step in range(resumed + 1, attempt * each + 1):
                now += 0.0123457
                at = step * width % (len(numbers) - width)
                values = groups[step % len(groups)] % tuple(numbers[at : at + width])
                file.write(
                    f'{{"type":"metrics","step":{step},"time":{now!r},'
                    f'"values":{{{values}}},"n":1.0}}\n'
                )
            if attempt == attempts:
                file.write(End(status="finished", time=now).model_dump_json() + "\n")


def _measure(imports: str, work: str, folder: Path, points: int) -> Figures:
    script = _MEASURED.format(imports=imports, work=work)
    output = subprocess.check_output([sys.executable, "-c", script, str(folder)])
    figures: Figures = json.loads(output)
    if figures["points"] != points:
        raise AssertionError(f"{folder}: read {figures['points']} points of {points}")
    return figures


def _loads(run: Path, work: str, points: int, repeats: int) -> Figures:
    first, again = [], []
    for _ in range(repeats):
        shutil.rmtree(run / ".cache", ignore_errors=True)
        first.append(_measure(_OURS, work, run, points))
        again.append(_measure(_OURS, work, run, points))
    figures = {f"first {clock} s": _median(first, clock) for clock in _CLOCKS}
    figures |= {f"again {clock} s": _median(again, clock) for clock in _CLOCKS}
    return figures | {"peak MB": max(each["megabytes"] for each in first + again)}


def _median(timings: list[Figures], clock: str) -> float:
    return statistics.median(each[clock] for each in timings)


def _accumulator(folder: Path, points: int, width: int, repeats: int) -> Figures:
    """Microseconds a point, over a file with ``width`` values to an event. ``add_scalar`` gives 1."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    folder.mkdir()
    with (folder / "events.out.tfevents.1.bench").open("wb") as file:
        writer = RecordWriter(file)
        for step in range(points // width):
            event = Event(step=step, wall_time=1.7e9 + step)
            for index in range(width):
                event.summary.value.add(tag=f"metric/{index}", simple_value=random.random())
            writer.write(event.SerializeToString())
    timings = [_measure(_THEIRS, _ACCUMULATE, folder, points) for _ in range(repeats)]
    return {clock: _median(timings, clock) / points * 1e6 for clock in _CLOCKS}


def load(folder: Path, scale: float = 1.0, repeats: int = 3) -> Figures:
    """Ten million points, as lines of ten values and of one, read into arrays and into lists."""
    points, figures = round(1e6 * scale) * 10, {}
    for width in (10, 1):
        run = folder / f"load-{width}"
        write_run(run, points // width, width)
        peer = _accumulator(folder / f"peer-{width}", min(points, 100_000), width, repeats)
        for clock in _CLOCKS:
            figures[f"events of {width}: EventAccumulator {clock} us/point"] = peer[clock]
        for form, work in (("arrays", _ARRAYS), ("lists", _LISTS)):
            ours = _loads(run, work, points, repeats)
            for clock in _CLOCKS:
                first, again = ours[f"first {clock} s"], ours[f"again {clock} s"]
                ours[f"times faster than the peer, {clock}"] = peer[clock] * points / 1e6 / first
                ours[f"times faster again, {clock}"] = first / again
            figures |= {f"lines of {width}, {form}: {key}": value for key, value in ours.items()}
        shutil.rmtree(run)
    return figures


def _ls_seconds(folder: Path, runs: int) -> float:
    began = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-m", "tracker", "ls", str(folder)])
    seconds = time.perf_counter() - began
    if output.count(b"finished") != runs:
        raise AssertionError(f"ls showed {output.count(b'finished')} runs of {runs}")
    return seconds


def ls(folder: Path, scale: float = 1.0, repeats: int = 3) -> Figures:
    """A thousand real runs against one: as the writer left them, again, and with no caches."""
    counts = {"one": 1, "many": round(1000 * scale)}
    for name, count in counts.items():
        for index in range(count):
            config = {"lr": 10 ** -(index % 5), "seed": index, "model": {"depth": 4, "width": 64}}
            with tracker.start(folder / name / f"run-{index}", config=config, plugins=[]) as run:
                for epoch in run.epochs(2):
                    for _ in run.steps(range(50)):
                        run.log(loss=1 / run.step, accuracy=1 - 1 / run.step)
                    for _ in run.steps(range(2), "valid"):
                        run.log(loss=1 / epoch, accuracy=1 - 1 / epoch)

    def timed(what: str, times: int, before: Callable[[], object]) -> Figures:
        timings: dict[str, list[float]] = {name: [] for name in counts}
        for _ in range(times):
            before()
            for name, count in counts.items():
                timings[name].append(_ls_seconds(folder / name, count))
        one, many = map(statistics.median, timings.values())
        return {
            f"ls {what}: one_s": one,
            f"ls {what}: many_s": many,
            f"ls {what}: ratio": many / one,
        }

    def delete_caches() -> None:
        for cache in folder.glob("*/run-*/.cache"):
            shutil.rmtree(cache)

    return (
        timed("first", 1, lambda: None)
        | timed("again", 2 * repeats + 1, lambda: None)
        | timed("caches deleted", repeats, delete_caches)
    )


def growth(folder: Path, scale: float = 1.0, repeats: int = 3) -> Figures:
    """The time for ten times the work, as a multiple. Linear growth gives 10 at most."""
    steps, names, attempts = round(1e6 * scale), round(100 * scale) * 10, round(100 * scale)
    shapes = {
        "10,000 names": lambda k: {"lines": names * k * 50, "width": 10, "names": names * k},
        "1,000 attempts": lambda k: {"lines": attempts * k * 1000, "attempts": attempts * k},
        "10 million steps": lambda k: {"lines": steps * k},
    }
    figures = {}
    for what, shape in shapes.items():
        timings = []
        for factor in (1, 10):
            run, options = folder / "growth", {"width": 1} | shape(factor)
            write_run(run, **options)
            timings.append(_loads(run, _ARRAYS, options["lines"] * options["width"], repeats))
            shutil.rmtree(run)
        for key in ("first cpu s", "again cpu s"):
            figures[f"{what}: {key}"] = timings[1][key]
            figures[f"{what}: {key} over a tenth's"] = timings[1][key] / timings[0][key]
    return figures


def main() -> None:
    benchmarks = {"load": load, "ls": ls, "growth": growth}
    parser = argparse.ArgumentParser(description="Times the readers of runs.")
    parser.add_argument("which", nargs="*", help=f"of {', '.join(benchmarks)}; all by default")
    parser.add_argument("--scale", type=float, default=1.0, help="the share of the full sizes")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.which) - set(benchmarks):
        parser.error(f"no benchmark {unknown.pop()!r}; choose from: {', '.join(benchmarks)}")
    for name in options.which or benchmarks:
        with tempfile.TemporaryDirectory() as folder:
            figures = benchmarks[name](Path(folder), options.scale, options.repeats)
        for key, value in figures.items():
            print(f"{key:60} {value:10.3f}", flush=True)


if __name__ == "__main__":
    main()
