import argparse
import collections
import contextlib
import datetime
import json
import math
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tracker
from support.jobs import Crash, crash_at, points, train
from support.processes import wait_for
from tracker import checkpoints
from tracker._checkpoints.snapshot import Snapshot
from tracker.errors import CheckpointError, LogError, UsageError


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


def evaluate(run_dir, losses, plugins=("checkpoint",), crash_epoch=None, name="loss"):
    """One step an epoch. A loss of None means no validation in that epoch."""
    holder = Holder()
    with contextlib.suppress(Crash), tracker.start(run_dir, plugins=plugins) as run:
        run.attach(holder=holder)
        for epoch in run.epochs(len(losses)):
            if epoch == crash_epoch:
                raise Crash
            for _ in run.steps([0]):
                holder.state = epoch
                run.log(loss=0.001 * epoch)
            if losses[epoch - 1] is not None:
                for _ in run.steps([0], "valid"):
                    run.log({name: losses[epoch - 1]})
    return run


def steps(run_dir, role):
    return [each.step for each in checkpoints.kept(run_dir) if role in each.roles]


@pytest.mark.parametrize(
    ("losses", "best"),
    [
        ([3, 1, 1, 2], 2),
        ([math.nan, 5, math.nan], 2),
        ([1, 0, 0.5], 2),
        ([None, None, None], 1),
        ([None, 9, 8, None], 3),
    ],
    ids=["a tie is not better", "nan", "zero", "train/loss stands in", "valid/loss resets it"],
)
def test_the_best_checkpoint(run_dir, losses, best):
    evaluate(run_dir, losses)
    found = tracker.load(run_dir).best
    assert (found.step, steps(run_dir, "best")) == (best, [best])
    assert found.value == (losses[best - 1] if any(losses) else 0.001)
    assert torch.load(found.path, weights_only=True)["objects"]["holder"]["state"] == best


def test_what_is_kept_and_how_it_is_named(run_dir):
    options = {"keep_best": 2, "every_epochs": 1, "watch": "valid/auc", "mode": "max"}
    evaluate(
        run_dir, [0.7, 0.9, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6], [{"checkpoint": options}], name="auc"
    )
    kept = {role: steps(run_dir, role) for role in ("best", "periodic", "last", "final")}
    assert kept == {"best": [1, 2], "periodic": [4, 5, 6, 7, 8], "last": [7, 8], "final": [8]}
    assert tracker.load(run_dir).best.path.name == "epoch=0002-step=00000002-valid_auc=0.9.pt"
    listed = json.loads((run_dir / "checkpoints" / "index.json").read_text())["checkpoints"]
    files = set((run_dir / "checkpoints").glob("*.pt"))
    assert files == {run_dir / each["path"] for each in listed}
    assert not any(file.is_symlink() for file in files)
    with pytest.raises(CheckpointError, match=r"no checkpoint 'worst'; it has step 1 \(best\)"):
        checkpoints.find(run_dir, "worst")


def test_the_direction_comes_from_a_plain_name_and_is_never_guessed(run_dir, tmp_path, caplog):
    plugins = [{"checkpoint": {"watch": "valid/top1_acc"}}, {"early_stop": {"watch": "val_loss"}}]
    evaluate(run_dir, [0.6, 0.9, 0.7], plugins, name="top1_acc")
    assert tracker.load(run_dir).best.value == 0.9
    assert "'val_loss' was never recorded" in caplog.text
    with pytest.raises(UsageError, match="lower or a higher 'valid/score'"):
        tracker.start(tmp_path / "unclear", plugins=[{"checkpoint": {"watch": "valid/score"}}])


def test_a_config_that_does_not_fit_the_weights_is_not_kept(run_dir):
    def attach(width):
        with tracker.start(
            run_dir, config={"width": width}, resume=True, plugins=["checkpoint"]
        ) as run:
            run.attach(model=nn.Linear(width, 1))

    attach(2)
    with pytest.raises(CheckpointError, match="does not fit"):
        attach(3)
    assert tracker.load(run_dir).config == {"width": 2}


