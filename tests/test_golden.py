"""Runs written in each released format still open and resume. They are never regenerated.

Those of format 1 are what the two functions below left when they crashed: ``own_loop`` at steps 2 and
then 8, and ``with_fit`` at step 6. ``in_stages`` crashed at step 8, in a later release.
"""

import math
import shutil
from collections import deque
from pathlib import Path

import pytest
import torch

import tracker
from support import tensorboard
from support.jobs import Crash, points
from support.processes import cli
from tracker.training import Recipe, fit

GOLDEN = Path(__file__).parent / "golden"
PLUGINS = ["console", "stats", "early_stop", {"checkpoint": {"last_every_steps": 3}}]


def own_loop(run_dir, crash_at=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1).requires_grad_(False)
    model.weight.zero_()
    loader = torch.utils.data.DataLoader(range(4), shuffle=True)
    with tracker.start(run_dir, config={"lr": 0.5}, plugins=PLUGINS) as run:
        run.attach(model=model)
        run.tag("golden")
        for epoch in run.epochs(3):
            for item in run.steps(loader):
                model.weight.mul_(2).add_(item)
                run.log(loss=1 / run.step, item=item)
                if run.step == crash_at:
                    raise Crash
            for _ in run.steps([0], "valid"):
                run.log(loss=1 / epoch, odd=math.inf)
            run.log_image("square", torch.eye(2))
            run.log_histogram("items", [1, 2, 2])
            run.log_text("sample", "é")
    return model.weight.item()


def with_fit(run_dir, crash_at=None):
    class Crasher:
        essential = True

        @tracker.hookimpl
        def on_step(self, run):
            if run.step == crash_at:
                raise Crash

    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2)
    data = torch.utils.data.TensorDataset(torch.randn(8, 2), torch.arange(8) % 2)
    recipe = Recipe(epochs=2, batch_size=2, lr=0.1, ema=0.5, device="cpu")
    with tracker.start(run_dir, plugins=[*PLUGINS, Crasher()]) as run:
        fit(run, model, data, data, recipe)
    return model.weight.flatten().tolist()


def in_stages(run_dir, crash_at=None):
    """It changes all that format 1 kept outside the state dicts."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.Dropout(0), torch.nn.Linear(2, 1))
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model[2].parameters(), 0.1)
    generator = torch.Generator().manual_seed(3)
    loader = torch.utils.data.DataLoader(torch.randn(3, 1), shuffle=True, generator=generator)
    with tracker.start(run_dir, plugins=[{"checkpoint": {"last_every_steps": 7}}]) as run:
        run.attach(model=model, optimizer=optimizer)
        for epoch in run.epochs(4):
            if epoch == 2:
                model[1].p = 0.3
                optimizer = torch.optim.Adam(model.requires_grad_().parameters(), 0.1)
                run.attach(optimizer=optimizer)
            for x in run.steps(loader):
                (loss := model(x).square().sum()).backward()
                if run.step % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                run.log(loss=loss)
                if run.step == crash_at:
                    raise Crash
    return model[0].weight.flatten().tolist()


def with_variables(run_dir, crash_at=None):
    """Format 3 has it as it crashed at step 8."""
    torch.manual_seed(0)
    model, queue, rate = torch.nn.Linear(1, 1), deque(maxlen=2), 1.0
    with tracker.start(run_dir, plugins=[{"checkpoint": {"last_every_steps": 7}}]) as run:
        run.attach(model=model, queue=queue)
        for total in (1, 3):
            for _ in run.epochs(total):
                for x in run.steps(torch.randn(3)):
                    queue.append(x * (rate := rate * 0.9))
                    model.bias.data += sum(queue)
                    run.log(bias=model.bias)
                    if run.step == crash_at:
                        raise Crash
            rate += model.bias.item()
    return rate


def with_parts(run_dir, crash_at=None):
    """Format 4 has it as it crashed at step 5. Equal tensors are stored once, which keeps it small."""
    model = torch.nn.ParameterDict({f"frozen {n}": torch.arange(2048.0) for n in range(260)})
    model["head"] = torch.zeros(1)
    with tracker.start(run_dir, plugins=[{"checkpoint": {"last_every_steps": 2}}]) as run:
        run.attach(model=model.requires_grad_(False))
        for _ in run.steps(range(6)):
            model["head"].add_(model["frozen 7"][run.step])
            run.log(head=model["head"])
            if run.step == crash_at:
                raise Crash
    return model["head"].item()


def test_format_4_reads_whole():
    state = tracker.checkpoints.read(GOLDEN / "format-4/parts")["model"]
    assert state.pop("head") == 1 + 2 + 3 + 4
    assert all(torch.equal(each, torch.arange(2048.0)) for each in state.values())
    assert len(state) == 260


def test_format_1_reads_whole(run_dir):
    record = tracker.load(shutil.copytree(GOLDEN / "format-1" / "own-loop", run_dir))
    assert (record.status, record.config, record.tags) == ("failed", {"lr": 0.5}, {"golden": ""})
    assert record.metric("loss").values == [1 / step for step in range(1, 9)]
    assert points(run_dir)["valid/odd"] == [(4, math.inf)]
    assert (record.best.step, record.best.value) == (4, 1)
    assert {event.type for event in record.events()} >= {"image", "histogram", "text", "checkpoint"}
    assert not any(isinstance(event, tracker.events.Unknown) for event in record.events())
    assert cli("check", run_dir).returncode == 0
    assert cli("replay", run_dir, "--to", "tensorboard").returncode == 0
    assert tensorboard.scalars(run_dir) == tensorboard.logged_scalars(run_dir)


SCRIPTS = {
    "format-1/own-loop": own_loop,
    "format-1/fit": with_fit,
    "format-1/stages": in_stages,
    "format-3/variables": with_variables,
    "format-4/parts": with_parts,
}


@pytest.mark.parametrize(("name", "script"), SCRIPTS.items())
def test_each_format_resumes(tmp_path, name, script, caplog):
    old = shutil.copytree(GOLDEN / name, tmp_path / "old")
    assert script(old) == pytest.approx(script(tmp_path / "new"), rel=1e-5)
    starts = [event for event in tracker.load(old).events() if event.type == "start"]
    assert starts[-1].step > 0
    assert not caplog.records
    expected = points(tmp_path / "new")
    for metric, found in points(old).items():
        assert dict(found) == pytest.approx(dict(expected[metric]), rel=1e-5)
        assert len(found) == len(expected.pop(metric))
    assert not expected
