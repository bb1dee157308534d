"""A small training script that uses every source of randomness, and ways to interrupt it."""

import os
import random
import signal
import time
import warnings
from contextlib import ExitStack, suppress

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import tracker

STEPS_PER_EPOCH = 5
EVERY_STEP = [{"checkpoint": {"last_every_steps": 1}}]


class Crash(Exception):
    pass


class Augmented(Dataset):
    def __init__(self, size):
        self.inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        self.loads = 0

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        self.loads += 1
        noise = torch.randn(4) * 0.1 + random.random() * 0.1 + np.random.rand() * 0.1
        return self.inputs[index] + noise, self.inputs[index].sum(0, keepdim=True)


def make_loader(data, *, workers=0, generator=False, stateful=False, **options):
    kind = DataLoader
    if stateful:
        from torchdata.stateful_dataloader import StatefulDataLoader as kind
    own = torch.Generator().manual_seed(5) if generator else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return kind(data, 4, shuffle=True, num_workers=workers, generator=own, **options)


def train(
    run_dir,
    *,
    epochs=3,
    plugins=EVERY_STEP,
    accumulate=1,
    wrap=lambda loader: loader,
    attach_loader=False,
    ballast=0,
    frozen=0,
    loader=None,
    data=None,
    during=lambda run, where: None,
    opening=lambda run: None,
    **options,
):
    """Returns the final weights. ``during(run, where)`` is called at each place a crash may come."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda e: np.cos(e / 50))
    batches = make_loader(data or Augmented(18), **(loader or {}))
    valid = DataLoader(Augmented(6), 4)

    def validate():
        model.eval()
        for x, y in run.steps(valid, "valid"):
            run.log(loss=(model(x) - y).square().mean(), n=len(y))

    with tracker.start(run_dir, plugins=plugins, **options) as run, ExitStack() as afterwards:
        # Left to the garbage collector, a stateful loader waits 5 s for each worker.
        afterwards.callback(setattr, batches, "_iterator", None)
        run.attach(model=model, optimizer=optimizer, schedule=schedule)
        if ballast:  # floats that make a save last
            run.attach(ballast=nn.ParameterList([torch.zeros(ballast)]))
        if frozen:  # floats that go into a shared part
            run.attach(frozen=nn.ParameterList([torch.arange(float(frozen))]))
        if attach_loader:
            run.attach(loader=batches)
        validate()
        opening(run)
        for _ in run.epochs(epochs):
            run.log(lr=schedule.get_last_lr()[0], draw=random.random())
            with torch.no_grad():
                model[0].weight.mul_(0.99)
            model.train()
            for x, y in run.steps(wrap(batches), accumulate=accumulate):
                loss = (model(x) - y).square().mean()
                loss.backward()
                if run.update_due:
                    optimizer.step()
                    optimizer.zero_grad()
                    run.log(loss=loss, n=len(y))
                if ballast:
                    run.attached["ballast"][0].data[0] += 1
                during(run, "step")
            during(run, "between")
            validate()
            schedule.step()
            during(run, "bottom")
        run.log(final=model[0].weight.sum())
        during(run, "after")
    return [value.tolist() for value in model.state_dict().values()]


def crash_at(step, place="step"):
    def during(run, where):
        if (run.step, where) == (step, place):
            raise Crash

    return during


def points(run_dir):
    record = tracker.load(run_dir)
    series = (record.metric(name) for name in record.names)
    return {each.name: list(zip(each.steps, each.values, strict=True)) for each in series}


def signalled(run_dir, number, *, step=7, times=1, handler=None, hide_loader=False, **options):
    """Trains, and signals its whole process group in the middle of a step."""

    def during(run, where):
        if (run.step, where) == (step, "step"):
            for _ in range(times):
                os.killpg(0, number)
                time.sleep(0.2)

    def own_handler(*_):
        print("own handler", flush=True)
        if handler == "exits":
            raise SystemExit(9)

    if handler:
        signal.signal(number, own_handler)
    if hide_loader:
        options["wrap"] = lambda loader: (batch for batch in loader)
    train(run_dir, plugins=["checkpoint", "stats"], during=during, **options)


def killed_while_workers_start(run_dir):
    trainer = os.getpid()

    def kill_trainer(worker):
        os.kill(trainer, signal.SIGKILL)
        time.sleep(0.2)

    train(run_dir, loader={"workers": 1, "worker_init_fn": kill_trainer})


def interrupted_beside_an_idle_run(folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    idle = tracker.start(folder / "idle", plugins=[])
    with suppress(KeyboardInterrupt):
        signalled(folder / "busy", signal.SIGINT)
    idle.finish()
