"""The usual size beside ten times it: in steps, in metric names and in attempts."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results
from benchmarks._runs import delivered, follower_cpu_seconds, resident_mb, rows, wait_for_sinks
from benchmarks._worker import die

#: Ten times the work may take twelve times as long, and a tenth more memory: room for noise.
_LINEAR, _FLAT = Target("≤", 1.2), Target("≤", 1.1)
_EPOCHS = 10
_SWEEPS = 20
_ATTEMPT_STEPS = 10
#: What ``_compare`` shows of each result: its words, its unit, and the target for the ratio.
_Shown = dict[str, tuple[str, str, Target | None]]


class _State:
    """The least that makes a run keep checkpoints."""

    def state_dict(self) -> dict[str, Any]:
        return {"value": 1}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class _Crash(Exception):
    pass


def _attempt(run_dir: Path, plugins: list[object] | None) -> None:
    """Resumes, trains for an epoch, which ends in a checkpoint, and fails a step later."""
    import tracker

    with suppress(_Crash), tracker.start(run_dir, plugins=plugins) as run:
        run.attach(state=_State())
        last = run.step + _ATTEMPT_STEPS
        for _ in run.epochs(10**6):
            for _ in run.steps(range(_ATTEMPT_STEPS)):
                run.log(loss=1 / run.step)
                if run.step > last:
                    raise _Crash


def _warm_up(folder: Path) -> None:
    """Imports all that saving and resuming need, so that no measurement includes it."""
    for _ in range(2):
        _attempt(folder, ["console", "checkpoint"])


def many_steps(folder: Path, size: int) -> NoReturn:
    import tracker

    _warm_up(folder / "warm-up")
    run, pool, memory = tracker.start(folder / "run"), rows(1), []
    run.attach(state=_State())
    wait_for_sinks(run.dir)
    used, began = follower_cpu_seconds(), time.perf_counter()
    for _ in run.epochs(_EPOCHS):
        for index in run.steps(range(size // _EPOCHS)):
            run.log(pool[index % len(pool)])
        memory.append(resident_mb())
    seconds = time.perf_counter() - began
    time.sleep(0.6)  # the last checkpoint lands, and even a short run has been polled
    follower = (follower_cpu_seconds() - used) / (delivered(run.dir) * size)
    result = {"time": 1e6 * seconds / size, "follower": 1e6 * follower}
    die(result | {"memory": memory[-1], "early memory": memory[0]})


def many_names(folder: Path, size: int) -> dict[str, float]:
    import tracker

    calls = [
        {f"block_{i}/{name}": v for name, v in row.items()}
        for i, row in enumerate(rows(10, size // 10))
    ]
    _warm_up(folder / "warm-up")
    with tracker.start(folder / "run", deadline=600) as run:
        run.attach(state=_State())
        wait_for_sinks(run.dir)
        before, began = resident_mb(), time.perf_counter()
        for _ in run.epochs(_SWEEPS):
            for values in run.steps(calls):
                run.log(values)
        trained, memory = time.perf_counter(), resident_mb()
    scale = 1e6 / (size * _SWEEPS)
    times = {"time": scale * (trained - began), "delivered": scale * (time.perf_counter() - began)}
    return times | {"memory": memory, "gained": memory - before}


def many_attempts(folder: Path, size: int) -> dict[str, float]:
    _warm_up(folder / "warm-up")
    began = time.perf_counter()
    for _ in range(size):
        # No sinks: starting a follower each time would hide the rest.
        _attempt(folder / "run", ["checkpoint"])
    return {"time": 1e3 * (time.perf_counter() - began) / size, "memory": resident_mb()}


def _bytes_read() -> int:
    """Through read calls, from the page cache too. Only Linux counts them."""
    return psutil.Process().io_counters().read_chars if psutil.LINUX else 0


def resume(folder: Path, run_dir: str) -> NoReturn:
    import tracker

    _warm_up(folder / "warm-up")
    log = sum(path.stat().st_size for path in Path(run_dir).glob("log/*.jsonl"))
    read, began = _bytes_read(), time.perf_counter()
    run = tracker.start(run_dir)
    run.attach(state=_State())
    for _ in run.epochs(10**6):
        for _ in run.steps(range(_ATTEMPT_STEPS)):
            run.log(loss=0.0)
            seconds, read = time.perf_counter() - began, _bytes_read() - read
            if run.step == 1:
                raise AssertionError("the run began again, and did not resume")
            die(
                {
                    "resume": 1e3 * seconds,
                    "read": read / 1e3,
                    "log": log / 1e3,
                    "resumed memory": resident_mb(),
                }
            )
    raise AssertionError("the run took no step")


def _built_then_resumed(
    bench: Bench, build: Callable[..., Any], sizes: tuple[int, int]
) -> list[dict[str, list[float]]]:
    """Each size is built once, for the time that takes, and resumed in every round."""
    folders = [bench.folder() for _ in sizes]
    built = [
        bench.run(Job(build, {"size": size}), folder)
        for size, folder in zip(sizes, folders, strict=True)
    ]
    jobs = {str(folder): Job(resume, {"run_dir": str(folder / "run")}) for folder in folders}
    return [
        {key: [value] for key, value in once.items()} | repeated
        for once, repeated in zip(built, bench.rounds(3, jobs).values(), strict=True)
    ]


def _compare(
    what: str, sizes: tuple[int, int], samples: list[dict[str, list[float]]], shown: _Shown
) -> Results:
    (usual, large), (few, many) = samples, (f"{size:,} {what}" for size in sizes)
    for key, (words, unit, target) in shown.items():
        yield Figure(f"{few}: {words}", usual[key], unit)
        yield Figure(f"{many}: {words}", large[key], unit, target, usual[key], few)


def steps(bench: Bench) -> Results:
    sizes = bench.size((1_000_000, 10_000_000), (100, 1000))
    samples = _built_then_resumed(bench, many_steps, sizes)
    shown: _Shown = {
        "time": ("a step", "µs", _LINEAR),
        "follower": ("the follower's CPU time for a step", "µs", _LINEAR),
        "memory": ("memory", "MB", _FLAT),
        "resume": ("resuming", "ms", None),
    }
    yield from _compare("steps", sizes, samples, shown)
    for size, sample in zip(sizes, samples, strict=True):
        label = f"{size:,} steps: memory gained after the first tenth"
        yield Figure(label, [sample["memory"][0] - sample["early memory"][0]], "MB", Target("≤", 2))
        if psutil.LINUX:
            label = f"{size:,} steps: read to resume"
            yield Figure(label, sample["read"], "kB", Target("≤", 0.1), sample["log"], "the log")


def names(bench: Bench) -> Results:
    sizes = bench.size((1000, 10_000), (10, 100))
    samples = bench.rounds(3, {str(size): Job(many_names, {"size": size}) for size in sizes})
    shown: _Shown = {
        "time": ("a point", "µs", _LINEAR),
        "delivered": ("a point, until the sinks have it", "µs", _LINEAR),
        "memory": ("memory", "MB", _FLAT),
        "gained": ("memory gained by logging them", "MB", None),
    }
    yield from _compare("names", sizes, list(samples.values()), shown)


def attempts(bench: Bench) -> Results:
    sizes = bench.size((100, 1000), (2, 20))
    shown: _Shown = {
        "time": ("an attempt, on average", "ms", _LINEAR),
        "resumed memory": ("memory after resuming", "MB", _FLAT),
        "resume": ("resuming", "ms", Target("≤", 10)),
    }
    if psutil.LINUX:
        shown["read"] = ("read to resume", "kB", Target("≤", 10))
    yield from _compare("attempts", sizes, _built_then_resumed(bench, many_attempts, sizes), shown)


def measure(bench: Bench) -> Results:
    """At ten times the usual size."""
    for dimension in (steps, names, attempts):
        yield from dimension(bench)
