"""Scenarios for ``torchrun sharded.py FOLDER NAME...``, with models that FSDP2 shards."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tracker
from support.jobs import Crash
from support.processes import wait_for
from tracker.errors import TrackerError

RANK = int(os.environ.get("RANK", 0))
PLUGINS = [{"checkpoint": {"last_every_steps": 1, "every_steps": 5}}]


def make_model(shard=None):
    """No size divides evenly, and the last layer leaves all ranks but the first an empty shard."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(0.2), nn.Linear(7, 7), nn.Linear(7, 7)
    )
    model[4].weight = model[3].weight
    model.append(nn.Linear(7, 1))
    if shard == "tensor":
        model = nn.Sequential(nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, 1))
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if shard:
        size = dist.get_world_size()
        shape, names = ((size, 1), ("copies", "shards")) if shard == "hybrid" else ((size,), None)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    return model


def whole(model, optimizer):
    """The weights and the optimizer's state as plain tensors. Every rank must call it."""
    state = optimizer.state_dict()["state"]
    tensors = model.state_dict() | {f"{i}.{k}": v for i in state for k, v in state[i].items()}
    return {
        k: v.full_tensor() if hasattr(v, "full_tensor") else v.clone() for k, v in tensors.items()
    }


def train(folder, shard="fully", during=lambda run: None, plugins=PLUGINS, epochs=3, **options):
    """An update follows every third batch, so some checkpoints hold gradients."""
    model = make_model(shard)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    torch.manual_seed(0 if shard == "tensor" else RANK)
    data = torch.randn(4, 6, 5)
    with tracker.start(folder, plugins=plugins, transient=["attached"], **options) as run:
        run.attach(model=model, optimizer=optimizer)
        attached = whole(model, optimizer)
        for _ in run.epochs(epochs):
            model.train()
            for x in run.steps(data):
                loss = (model(x) - x[:, :1]).square().mean()
                loss.backward()
                if run.step % 3 == 0:
                    run.log(norm=nn.utils.clip_grad_norm_(model.parameters(), 1.0))
                    optimizer.step()
                    optimizer.zero_grad()
                run.log(loss=loss, rank=RANK)
                during(run)
            model.eval()
            for x in run.steps(data[:1], "valid"):
                with torch.no_grad():
                    run.log(loss=abs(run.epoch - 2), output=model(x).sum())
        last = whole(model, optimizer)
        run.load_best()
        return {"attached": attached, "last": last, "best": whole(model, optimizer)}


def at(step, action):
    return lambda run: action(run) if run.step == step else None


def crash(run):
    raise Crash


def interrupted(folder, steps=(2, 5, 8, 9), **options):
    for step in steps:
        with suppress(Crash):
            train(folder, during=at(step, crash), **options)
        dist.barrier()


def uninterrupted(folder):
    return train(folder)


def crashed(folder):
    interrupted(folder)
    return train(folder)


def hybrid(folder):
    interrupted(folder / "cut", (8,), shard="hybrid")
    return [train(folder / each, "hybrid") for each in ("cut", "whole")]


def tensor_parallel(folder):
    interrupted(folder / "cut", (8,), shard="tensor")
    return [train(folder / each, "tensor") for each in ("cut", "whole")]


def signalled(folder):
    def send(run):
        if RANK == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    with suppress(SystemExit):
        train(folder, during=at(6, send), plugins=["checkpoint"], decide_every=7)
    dist.barrier()
    return train(folder, plugins=["checkpoint"])


def slow_steps(folder):
    """Twenty such steps would outlast a short grace period."""

    def during(run):
        time.sleep(1.1 if run.step < 3 else 0)
        if (RANK, run.step) == (1, 2):
            os.kill(os.getpid(), signal.SIGTERM)

    with suppress(SystemExit):
        train(folder, during=during, plugins=["checkpoint"])


def damaged(folder):
    interrupted(folder, (8,))
    if RANK == 0:
        (folder / tracker.checkpoints.find(folder).shards[1].path).write_bytes(b"")
    dist.barrier()
    return train(folder)


def rewound(folder):
    train(folder)
    return train(folder, rewind_to=5)


def forked(folder):
    if RANK == 0:
        tracker.fork(folder.parent / "uninterrupted", folder, step=10)
    dist.barrier()
    return train(folder)


