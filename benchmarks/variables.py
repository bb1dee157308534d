"""What a script's large variables add to the training time that a save costs."""

import threading
import time
from pathlib import Path
from statistics import median

from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results
from benchmarks.saving import change, training_step

_TENSORS = 30


def lose_time(
    folder: Path, megabytes: float, dataset_megabytes: float, items: int, saves: int, window: int
) -> dict[str, float]:
    """Windows of steps with a save and without one alternate, so that drift hits both.

    One with a save lasts until that is written, and at least ``window`` steps, so that it has those
    in which digests are taken. The next one has as many steps.
    """
    import torch

    import tracker

    torch.set_num_threads(1)
    size = int(megabytes * 1e6 / 4 / _TENSORS)
    model = torch.nn.ParameterList(torch.rand(size) for _ in range(_TENSORS))
    dataset = torch.rand(max(1, int(dataset_megabytes * 1e6 / 4 / 128)), 128)
    samples = [(f"images/{index}.jpg", index % 1000) for index in range(max(1, items))]
    step = training_step()
    # For each window, its length and the part of it between one step's end and the next one's start.
    lengths, holds = [0.0], [0.0]
    with tracker.start(
        folder / "run", plugins=[{"checkpoint": {"final": False, "last_every_minutes": None}}]
    ) as run:
        run.attach(model=model)
        done, wanted, ended = 0, window, time.perf_counter()
        for index in run.steps(range(10**9)):
            holds[-1] += time.perf_counter() - ended
            with_save = len(lengths) % 2 == 0
            if with_save and not done:
                change(model)
                run.request_checkpoint()
            step()
            run.log(value=dataset[index % len(dataset), 0], label=samples[index % len(samples)][1])
            lengths[-1] += (now := time.perf_counter()) - ended
            done, ended = done + 1, now
            if done < wanted or _saving():
                continue
            if len(lengths) > 2 * saves:
                break
            done, wanted = 0, done if with_save else window
            lengths.append(0.0)
            holds.append(0.0)

    def extra(seconds: list[float]) -> float:
        return 1e3 * median(a - b for a, b in zip(seconds[1::2], seconds[2::2], strict=True))

    return {"lost": extra(lengths), "held": extra(holds), "entry": 1e3 * holds[0]}


def _saving() -> bool:
    return any(each.name == "tracker-save" for each in threading.enumerate())


def measure(bench: Bench) -> Results:
    """Training time lost for each save, with large variables in the script."""
    megabytes, dataset, items = bench.size((500, 2000, 10**6), (4, 4, 1000))
    common = {"megabytes": megabytes, "saves": bench.size(8, 1), "window": bench.size(100, 5)}
    jobs = {
        "without": Job(lose_time, common | {"dataset_megabytes": 0, "items": 0}),
        "with": Job(lose_time, common | {"dataset_megabytes": dataset, "items": items}),
    }
    bare, laden = bench.rounds(5, jobs).values()
    rows = {
        "lost": (f"Lost for each save of {megabytes} MB", Target("≤", 1.05)),
        "held": ("Of that, the loop is held", None),
    }
    for key, (label, target) in rows.items():
        yield Figure(f"{label}: small variables", bare[key], "ms")
        yield Figure(f"{label}: large variables", laden[key], "ms", target, bare[key], "small")
    yield Figure("Held in the loop's first steps: small variables", bare["entry"], "ms")
    yield Figure("Held in the loop's first steps: large variables", laden["entry"], "ms")
    yield f"The large variables are a tensor of {dataset:,} MB and a list of {items:,} pairs."