def test_the_timer_saves_between_routine_boundaries(run_dir):
    plugins = [{"checkpoint": {"last_every_minutes": 1e-9}}]
    with pytest.raises(Crash):
        train(run_dir, plugins=plugins, during=crash_at(4))
    assert steps(run_dir, "last") == [2, 3]


@pytest.mark.parametrize("crash_epoch", [None, 2, 3, 4])
def test_patience_two_stops_after_the_fourth(run_dir, crash_epoch):
    plugins = ["checkpoint", {"early_stop": {"patience": 2}}]
    losses = [1.0, 0.9, 0.9, 0.95, 0.1, 0.1]
    if crash_epoch:
        evaluate(run_dir, losses, plugins, crash_epoch)
    assert evaluate(run_dir, losses, plugins).epoch == 4
    assert points(run_dir)["valid/loss"] == list(enumerate(losses[:4], 1))


def test_early_stop_starts_afresh_when_the_watched_name_appears(run_dir):
    losses = [None, None, 9, 9, 9, 1]
    assert evaluate(run_dir, losses, [{"early_stop": {"patience": 2}}]).epoch == 5


def test_a_score_logged_after_the_pass_and_load_best(run_dir):
    holder = Holder()
    with tracker.start(run_dir, plugins=["checkpoint"]) as run:
        run.attach(holder=holder)
        run.set_goal("bleu", "max")
        for score in (0.2, 0.8, 0.5):
            for _ in run.steps([0]):
                holder.state = score
            run.log(bleu=score)
        run.load_best()
        assert holder.state == 0.8
        run.log(bleu=0.8)
    assert checkpoints.read(run_dir, "final") == {"holder": {"state": 0.5}}


def test_train_loss_logged_at_every_step_is_not_an_evaluation(run_dir):
    with tracker.start(run_dir, plugins=[{"early_stop": {"patience": 1}}]) as run:
        for value in run.steps(range(250)):
            run.log({"train/loss": value})
        assert run.step == 250


def test_state_that_torch_would_refuse_to_load_round_trips(run_dir):
    state = {
        "scalar": np.float32(0.1),
        "array": np.arange(6, dtype=np.uint16).reshape(2, 3),
        "rng": np.random.RandomState(0).get_state(),
        "path": Path("a/b"),
        "when": datetime.datetime(2020, 1, 2, 3, 4),
        "args": argparse.Namespace(lr=np.float64(2)),
        "queue": collections.deque([1, 2], 5),
        "counter": collections.Counter([3, 3]),
        "empty": torch.zeros(0),
        "large": torch.arange(2**21, dtype=torch.bfloat16).reshape(2, -1).T,
        "sparse": torch.eye(2).to_sparse(),
    }
    with tracker.start(run_dir, plugins=["checkpoint"]) as run:
        run.attach(holder=Holder(state))
    loaded = checkpoints.read(run_dir)["holder"]["state"]
    assert torch.equal(loaded["large"], state["large"])
    assert repr(loaded) == repr(state)


def test_state_that_cannot_be_saved_is_refused_at_attach(run_dir):
    with tracker.start(run_dir, plugins=["checkpoint"]) as run:
        with pytest.raises(CheckpointError, match=r"holder\['state'\]\[0\] is a function"):
            run.attach(holder=Holder([lambda: 0]))
        sharded = type("FullyShardedDataParallel", (nn.Module,), {})
        with pytest.raises(CheckpointError, match="fully_shard"):
            run.attach(model=nn.Sequential(sharded()))


def test_weights_go_between_plain_wrapped_and_compiled_models(run_dir):
    def make():
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    source = make()
    with tracker.start(run_dir, plugins=["checkpoint"]) as run:
        run.attach(model=torch.compile(nn.DataParallel(source), backend="eager"))
    make().load_state_dict(checkpoints.read(run_dir)["model"])
    inner = make()
    partly = nn.Sequential(torch.compile(inner[0], backend="eager"), nn.DataParallel(inner[1]))
    checkpoints.restore(run_dir, model=partly)
    assert torch.equal(inner[0].weight, source[0].weight)
    with pytest.raises(CheckpointError, match="does not fit 'model'"):
        checkpoints.restore(run_dir, model=nn.Linear(3, 3))