def killed_in_mid_save(folder):
    """Rank 1's file of step 7 is a pipe that nobody reads, so its save can never complete."""

    def during(run):
        shards = run.dir / "checkpoints/epoch=0002-step=00000007.shards"
        if RANK == 1 and run.step == 7 and not run.resumed:
            shards.mkdir(exist_ok=True)
            os.mkfifo(shards / "__1_0.distcp")
        if RANK == 1 and run.step == 8 and not run.resumed:
            wait_for((shards / "__0_0.distcp").exists)
            os.kill(os.getpid(), signal.SIGKILL)

    return train(folder, during=during)


def stopped_at_seven(folder):
    interrupted(folder, (7,))


def resharded(folder):
    """The test has put a run there that another number of ranks, or a plain model, left."""
    return train(folder)


def _error_of(call):
    try:
        call()
    except TrackerError as error:
        return f"{type(error).__name__}: {error}"


def separate_disks(folder):
    return _error_of(lambda: train(folder / f"node-{RANK}"))


def _fine_tune(place, crash_at=None, seed=0):
    """Each rank has 2 MB of a frozen base."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(1100, 1000).requires_grad_(False), nn.Linear(1000, 2))
    optimizer = torch.optim.AdamW(fully_shard(model).parameters(), 0.01)
    with suppress(Crash), tracker.start(place, plugins=PLUGINS) as run:
        run.attach(model=model, optimizer=optimizer)
        for x in run.steps(torch.randn(6, 3, 1100)):
            optimizer.zero_grad()
            model(x + RANK).square().mean().backward()
            optimizer.step()
            at(crash_at, crash)(run)
    dist.barrier()
    return whole(model, optimizer)


def frozen(folder):
    _fine_tune(folder / "cut", crash_at=4)
    return [_fine_tune(folder / name) for name in ("cut", "whole")]


def rotten(folder):
    """Each rank's frozen shards are damaged, and at first the script builds other weights."""
    _fine_tune(folder, crash_at=4)
    (part,) = folder.glob(f"checkpoints/parts/*__{RANK}_0.distcp")
    sound = part.read_bytes()
    part.write_bytes(sound[: 2**20] + b"rot" + sound[2**20 + 3 :])
    dist.barrier()
    refusal = _error_of(lambda: _fine_tune(folder, seed=1))
    _fine_tune(folder, crash_at=4)
    return refusal, part.read_bytes() == sound, _fine_tune(folder)


def lora_base():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 3))


def lora(folder):
    import peft

    config = peft.LoraConfig(r=3, target_modules=["0"], modules_to_save=["2"])
    model = fully_shard(peft.get_peft_model(lora_base(), config))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tracker.start(folder, plugins=PLUGINS) as run:
        run.attach(model=model, optimizer=optimizer)
        for x in run.steps(torch.randn(3, 4, 5)):
            model(x + RANK).square().mean().backward()
            optimizer.step()
    with torch.no_grad():
        return model(torch.ones(1, 5))


def at_a_url(folder):
    """Each rank has a disk of its own, and a new one after the crash."""
    for start, crash_at in enumerate((4, None)):
        os.environ["TRACKER_CACHE"] = str(folder / f"disk-{start}-{RANK}")
        result = _fine_tune(f"file://{folder}/store", crash_at)
    del os.environ["TRACKER_CACHE"]
    return result


def one_rank_tracks(folder):
    return _error_of(lambda: train(folder / str(RANK), distributed=False))


def unwritable_shard(folder):
    def block(run):
        if RANK == 1:
            (run.dir / "checkpoints/epoch=0001-step=00000002.shards/__1_0.distcp").mkdir(
                parents=True
            )

    return _error_of(lambda: train(folder, during=at(2, block)))


def summaries(folder):
    """Every rank has the same data, so a plain model in one process takes the same steps."""
    for shard in ("fully", None):
        model = make_model(shard).eval()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        name = shard or f"plain-{RANK}"
        plugins = [{"summaries": {"every_steps": 2}}]
        with tracker.start(folder / name, plugins=plugins, distributed=bool(shard)) as run:
            run.attach(model=model, optimizer=optimizer)
            for x in run.steps(torch.randn(4, 6, 5)):
                model(x).square().mean().backward()
                run.log(norm=nn.utils.clip_grad_norm_(model.parameters(), 100.0))
                run.log_histogram("first", model[0].weight)
                optimizer.step()
                optimizer.zero_grad()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    root = Path(sys.argv[1])
    for scenario in sys.argv[2:]:
        print(f"rank {RANK}: {scenario}", flush=True)
        result = globals()[scenario.partition("-")[0]](root / scenario)
        torch.save(result, root / f"{scenario}-{RANK}.pt")
        dist.barrier()
    dist.destroy_process_group()
