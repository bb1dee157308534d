"""Scenarios for ``torchrun ranked.py FOLDER NAME...``. Each rank keeps what a scenario returns."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Subset, TensorDataset

import tracker
from support.fitting import (
    EVERY_STEP,
    At,
    Augmented,
    Crash,
    CrashAt,
    blobs,
    mlp,
    noisy_mlp,
    trained,
)
from support.processes import wait_for
from tracker.errors import RankError, ResumeError

RANK = int(os.environ.get("RANK", 0))


def per_token(model, batch):
    """A loss over an uneven number of tokens: a sample of class c has c + 1."""
    x, y = batch
    tokens = y + 1
    losses = functional.cross_entropy(model(x), y, reduction="none")
    return {"loss": (losses * tokens).sum() / tokens.sum(), "n": tokens.sum()}


def order_score(outputs, targets):
    """Changes if a prediction is lost, repeated or out of place."""
    return (outputs[:, 0] * torch.arange(1, len(outputs) + 1)).sum() + targets[-1]


#: With batches of 8, 25 samples leave a last batch of one, and 29 one of five.
SAME = {
    "plain": (25, {"optimizer": "sgd", "clip_norm": 0.5}),
    "accumulated": (29, {"accumulate": 2, "ema": 0.5, "schedule": "cosine"}),
    "tokens": (25, {"optimizer": "sgd", "accumulate": 3, "step": per_token}),
    "scored": (29, {"score": order_score, "score_mode": "max", "save_predictions": True}),
}


def same_weights(folder):
    found = {}
    for name, (size, recipe) in SAME.items():
        model = mlp(seed=RANK).double()  # only rank 0's weights may count
        train, valid = blobs(size, 0, torch.float64), blobs(11, 1, torch.float64)
        options = {"epochs": 2, "batch_size": 8, "lr": 0.1} | recipe
        trained(folder / name, model, train, valid, test=valid, plugins=["checkpoint"], **options)
        found[name] = model.state_dict()
    return found


def one_third(folder):
    model = nn.Linear(1, 2)
    with torch.no_grad():
        model.weight.zero_()
        model.bias.copy_(torch.tensor([1.0, 0.0]))
    data = TensorDataset(torch.zeros(3, 1), torch.tensor([0, 1, 1]))
    wrapped = DistributedDataParallel(model)  # fit needs no wrapper, and is not put out by one
    trained(folder, wrapped, data, data, test=Subset(data, [0]), epochs=1, lr=0)


def _noisy_fit(folder, *plugins, workers=0):
    model = noisy_mlp()
    recipe = {"epochs": 2, "batch_size": 12, "accumulate": 2, "ema": 0.9, "workers": workers}
    recipe |= {"optimizer": "sgd", "lr": 0.1}  # steps large enough to show a gradient's last bit
    data = Augmented(49), blobs(7, 1)  # five steps, the last with one sample
    return trained(
        folder, model, *data, test=data[1], plugins=[EVERY_STEP, *plugins], **recipe
    ).state_dict()


def fit_whole(folder):
    return _noisy_fit(folder)


def fit_crashed(folder):
    for step in (3, 6, 9):
        with suppress(Crash):
            _noisy_fit(folder, CrashAt(step))
    return _noisy_fit(folder)


def workers_whole(folder):
    return _noisy_fit(folder, workers=1)


def workers_crashed(folder):
    with suppress(Crash):
        _noisy_fit(folder, CrashAt(8), workers=1)
    return _noisy_fit(folder, workers=1)


def _sparse_fit(folder, *plugins):
    torch.manual_seed(0)
    model = nn.Sequential(nn.EmbeddingBag(9, 4, sparse=True), *mlp())
    data = TensorDataset(torch.randint(9, (36, 3)), torch.randint(3, (36,)))
    recipe = {"epochs": 2, "batch_size": 12, "optimizer": "sgd", "momentum": 0, "lr": 0.1}
    return trained(folder, model, data, plugins=[EVERY_STEP, *plugins], **recipe).state_dict()


def sparse_whole(folder):
    return _sparse_fit(folder)


def sparse_crashed(folder):
    for step in (3, 5):
        with suppress(Crash):
            _sparse_fit(folder, CrashAt(step))
    return _sparse_fit(folder)


def _once(folder, rank, step, number):
    """The first time that ``rank`` gets to ``step``, it is sent that signal."""

    def send(run):
        mark = folder.with_suffix(".sent")
        if run.rank == rank and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), number)

    return At(step, send)


def fit_killed(folder):
    return _noisy_fit(folder, _once(folder, 1, 8, signal.SIGKILL))


def early_stop(folder):
    plugins = [{"early_stop": {"patience": 2}}]
    trained(
        folder, mlp(), blobs(24), blobs(5), plugins=plugins, lr=0, batch_size=6, valid_every_steps=3
    )


def transfer(folder):
    source = folder / "source"
    options = {"batch_size": 6, "epochs": 2}
    first = trained(source, mlp(), blobs(12), blobs(5), plugins=["checkpoint"], **options)
    how = {"source": source, "start_epoch": 2, "carry_curve": True}
    second = trained(
        folder / "target", mlp(1), blobs(18), transfer=how, lr=0, test_drive=1, **options
    )
    return first.state_dict(), second.state_dict()


def refused(folder):
    trained(folder, mlp(), blobs(6), epochs=1)
    try:
        trained(folder, mlp(), blobs(6), epochs=1)
    except ResumeError as error:
        return str(error)


def _own_loop(folder, *plugins, sizes=(16, 16, 16), decide_every=2):
    """A user's DDP script. Rank r's shard has ``sizes[r]`` samples, in batches of four."""
    with tracker.start(folder, plugins=plugins, decide_every=decide_every) as run:
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 3))
        model = DistributedDataParallel(layers, find_unused_parameters=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.manual_seed(RANK)
        loader = DataLoader(blobs(sizes[RANK], RANK), batch_size=4, shuffle=sizes[RANK] > 0)
        run.attach(model=model, optimizer=optimizer)
        for _ in run.epochs(3):
            with model.join(enable=len(set(sizes)) > 1):
                for x, y in run.steps(loader):
                    loss = functional.cross_entropy(model(x), y)
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    run.log(loss=loss, rank=RANK, n=len(y))
            for value in run.steps([[1.0, 0.0], [0.0], []][RANK], "valid"):
                run.log(loss=value)
    return {"weights": layers.state_dict(), "step": run.step, "id": run.id}


def own_whole(folder):
    return _own_loop(folder, "checkpoint")


def own_uneven(folder):
    return _own_loop(
        folder, "checkpoint", sizes=(6, 20, 0) if dist.get_world_size() == 3 else (20, 6)
    )


def own_uneven_resumed(folder):
    with suppress(Crash):
        _own_loop(folder / "cut", "checkpoint", CrashAt(3), sizes=(8, 4, 4))
    return [_own_loop(folder / each, "checkpoint", sizes=(8, 4, 4)) for each in ("cut", "whole")]


def own_stopped(folder):
    return _own_loop(folder, At(5, lambda run: run.rank == 1 and run.request_stop()))


def own_signalled(folder):
    try:
        _own_loop(folder, "checkpoint", _once(folder, 1, 5, signal.SIGTERM))
    except SystemExit as leaving:
        first = tracker.load(folder) if RANK == 0 else None
        saved = first and (first.status, tracker.checkpoints.find(folder).step)
        return _own_loop(folder, "checkpoint") | {"code": leaving.code, "saved": saved}


def own_killed(folder):
    return _own_loop(folder, EVERY_STEP, _once(folder, 1, 7, signal.SIGKILL))


def plain_ddp(folder):
    for last in (7, 8):
        torch.manual_seed(RANK)
        model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        plugins = [{"checkpoint": {"last_every_steps": 4}}, CrashAt(last)]
        with suppress(Crash), tracker.start(folder, plugins=plugins) as run:
            run.attach(model=model, optimizer=optimizer)
            for _ in run.steps(range(9)):
                optimizer.zero_grad()
                model(torch.randn(4, 4)).square().mean().backward()
                optimizer.step()
        dist.barrier()


def straggler(folder):
    with tracker.start(folder, plugins=[]) as run:
        for _ in run.steps(range(2)):
            time.sleep(0.2 * (RANK == 1))
        if RANK == 0:
            for value in run.steps([3.0], "sample", sync=False):
                run.log(value=value)


def _error_of(folder, body, **options):
    try:
        with tracker.start(folder, plugins=[], **options) as run:
            body(run)
    except (RankError, Crash) as error:
        return f"{type(error).__name__}: {error}"


def one_fails(folder):
    def body(run):
        if RANK == 1:
            raise Crash("out of memory")

    return _error_of(folder, body)


def astray(folder):
    return _error_of(folder, lambda run: list(run.steps([1], "test" if RANK else "valid")))


def silent(folder):
    def body(run):
        if RANK == 1:
            wait_for(lambda: tracker.load(folder).status == "failed")

    dist.barrier()
    return _error_of(folder, body, rank_timeout=3)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for scenario in sys.argv[2:]:
        print(f"rank {RANK}: {scenario}", flush=True)
        result = globals()[scenario](root / scenario)
        torch.save(result, root / f"{scenario}-{RANK}.pt")
