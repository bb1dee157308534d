"""What a script's own logging call costs through an adapter, and through the library itself."""

import socket
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results
from benchmarks._offline import WANDB_SETTINGS
from benchmarks._runs import rows
from benchmarks._worker import die

Log = Callable[[int, dict[str, float]], object]

_WARM_UP = 20
#: Lets the helpers of both sides start, and the other side's finish their work.
_PAUSE_SECONDS = 0.5
_closed = socket.socket()


def _wandb(folder: Path, ours: bool) -> Log:
    wandb: Any = import_module("tracker_integrations.wandb" if ours else "wandb")
    if not ours:  # should it ever try a server all the same, it finds this closed port
        _closed.bind(("127.0.0.1", 0))
    nowhere = f"http://127.0.0.1:{_closed.getsockname()[1]}"
    addresses = {"base_url": nowhere, "x_stats_coreweave_metadata_base_url": nowhere}
    wandb.init(dir=folder, mode="offline", settings=wandb.Settings(**addresses, **WANDB_SETTINGS))
    return lambda step, values: wandb.log(values, step=step)


def _writer(library: str) -> Callable[[Path, bool], Log]:
    def open(folder: Path, ours: bool) -> Log:
        module = import_module("tracker_integrations.tensorboard" if ours else library)
        writer = module.SummaryWriter(str(folder / f"logs-{ours}"))
        return lambda step, values: [writer.add_scalar(k, v, step) for k, v in values.items()]

    return open


def _mlflow(folder: Path, ours: bool) -> Log:
    import mlflow

    uri = f"tracker://{folder}/runs" if ours else f"sqlite:///{folder}/mlflow.db"
    mlflow.set_tracking_uri(uri)
    mlflow.start_run(nested=True)
    return lambda step, values: mlflow.log_metrics(values, step)


_LIBRARIES = {
    "wandb.log, against W&B offline": _wandb,
    "add_scalar ten times, against torch's writer": _writer("torch.utils.tensorboard"),
    "add_scalar ten times, against tensorboardX": _writer("tensorboardX"),
    "mlflow.log_metrics, against SQLite": _mlflow,
}


def time_calls(folder: Path, library: str, seconds: float) -> NoReturn:
    """One process times both sides, since importing a library takes longer than measuring it."""
    pool, clock, means = rows(), time.perf_counter, {}
    for ours in (False, True):  # tracker goes last, since its follower would slow the library
        log = _LIBRARIES[library](folder, ours)
        for step in range(_WARM_UP):
            log(step, pool[step])
        time.sleep(_PAUSE_SECONDS)
        began = clock()
        while clock() - began < seconds:
            step += 1
            log(step, pool[step % len(pool)])
        means["ours" if ours else "theirs"] = (clock() - began) / (step + 1 - _WARM_UP) * 1e6
    die(means)


def measure(bench: Bench) -> Results:
    """A call with 10 floats through each adapter."""
    jobs = {
        name: Job(time_calls, {"library": name, "seconds": bench.size(0.5, 0.01)})
        for name in _LIBRARIES
    }
    for name, sample in bench.rounds(3, jobs).items():
        yield Figure(f"{name}: the library", sample["theirs"], "µs")
        yield Figure(name, sample["ours"], "µs", Target("≤", 0.2), sample["theirs"], "the library")
