"""Scenarios for ``torchrun own_state.py FOLDER``, in which the ranks' states differ."""

import contextlib
import os
import signal
import sys
from collections import deque
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import tracker


def score(model):
    return (model[-1].bias - 0.3).abs().item()


def train(folder, kind, stop=None):
    rank = dist.get_rank()
    torch.manual_seed(rank)
    net = nn.Sequential(
        nn.BatchNorm1d(4), nn.Linear(4, 256), nn.Linear(256, 256), nn.Linear(256, 1)
    )
    if kind == "layers":
        model = nn.ModuleDict({f"stage{rank}": net})
    else:
        model = DistributedDataParallel(net, forward_sync_buffers=False)
    if kind == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    else:
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
    queue, total = deque(maxlen=3), 0.0
    net.register_buffer("slot", torch.tensor(0))
    with tracker.start(folder, plugins=["checkpoint"]) as run:
        run.attach(model=model, optimizer=optimizer, queue=queue)
        for _ in run.epochs(3):
            for _ in run.steps(range(6)):
                if rank == 0 and run.step % 2:
                    run.log({"valid/loss": score(net)})
                if run.step == 1:
                    net.slot -= rank  # every bit of -1 differs from 0
                x = torch.randn(8, 4) + rank
                queue.append(x.mean())
                total += x.max().item()
                output = (net if kind == "layers" else model)(x)
                optimizer.zero_grad()
                (output - sum(queue) - total / 99).square().mean().backward()
                optimizer.step()
                if run.step == stop and rank == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
    return model.state_dict(), list(queue), total


if __name__ == "__main__":
    dist.init_process_group("gloo")
    root = Path(sys.argv[1])
    for kind in ("buffers", "zero", "layers"):
        whole = train(root / f"{kind}-whole", kind)
        with contextlib.suppress(SystemExit):
            train(root / kind, kind, stop=8)
        torch.save((whole, train(root / kind, kind)), root / f"{kind}-{dist.get_rank()}.pt")
    dist.destroy_process_group()
