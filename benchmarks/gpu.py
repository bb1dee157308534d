"""Logging 10 device scalars at every step, and a 1 GB checkpoint, on a GPU."""

from collections.abc import Iterable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks import checkpoint
from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results

#: The steps that are timed, and the most that tracking may cost.
_MODELS = {"ResNet-18": (300, 1.01), "12-layer transformer": (200, 1.01), "small MLP": (5000, 1.10)}
_BARE, _OURS, _ITEM = "no tracking", "tracker", ".item() with tensorboardX"
_LIGHTNING = {"Lightning, every step": 1, "Lightning, every 50th": 50}


class _Stopwatch:
    """Times the steps after a warm-up. It waits for the device only at the two ends."""

    def __init__(self, steps: int, device: str) -> None:
        self._warm_up = max(1, steps // 10)
        self.total = self._warm_up + steps
        self._device, self._done = device, 0
        self._marks: list[float] = []

    def after_step(self) -> None:
        self._done += 1
        if self._done in (self._warm_up, self.total):
            self._marks.append(checkpoint.now(self._device))

    def step_ms(self) -> float:
        began, ended = self._marks
        return 1e3 * (ended - began) / (self.total - self._warm_up)


def _by_hand(
    folder: Path, name: str, model: Any, batches: Iterable[Any], watch: _Stopwatch
) -> None:
    from benchmarks._loops import ten_scalars, updater

    update = updater(model, ten_scalars)
    if name == _OURS:
        import tracker

        with tracker.start(folder / "run") as run:
            for batch in run.steps(batches):
                run.log(update(batch))
                watch.after_step()
    elif name == _ITEM:
        from tensorboardX import SummaryWriter

        with SummaryWriter(str(folder)) as writer:
            for step, batch in enumerate(batches):
                for key, value in update(batch).items():
                    writer.add_scalar(key, value.item(), step)
                watch.after_step()
    else:
        for batch in batches:
            update(batch)
            watch.after_step()


def train(
    folder: Path, name: str, model: str, steps: int, device: str, toy: bool
) -> dict[str, float]:
    import torch

    from benchmarks._loops import lightning_fit, ten_scalars
    from benchmarks._models import Batches, workload

    torch.set_num_threads(1)
    work, watch = workload(model, 4, toy=toy, device=device), _Stopwatch(steps, device)
    batches = islice(cycle(Batches(work)), watch.total)
    if every := _LIGHTNING.get(name):
        settings: dict[str, Any] = {
            "every": every,
            "device": device,
            "after_step": watch.after_step,
        }
        lightning_fit(folder, work.model, ten_scalars, batches, epochs=1, **settings)
    else:
        _by_hand(folder, name, work.model, batches, watch)
    return {"ms": watch.step_ms()}


def find_gpu(folder: Path) -> dict[str, str]:
    import torch

    if not torch.cuda.is_available():
        return {}
    return {"name": f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"}


def _figures(bench: Bench, device: str) -> Results:
    for model, (steps, limit) in _MODELS.items():
        sizes = {
            "model": model,
            "steps": bench.size(steps, 2),
            "device": device,
            "toy": bench.quick,
        }
        jobs = {
            name: Job(train, {"name": name, **sizes}, "lightning" if name in _LIGHTNING else "")
            for name in (_BARE, _OURS, _ITEM, *_LIGHTNING)
        }
        times = {name: sample["ms"] for name, sample in bench.rounds(5, jobs).items()}
        bare = times.pop(_BARE)
        yield Figure(f"{model}: {_BARE}", bare, "ms")
        for name, step in times.items():
            target = Target("≤", limit) if name == _OURS else None
            yield Figure(f"{model}: {name}", step, "ms", target, bare, _BARE)
    yield from checkpoint.holds(bench, bench.size(1000, 2), device, Target("≤", 0.1))


def measure(bench: Bench) -> Results:
    """On a GPU."""
    if gpu := bench.run(Job(find_gpu)):
        yield from _figures(bench, "cuda")
        yield f"GPU: {gpu['name']}."
        return
    yield "Skipped: there is no CUDA device."
    if bench.quick:
        count = len(list(_figures(bench, "cpu")))
        yield f"Its {count} measurements ran on the CPU to check the code, and are not shown."
