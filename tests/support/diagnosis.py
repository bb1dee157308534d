"""A small training loop with faults to order, and scenarios for ``torchrun diagnosis.py FOLDER``."""

import os
import random
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import tracker
from support.fitting import Crash, mlp

RANK = int(os.environ.get("RANK", 0))
SAVING = {"checkpoint": {"last_every_steps": 7}}


def train(folder, *plugins, at=None, wrap=lambda model: model, epochs=3, config=None, **options):
    """An epoch is 20 steps. ``at`` maps a step to a function of (model, batch) that may give a batch."""
    torch.manual_seed(0)
    model = wrap(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.95)
    data = torch.randn(20, 32, 4, generator=torch.Generator().manual_seed(RANK))
    attached = {"scheduler": scheduler} if options.pop("attach_scheduler", True) else {}
    with suppress(Crash), tracker.start(folder, plugins=plugins, config=config, **options) as run:
        run.attach(model=model, optimizer=optimizer, **attached)
        for _ in run.epochs(epochs):
            for x in run.steps(data):
                changed = (at or {}).get(run.step, lambda *_: None)(model, x)
                x = x if changed is None else changed
                optimizer.zero_grad()
                loss = (model(x + 0.01 * torch.randn(4)) - x[:, :3]).square().mean()
                loss.backward()
                optimizer.step()
                scheduler.step()
                run.log(
                    loss=loss, step_time=time.time(), odd_reading=random.SystemRandom().random()
                )
            for x in run.steps(data[:1], "valid"):
                run.log(loss=(model(x) - x[:, :3]).square().mean())
    return {
        k: v.full_tensor() if hasattr(v, "full_tensor") else v
        for k, v in model.state_dict().items()
    }


def crash(*_):
    raise Crash


def poison(model, x):
    return x * 1000


def nudge(model, x, by=0.1):
    [*model.parameters()][-1].data += by


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    for each in (model[0], model[2], model):
        fully_shard(each)
    return model


def on_ranks(root):
    ddp = nn.parallel.DistributedDataParallel
    fingerprint = {"fingerprint": {"every_steps": 10}}
    train(root / "drift", fingerprint, wrap=ddp, at={25: nudge} if RANK == 1 else {})
    bad = {33: poison} if RANK == 1 else {}
    plugins = ("guard", SAVING, fingerprint, {"summaries": {"layers": True, "every_steps": 10}})
    for name, wrap in (("ddp", ddp), ("sharded", sharded)):
        whole = train(root / name, *plugins, wrap=wrap, at=bad)
        train(root / f"{name}-cut", *plugins, wrap=wrap, at=bad | {38: crash})
        resumed = train(root / f"{name}-cut", *plugins, wrap=wrap, at=bad)
        torch.save((whole, resumed), root / f"{name}-{RANK}.pt")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    on_ranks(Path(sys.argv[1]))
    dist.destroy_process_group()
