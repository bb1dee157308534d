"""What the measuring processes share: the values to log, and a view of a run's follower."""

import random
import resource
import time
from pathlib import Path

import psutil

_PATIENCE_SECONDS = 300


def rows(width: int = 10, count: int = 1000) -> list[dict[str, float]]:
    """Floats of full precision, made beforehand so that making them is not timed."""
    draw = random.Random(0).random
    return [{f"metric_{index}": draw() for index in range(width)} for _ in range(count)]


def with_mlflow(store: str) -> list[object]:
    """The default plugins, and MLflow on an SQLite file."""
    from tracker._shared.plugins import DEFAULTS

    return [*DEFAULTS, {"mlflow": {"uri": f"sqlite:///{store}"}}]


def delivered(run_dir: Path) -> float:
    """How much of a run's first attempt its slowest sink has flushed, from 0 to 1."""
    from tracker._delivery.cursor import cursor_path, read_cursor, sinks_of
    from tracker._log.history import History

    history = History(run_dir)
    done = min(read_cursor(cursor_path(run_dir, sink)).done for sink in sinks_of(history))
    return done.offset / history.end.offset


def wait_for_sinks(run_dir: Path) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while delivered(run_dir) < 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"the sinks of {run_dir} did not catch up")
        time.sleep(0.05)


def follower_cpu_seconds() -> float:
    (follower,) = psutil.Process().children()
    times = follower.cpu_times()
    return times.user + times.system


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


def peak_mb() -> float:
    if not psutil.LINUX:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # Linux carries ru_maxrss over from the parent process, whose peak may be the higher.
    with open("/proc/self/status") as status:
        return next(
            int(line.split()[1]) * 1024 / 1e6 for line in status if line.startswith("VmHWM")
        )
