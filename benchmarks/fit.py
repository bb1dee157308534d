"""``fit`` with the default plugins, beside a loop with no tracking and the other trainers."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results

if TYPE_CHECKING:
    from benchmarks._models import Workload

_EPOCHS = 2
_TURN = 20
#: Ours also gives the seconds that it spent in ``fit`` itself.
_Training = Callable[[], float | None]
#: Imports what it needs, which is not timed, and returns the training, which is.
_Prepare = Callable[[Path, "Workload"], _Training]


def _untracked(folder: Path, workload: "Workload") -> _Training:
    from benchmarks._loops import loss_alone, updater
    from benchmarks._models import Batches

    def job() -> None:
        update = updater(workload.model, loss_alone)
        for _ in range(_EPOCHS):
            for batch in Batches(workload):
                update(batch)

    return job


def _tracker(folder: Path, workload: "Workload") -> _Training:
    from torch.utils.data import TensorDataset

    from tracker import start
    from tracker.training import Recipe, fit

    def job() -> float:
        dataset = TensorDataset(workload.inputs, workload.targets)
        recipe = Recipe(epochs=_EPOCHS, batch_size=workload.batch_size, device="cpu")
        with start(folder / "run") as run:
            began = time.perf_counter()
            fit(run, workload.model, dataset, recipe=recipe)
            return time.perf_counter() - began

    return job


def _lightning(folder: Path, workload: "Workload") -> _Training:
    import lightning.pytorch  # noqa: F401

    from benchmarks._loops import lightning_fit, loss_and_accuracy
    from benchmarks._models import Batches

    return lambda: lightning_fit(
        folder, workload.model, loss_and_accuracy, Batches(workload), epochs=_EPOCHS
    )


def _ignite(folder: Path, workload: "Workload") -> _Training:
    import tensorboardX  # noqa: F401
    from ignite.engine import Engine, Events
    from ignite.handlers import TensorboardLogger

    from benchmarks._loops import loss_and_accuracy, updater
    from benchmarks._models import Batches

    def job() -> None:
        update = updater(workload.model, loss_and_accuracy)
        engine = Engine(lambda _, batch: update(batch))
        with TensorboardLogger(str(folder)) as logger:
            logger.attach_output_handler(
                engine, Events.ITERATION_COMPLETED, "train", output_transform=lambda values: values
            )
            engine.run(Batches(workload), max_epochs=_EPOCHS)

    return job


#: Each with the peer that it needs.
_CONTENDERS: dict[str, tuple[_Prepare, str]] = {
    "no tracking": (_untracked, ""),
    "tracker": (_tracker, ""),
    "Lightning": (_lightning, "lightning"),
    "Ignite": (_ignite, "pytorch-ignite"),
}


def train(folder: Path, name: str, steps: int, toy: bool) -> dict[str, float]:
    import torch

    from benchmarks._loops import warm_up
    from benchmarks._models import workload

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # or Adam slows down by chance, as moments decay
    work = workload("wide MLP", steps // _EPOCHS, toy=toy)
    job = _CONTENDERS[name][0](folder, work)
    warm_up(work)
    began = time.perf_counter()
    inside = job()
    whole = time.perf_counter() - began
    return {"ms": 1e3 * whole / steps, "inside": 1e3 * (inside or whole) / steps}


def take_turns(folder: Path, steps: int, toy: bool, alike: bool) -> dict[str, float]:
    """``fit``, pausing for as many untracked steps: a drift in the machine's speed hits both."""
    import itertools

    import torch
    from torch.utils.data import TensorDataset

    import tracker
    from benchmarks._loops import loss_alone, loss_and_accuracy, updater, warm_up
    from benchmarks._models import Batches, workload
    from tracker.training import Recipe, fit

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    ours, theirs = (workload("wide MLP", steps // _EPOCHS, toy=toy) for _ in range(2))
    warm_up(ours)
    update = updater(theirs.model, *((loss_and_accuracy, True) if alike else (loss_alone, None)))
    batches = itertools.chain.from_iterable(Batches(theirs) for _ in range(_EPOCHS))
    turn, untracked = min(_TURN, steps), []

    class Turns:
        @tracker.hookimpl
        def on_step(self, run: tracker.Run, progress: object) -> None:
            if run.step % turn == 0:
                began = time.perf_counter()
                for batch in itertools.islice(batches, turn):
                    update(batch)
                untracked.append(time.perf_counter() - began)

    plugins = ["console", "tensorboard", "stats", "checkpoint", Turns()]
    recipe = Recipe(epochs=_EPOCHS, batch_size=ours.batch_size, device="cpu")
    with tracker.start(folder / "run", plugins=plugins) as run:
        began = time.perf_counter()
        fit(run, ours.model, TensorDataset(ours.inputs, ours.targets), recipe=recipe)
        whole = time.perf_counter() - began
    return {"fit": 1e3 * (whole - sum(untracked)) / steps, "bare": 1e3 * sum(untracked) / steps}


def measure(bench: Bench) -> Results:
    """A training step."""
    sizes = {"steps": bench.size(1000, 10), "toy": bench.quick}
    jobs = {
        name: Job(train, {"name": name, **sizes}, peer, most_rounds=3 if peer else 9)
        for name, (_, peer) in _CONTENDERS.items()
    }
    samples = bench.rounds(9, jobs)
    times = {name: sample["ms"] for name, sample in samples.items()}
    inside, whole = samples["tracker"]["inside"], "fit, with start and finish"
    bare, ours = times.pop("no tracking"), times.pop("tracker")
    yield Figure("A hand-written loop, no tracking", bare, "ms")
    for name, theirs in times.items():
        yield Figure(name, theirs, "ms", None, bare, "no tracking")
    yield Figure("fit", inside, "ms", Target("≤", 1.05), bare, "no tracking")
    yield Figure(whole, ours, "ms", None, bare, "no tracking")
    for name, theirs in times.items():
        yield Figure(whole, ours, "ms", Target("<", 1), theirs, name)
    loops = {"no tracking": False, "no tracking, with fit's foreach Adam and accuracy": True}
    jobs = {name: Job(take_turns, sizes | {"alike": on}) for name, on in loops.items()}
    for name, turns in bench.rounds(5, jobs).items():
        target = Target("≤", 1.02 if loops[name] else 1.05)
        label = "fit, taking turns in one process"
        yield Figure(label, turns["fit"], "ms", target, turns["bare"], name)
