"""What one call with 10 floats costs the calling thread, and what survives a kill."""

import math
import time
from pathlib import Path
from typing import NoReturn

import psutil

from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results
from benchmarks._loggers import FLOOR, LOGGERS, Floor, LightningCsv, Tracker, TrackerMlflow
from benchmarks._runs import rows
from benchmarks._worker import die

_WARM_UP = 20
_TURN = 1000
#: Not a multiple of 100, at which some trackers flush.
_BEFORE_KILL = 250
#: Between those calls, as in training: a burst would give background writers no chance.
_STEP_SECONDS = 0.005


def time_calls(folder: Path, name: str, store: str, calls: int, seconds: float) -> NoReturn:
    logger = LOGGERS[name](folder, store)
    log, pool, clock = logger.open(), rows(), time.perf_counter_ns
    for step in range(_WARM_UP):
        log(step, pool[step])
    durations = []
    began = clock()
    deadline = began + seconds * 1e9
    for step in logger.loop(range(_WARM_UP, _WARM_UP + calls)):
        values = pool[step % len(pool)]
        before = clock()
        log(step, values)
        after = clock()
        durations.append(after - before)
        if after > deadline:
            break
    count = len(durations)
    # No tracker is closed: that is not the call's cost, and takes some of them a minute.
    die(
        {
            "mean": sum(durations) / count / 1e3,
            "tail": sorted(durations)[math.ceil(0.999 * count) - 1] / 1e3,
            "loop": (after - began) / count / 1e3,
            "calls": count,
        }
    )


def take_turns(folder: Path, name: str, store: str, calls: int) -> NoReturn:
    """With the floor, in one process: a drift in the machine's speed then hits both."""
    logger, pool, clock = LOGGERS[name](folder, store), rows(count=_TURN), time.perf_counter_ns
    log, floor = logger.open(), Floor(folder, store).open()
    ours = theirs = 0
    for step in logger.loop(range(calls)):
        before = clock()
        log(step, pool[step % _TURN])
        ours += clock() - before
        if step % _TURN == 0:
            for values in pool:
                before = clock()
                floor(step, values)
                theirs += clock() - before
    die({"mean": ours / calls / 1e3, "floor": theirs / calls / 1e3})


def log_and_die(folder: Path, name: str, store: str) -> NoReturn:
    logger = LOGGERS[name](folder, store)
    log, pool = logger.open(), rows()
    helpers = psutil.Process().children(recursive=True)
    for step in logger.loop(range(_BEFORE_KILL)):
        log(step, pool[step])
        if step == _BEFORE_KILL - 1:
            break
        time.sleep(_STEP_SECONDS)
    die({}, helpers)


def count_readable(folder: Path, name: str, store: str) -> NoReturn:
    die({"steps": LOGGERS[name](folder, store).readable()})


def measure(bench: Bench) -> Results:
    """One call with 10 floats."""
    # The peers' MLflow may be of another version than ours, so they cannot share a database.
    stores = {n: str(bench.scratch / f"calls-{each.peer}.db") for n, each in LOGGERS.items()}
    limits = {"calls": bench.size(50_000, 1000), "seconds": bench.size(1.5, 0.2)}
    jobs = {
        name: Job(
            time_calls,
            {"name": name, "store": stores[name], **limits},
            logger.peer,
            most_rounds=3 if logger.peer else 9,
        )
        for name, logger in LOGGERS.items()
        if not (bench.quick and issubclass(logger, TrackerMlflow))
    }
    samples = bench.rounds(9, jobs)
    floor = samples[FLOOR]
    ours = [name for name in samples if issubclass(LOGGERS[name], Tracker)]

    yield Figure(f"Mean: {FLOOR}", floor["mean"], "µs")
    for name, sample in samples.items():
        if name != FLOOR:
            target = Target("≤", 2.5) if name in ours else None
            yield Figure(f"Mean: {name}", sample["mean"], "µs", target, floor["mean"], "floor")
    close = [name for name in samples if issubclass(LOGGERS[name], Tracker | LightningCsv)]
    calls = {"calls": bench.size(100_000, _TURN)}
    turns = {
        n: Job(take_turns, calls | {"name": n, "store": stores[n]}, jobs[n].peer) for n in close
    }
    for name, sample in bench.rounds(3, turns).items():
        target = Target("≤", 1.5) if name in ours and "run.steps" not in name else None
        yield Figure(
            f"Taking turns: {name}", sample["mean"], "µs", target, sample["floor"], "floor"
        )
    for name in ours:
        if name.endswith("run.steps"):
            loop = samples[name]["loop"]
            yield Figure(f"Whole step: {name}", loop, "µs", None, floor["loop"], "floor")
    for name, sample in samples.items():
        target = Target("≤", 1000) if name in ours else None
        yield Figure(f"99.9th percentile: {name}", sample["tail"], "µs", target)
    for name in samples:
        folder, arguments, peer = (
            bench.folder(),
            {"name": name, "store": stores[name]},
            jobs[name].peer,
        )
        bench.run(Job(log_and_die, arguments, peer), folder)
        steps = bench.run(Job(count_readable, arguments, peer), folder)["steps"]
        target = Target("≥", _BEFORE_KILL) if name in ours else None
        yield Figure(f"Readable after SIGKILL, of {_BEFORE_KILL}: {name}", [steps], "steps", target)
    if bench.quick:
        yield "A quick run leaves out tracker with MLflow, whose store is slow to create."
    if few := [name for name, sample in samples.items() if min(sample["calls"]) < 1000]:
        yield f"With under 1,000 calls in a round, the percentile is the slowest call: {'; '.join(few)}."