def test_the_loop_goes_on_while_the_snapshot_is_written(run_dir, monkeypatch):
    moved_on, save = threading.Event(), torch.save
    monkeypatch.setattr(torch, "save", lambda *args: moved_on.wait(60) and save(*args))
    holder = Holder(torch.zeros(3))
    with tracker.start(run_dir, plugins=["checkpoint"]) as run:
        run.attach(holder=holder)
        for _ in run.steps(range(5)):
            holder.state += 1
            if run.step == 2:
                run.request_checkpoint()
        assert checkpoints.kept(run_dir) == []
        moved_on.set()
    assert checkpoints.read(run_dir, 2)["holder"]["state"].tolist() == [2, 2, 2]


def test_memory_set_aside_at_attach_serves_every_save_and_forks(run_dir):
    holder = Holder([torch.zeros(2**19), torch.zeros(2**19)])
    with tracker.start(run_dir, plugins=[{"checkpoint": {"every_steps": 1}}]) as run:
        run.attach(holder=holder)
        for _ in run.steps(torch.utils.data.DataLoader(range(3), num_workers=1)):
            holder.state[1] += 1
    for step in (1, 2, 3):
        saved = checkpoints.read(run_dir, step)["holder"]["state"]
        assert [tensor.unique().item() for tensor in saved] == [0, step]


def test_every_snapshot_is_taken_into_the_same_memory():
    state, snapshot = {"model": [torch.zeros(2**19), torch.ones(2**19)]}, Snapshot()
    snapshot.reserve(state["model"])
    first, second = ({each.data_ptr() for each in snapshot.take(state)["model"]} for _ in range(2))
    assert first == second
    assert first.isdisjoint(each.data_ptr() for each in state["model"])


def test_a_failed_save_raises_and_prunes_nothing(run_dir, monkeypatch):
    def fail(run, where):
        if (run.step, where) == (9, "step"):
            wait_for(lambda: steps(run_dir, "last") == [5])
            monkeypatch.setattr(torch, "save", lambda *_: open("/no/such/file"))  # noqa: SIM115

    with pytest.raises(CheckpointError, match=r"could not save .*epoch=0002"):
        train(run_dir, plugins=["checkpoint"], during=fail)
    assert (tracker.load(run_dir).status, steps(run_dir, "last")) == ("failed", [5])
    assert len(list((run_dir / "checkpoints").iterdir())) == len(checkpoints.kept(run_dir)) + 1


@pytest.mark.parametrize("damaged", ["newest", "index", "all"])
def test_resuming_past_damage(tmp_path, damaged, caplog):
    plugins, run_dir = [{"checkpoint": {"every_steps": 4}}], tmp_path / "cut"
    with pytest.raises(Crash):
        train(run_dir, plugins=plugins, during=crash_at(13))
    files = [run_dir / each.path for each in checkpoints.kept(run_dir)]
    victims = {"newest": files[-1:], "index": [run_dir / "checkpoints/index.json"], "all": files}
    for file in victims[damaged]:
        file.write_bytes(file.read_bytes()[:-9])
    if damaged == "all":
        with pytest.raises(CheckpointError, match="every checkpoint"):
            train(run_dir, plugins=plugins)
        return
    assert train(run_dir, plugins=plugins) == train(tmp_path / "whole")
    assert points(run_dir) == points(tmp_path / "whole")
    assert ("is damaged" in caplog.text) == (damaged == "newest")


def test_an_index_cannot_point_out_of_the_folder(run_dir):
    evaluate(run_dir, [1])
    index = run_dir / "checkpoints" / "index.json"
    index.write_text(index.read_text().replace("checkpoints/", "../"))
    with pytest.raises(LogError, match="inside"):
        checkpoints.kept(run_dir)
