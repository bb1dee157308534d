"""What the plugins that diagnose a run add to a step of the example language model."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results

_TURN = 5
_PLUGINS: dict[str, Any] = {
    "fingerprint": "fingerprint",
    "guard": "guard",
    "summaries with layers": {"summaries": {"layers": True}},
}


def take_turns(folder: Path, name: str, steps: int) -> dict[str, float]:
    """Two runs in one process alternate every few steps, so that a drift in speed hits both."""
    import numpy as np
    import torch

    import tracker
    from examples.language_model import Transformer, Windows, next_byte, topics

    torch.set_num_threads(1)
    text = np.frombuffer("".join(topics.values()).encode(), np.uint8)
    batches = list(torch.utils.data.DataLoader(Windows(text), 24, drop_last=True))

    def training(run: tracker.Run) -> Any:
        torch.manual_seed(0)
        model = Transformer()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        run.attach(model=model, optimizer=optimizer)
        for batch in run.steps(batches[step % len(batches)] for step in range(steps + 2)):
            optimizer.zero_grad()
            (loss := next_byte(model, batch)["loss"]).backward()
            optimizer.step()
            run.log(loss=loss)
            yield

    seconds = {"with": 0.0, "without": 0.0}
    with ExitStack() as stack:
        plugins = {"with": [_PLUGINS[name]], "without": []}
        runs = {
            k: stack.enter_context(tracker.start(folder / k, plugins=plugins[k])) for k in plugins
        }
        loops = {key: training(run) for key, run in runs.items()}
        for loop in 2 * [*loops.values()]:
            next(loop)  # the first steps import and allocate
        for _ in range(steps // _TURN):
            for key, loop in loops.items():
                began = time.perf_counter()
                for _ in range(_TURN):
                    next(loop)
                seconds[key] += time.perf_counter() - began
    return {key: 1e3 * each / steps for key, each in seconds.items()}


def measure(bench: Bench) -> Results:
    """A step of the example language model, with each plugin that diagnoses a run."""
    jobs = {name: Job(take_turns, {"name": name, "steps": bench.size(400, 5)}) for name in _PLUGINS}
    for name, sample in bench.rounds(3, jobs).items():
        target = Target("≤", 1.02) if name == "fingerprint" else None
        yield Figure(name, sample["with"], "ms", target, sample["without"], "no plugin")
