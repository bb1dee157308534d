"""Scenarios of loaders, streams and sharded ``fit`` for ``torchrun ranked_data.py FOLDER NAME...``."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils import data

import tracker
from support.fitting import EVERY_STEP, Augmented, Crash, CrashAt, blobs, trained
from support.loading import BlobStream, Noisy, Stream, interrupted, record
from support.ranked import order_score, per_token
from tracker.data import DataLoader
from tracker.errors import UsageError
from tracker.training import Recipe, fit

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def blocks(seed=0, *, noisy=False):
    """Two blocks that have a weight in common, and one that can be sharded alone."""
    torch.manual_seed(seed)
    extra = [nn.BatchNorm1d(5), nn.Dropout(0.2)] if noisy else []
    model = nn.Sequential(
        nn.Sequential(nn.Linear(4, 5), *extra, nn.Tanh()),
        *(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(2)),
        nn.Linear(5, 3),
    )
    model[2][0].weight = model[1][0].weight
    return model


def whole(model):
    state = model.state_dict()
    return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}


def _loader(dataset):
    return data.DataLoader(dataset, 6 // RANKS)


def _stream(dataset):
    stream = BlobStream(len(dataset))
    stream.clean = dataset
    return stream


SCORED = {"score": order_score, "score_mode": "max"}
#: How the datasets are given, and the recipe. Neither 25 nor 7 samples divide among the ranks.
SAME = {
    "clipped": (None, {"optimizer": "sgd", "clip_norm": 0.5, "decay": 0.01, "test_drive": 1}),
    "averaged": (None, {"accumulate": 2, "ema": 0.5, "freeze": ["0"], **SCORED}),
    "tokens": (None, {"optimizer": "sgd", "accumulate": 3, "step": per_token}),
    "loader": (_loader, {"optimizer": "sgd", "accumulate": 5, **SCORED}),
    "stream": (_stream, {"optimizer": "sgd", "accumulate": 1, "batch_size": 30, **SCORED}),
}


def same_weights(folder, shard=True):
    found = {}
    for name, (wrap, recipe) in SAME.items():
        model = blocks(seed=RANK).double()  # only rank 0's weights may count
        sets = [blobs(size, size, torch.float64) for size in (25, 7, 1)]
        train, valid, test = map(wrap, sets) if wrap else sets
        options = {"epochs": 2, "batch_size": 6, "lr": 0.1, "shard": shard} | recipe
        trained(folder / name, model, train, valid, test=test, plugins=["checkpoint"], **options)
        assert all(each.requires_grad for each in model.parameters())
        assert isinstance(model[0][0].weight, DTensor) == (shard and RANKS > 1)
        found[name] = whole(model)
    return found


def same_weights_copied(folder):
    return same_weights(folder, shard=False)


RESUMED = {
    "dataset": (lambda: Augmented(25), {"ema": 0.9, "precision": "fp16", "clip_norm": 1}),
    "stream": (lambda: BlobStream(25, jitter=0.1), {"precision": "bf16", "accumulate": 3}),
}


def resumed(folder):
    def attempt(run, name, *plugins):
        make, recipe = RESUMED[name]
        options = {"steps": 7, "batch_size": 6, "valid_every_steps": 3, "shard": True} | recipe
        sets = make(), BlobStream(5, 1)
        model = blocks(noisy=True)
        trained(folder / run, model, *sets, test=blobs(3), plugins=plugins, lr=0.05, **options)
        return whole(model)

    found = {}
    for name in RESUMED:
        for step in (3, 5):
            with suppress(Crash):
                attempt(f"{name}-cut", name, EVERY_STEP, CrashAt(step))
        runs = (f"{name}-cut", f"{name}-whole")
        found[name] = [attempt(run, name, "checkpoint") for run in runs]
    return found


def transfer(folder):
    first = trained(folder / "a", blocks(), blobs(6), plugins=["checkpoint"], epochs=1, shard=True)
    how = {"transfer": {"source": folder / "a"}, "epochs": 1, "lr": 0, "shard": True}
    return whole(first), whole(trained(folder / "b", blocks(1), blobs(6), **how))


def own_sharding(folder):
    model = fully_shard(blocks(), mesh=dist.init_device_mesh("cpu", (RANKS,)))
    before = whole(model)
    with tracker.start(folder, plugins=["checkpoint"]) as run:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        recipe = Recipe(epochs=1, shard=True, device="cpu")
        fit(run, model, blobs(6), blobs(3), recipe, optimizer=optimizer)
    return before, whole(model)


def refused(folder):
    plain, scalar = blocks(), blocks()
    scalar.scale = nn.Parameter(torch.ones(()))
    messages = []
    with tracker.start(folder, plugins=[]) as run:
        for model, recipe, optimizer in [
            (plain, {}, torch.optim.SGD(plain.parameters())),
            (scalar, {}, None),
            (nn.Embedding(2, 2, sparse=True), {}, None),
            (fully_shard(blocks()), {"ema": 0.5}, None),
            (fully_shard(blocks()), {"shard": False}, None),
        ]:
            try:
                fit(
                    run,
                    model,
                    blobs(6),
                    None,
                    Recipe(**{"shard": True} | recipe),
                    optimizer=optimizer,
                )
            except UsageError as error:
                messages.append(str(error))
    return messages


def uneven_streams(folder):
    def make():
        return DataLoader(Stream(9 if RANK else 6), 2, split=False)

    return record(folder / "whole", make), interrupted(folder / "cut", make, [2, 3, 5])


def single_samples(folder):
    return record(folder, lambda: DataLoader(Noisy(5)), epochs=1)


LOADERS = {
    "map": lambda: DataLoader(Noisy(29), 2, shuffle=True),
    "stream": lambda: DataLoader(Stream(29), 2, num_workers=1),
}


def begun(folder):
    """Leaves runs with three steps done, for one process to finish."""
    return {name: record(folder / name, make, 4, epochs=1) for name, make in LOADERS.items()}


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for scenario in sys.argv[2:]:
        print(f"rank {RANK}: {scenario}", flush=True)
        torch.save(globals()[scenario](root / scenario), root / f"{scenario}-{RANK}.pt")
