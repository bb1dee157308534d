"""``fit`` on CUDA with every ordinary step checked. Under torchrun: ``on_gpu.py FOLDER``."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn import functional

import tracker
from support.fitting import blobs, mlp, points
from tracker.training import Recipe, fit
from tracker.training._update import Update

RECIPES = {
    "fp32": {"ema": 0.9, "decay": 1e-3, "clip_norm": 1.0, "accumulate": 2},
    "bf16": {"precision": "bf16", "schedule": "cosine"},
    "fp16": {"precision": "fp16", "clip_norm": 1.0},
    "fp16-sgd": {"precision": "fp16", "optimizer": "sgd", "loss_scale": 128},
    "graphs": {"compile": "reduce-overhead"},
    "graphs-accumulated": {"compile": "reduce-overhead", "accumulate": 2},
}
STEPS = 40


def step(model, batch):
    x, y = batch
    logits = model(x)
    return {"loss": functional.cross_entropy(logits, y), "size": logits.float().abs().mean()}


class Strict:
    """Makes a wait for the device an error, after the steps that allocate, compile and capture."""

    essential = True

    @tracker.hookimpl
    def on_step(self, run, progress):
        torch.cuda.set_sync_debug_mode("error" if 8 <= run.step < STEPS else "default")


def losses(folder, recipe, *plugins):
    """Returns the loss of each step as the log has it. There is no decision point in the epoch."""
    try:
        with tracker.start(
            folder, plugins=["console", "checkpoint", *plugins], decide_every=1000
        ) as run:
            fit(run, mlp(), blobs(64 * STEPS), recipe=recipe)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return [value for _, value in points(folder)["loss"]] if run.rank == 0 else None


def check(folder, name):
    """Trains twice: once forbidden to wait, and once reading each loss with ``.item()``."""
    recipe = Recipe(epochs=1, lr=0.01, step=step, **RECIPES[name])
    deferred = losses(folder / "deferred", recipe, Strict())

    read, apply = [], Update.apply

    def reading(self, *arguments):
        values, n = apply(self, *arguments)
        assert values["loss"].is_cuda
        read.append(values["loss"].item())
        return values, n

    Update.apply = reading
    try:
        logged = losses(folder / "read", recipe)
    finally:
        Update.apply = apply
    if logged is not None:
        assert logged == read
        torch.testing.assert_close(deferred, read, rtol=1e-3, atol=1e-4)
        assert len(read) == STEPS
        assert read[-1] < read[0]


if __name__ == "__main__":
    for each in RECIPES:
        check(Path(sys.argv[1], each), each)
    assert dist.get_backend() == "nccl"
