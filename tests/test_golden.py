"""Runs written in each released format still open and resume. They are never regenerated.

Those of format 1 are what the two functions below left when they crashed: ``own_loop`` at steps 2 and
then 8, and ``with_fit`` at step 6.
"""

import math
import shutil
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


@pytest.mark.parametrize(("name", "script"), [("own-loop", own_loop), ("fit", with_fit)])
def test_format_1_resumes(tmp_path, name, script, caplog):
    old = shutil.copytree(GOLDEN / "format-1" / name, tmp_path / "old")
    assert script(old) == pytest.approx(script(tmp_path / "new"), rel=1e-5)
    starts = [event for event in tracker.load(old).events() if event.type == "start"]
    assert starts[-1].step > 0
    assert not caplog.records
    expected = points(tmp_path / "new")
    for metric, found in points(old).items():
        assert dict(found) == pytest.approx(dict(expected[metric]), rel=1e-5)
        assert len(found) == len(expected.pop(metric))
    assert not expected
