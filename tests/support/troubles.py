"""Runs with a history, for the browser view: failures, a hang, a spike, ranks, a rewind and a fork."""

import numpy as np
import torch

import tracker
from support.handmade import HandmadeRun
from support.reports import MARKUP, add_image, append_points
from tracker import events

SPIKE, DIP, EPOCH_STEPS = 4322, 1200, 2500
BLOCKS = ["embed", "blocks.0", "blocks.1", "head"]
COMMAND = ["python", "my train.py", "--name=$(touch ran); it's", "--token=***", "two\nlines"]


def _train(run, steps):
    """Rank 1 has a spike. At the reading before it, only the block with the least norm stands out."""
    random = np.random.default_rng(steps[0])
    for step in steps:
        low, high = 1 + random.random() / 20, 1.1 + random.random() / 20
        low, high = {SPIKE: (low, 40.0), DIP: (0.2, high)}.get(step, (low, high))
        run.add(events.Extremes(step=step, lowest={"loss": 0}, highest={"loss": 1}))
        over_ranks = {"mean": (low + high) / 2, "min": low, "max": high}
        values = {"loss": low} | {f"ranks/loss/{k}": v for k, v in over_ranks.items()}
        append_points(run, [(step, values)])
        if step % 5 == 0:
            norms = np.array([50, 3, 0.01, 1]) * random.uniform(0.95, 1.05, 4)
            norms[2] *= 100 if step == SPIKE - 2 else 1
            values = {"gradient_norm": norms.tolist()}
            run.add(events.Layers(step=step, name="model", blocks=BLOCKS, values=values))
        if step % 25 == 0:
            run.add(events.Output(step=step, text=f"step {step}\n"))
        if step % 1000 == 0:
            add_image(run, "samples", step, np.zeros((2, 2), np.uint8))
            run.add(events.SystemSample(step=step, values={"memory/used": 1e9}))
            run.add(events.SystemSample(step=step, host="b", values={"node1/memory/used": 3e9}))
        if step % EPOCH_STEPS == 0:
            _end_epoch(run, step)
    return run


def _end_epoch(run, step):
    when = {"step": step, "epoch": step // EPOCH_STEPS, "seconds": 1000}
    ranks = [events.RankTime(steps=EPOCH_STEPS, seconds=1000, data_seconds=s) for s in (50, 550)]
    rest = {"data_seconds": 50, "means": {}, "weights": {}, "ranks": ranks}
    run.add(events.PassEnd(phase="train", steps=EPOCH_STEPS, **when, **rest))
    run.add(events.Metrics(step=step, values={"valid/loss": 2.0}))
    run.add(events.EpochEnd(total_seconds=1000, **when))


def _record_failure(run, pause, **fields):
    run.time += pause
    run.start(edit=True).add(events.Failure(rank=1, host="b", **fields)).end("killed")


def make_crashes(folder):
    """A hang, a restart that never opens the run, a resume that fails, and one that never trains."""
    job = {"world_size": 2, "command": COMMAND}
    run = HandmadeRun(folder, host="a", **job).add(events.Horizon(epochs=3))
    _train(run, range(1, 3001))
    position = events.Position(1, (folder / "log/0001.jsonl").stat().st_size)
    _train(run, range(3001, 3041))
    run.add(events.Alert(step=3000, kind="straggler", rank=1, message="rank 1 costs the job 50%"))
    frames = [("all_reduce", "c10d.py", 7), ("read_batch", "data.py", 42)]
    states = [
        events.RankState(
            rank=rank,
            host="ab"[rank],
            step=3040,
            place="in a training step",
            stacks=[events.Stack(name="main", frames=[events.Frame(function=f, file=p, line=n)])],
        )
        for rank, (f, p, n) in enumerate(frames)
    ]
    run.add(events.Hang(step=3040, seconds=45, suspects=[1], ranks=states))
    run.add(events.Output(step=3040, rank=1, text="reading\n"))
    _record_failure(run, 10, cause="hang", message="rank 1 on b hung", attempt=1, launched=0)
    fields = {"message": "rank 1 on b: ImportError", "traceback": "Traceback:\nImportError"}
    _record_failure(run, 20, cause="error", launched=run.time, **fields)

    run.start(step=3000, from_position=position, host="c", **job).add(events.Horizon(epochs=3))
    _train(run, range(3001, 6001)).end("failed", step=6000, reason="ValueError: one\ntwo")
    run.time += 59
    run.start(step=6000, host="c", **job).time += 7
    return run.end("failed", step=6000, reason="OSError: no data")


def _fit(folder, epochs, scale):
    torch.manual_seed(0)
    plugins = [{"checkpoint": {"every_epochs": 1}}]
    with tracker.start(folder, plugins=plugins) as run:
        run.attach(model=torch.nn.Linear(1, 1))
        for _ in run.epochs(epochs):
            for _ in run.steps(range(4)):
                run.log(score=scale * run.step)


def make_branches(folder):
    """Real runs: one is rewound and trains on, one is a new fork, and one reads a third's artifact."""
    from tracker._run.branching import rewind

    _fit(folder / "rewound", 3, 1.0)
    rewind(folder / "rewound", 4)
    _fit(folder / "rewound", 2, -1.0)
    tracker.fork(folder / "rewound", folder / "fork")
    (page := folder.parent / "page.html").write_text(MARKUP)
    (large := folder.parent / "large one").write_bytes(bytes(1_100_000))
    with tracker.start(folder / "maker", plugins=[]) as run:
        run.log_artifact(page, step=3)
        run.log_artifact(large, step=3)
    with tracker.start(folder / "user", plugins=[]):
        tracker.load(folder / "maker").artifact("page.html")
