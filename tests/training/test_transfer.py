"""Starting from other weights."""

import argparse
from pathlib import Path

import pytest
import torch
from torch import nn

import tracker
from support.fitting import (
    EVERY_STEP,
    Crash,
    CrashAt,
    assert_identical,
    blobs,
    events,
    mlp,
    points,
    trained,
)
from tracker.errors import CheckpointError, UsageError


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Four epochs of two steps, all kept. The first is the best, as the targets are contrary."""
    folder = tmp_path_factory.mktemp("source")
    x, y = blobs(8).tensors
    valid = list(zip(x, (y + 1) % 3, strict=True))
    plugins = [{"checkpoint": {"every_epochs": 1}}]
    trained(
        folder, mlp(), blobs(8), valid, plugins=plugins, epochs=4, batch_size=4, lr=0.1, ema=0.5
    )
    return folder


def loaded(folder, model=None, **transfer):
    return trained(folder, model or mlp(1), blobs(4), epochs=0, transfer=transfer)


@pytest.mark.parametrize(
    ("choice", "step"),
    [
        ({}, 8),
        ({"checkpoint": "latest"}, 8),
        ({"checkpoint": "best"}, 2),
        ({"checkpoint": 6}, 6),
        ({"nth": 2}, 4),
        ({"nth": -1}, 8),
    ],
)
def test_choosing_the_checkpoint(run_dir, source, choice, step):
    assert_identical(
        loaded(run_dir, source=source, **choice), tracker.checkpoints.read(source, step)["model"]
    )


def test_a_checkpoint_by_name_or_path_raw_or_averaged(tmp_path, source):
    path, saved = (
        Path(tracker.checkpoints.find(source, 4).path),
        tracker.checkpoints.read(source, 4),
    )
    assert not torch.equal(saved["model"]["0.bias"], saved["ema"]["0.bias"])
    assert_identical(loaded(tmp_path / "a", source=source, checkpoint=path.name), saved["model"])
    assert_identical(loaded(tmp_path / "b", source=source / path, averaged=True), saved["ema"])
    (tmp_path / "copy.pt").write_bytes((source / path).read_bytes())
    assert_identical(loaded(tmp_path / "c", source=tmp_path / "copy.pt"), saved["model"])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": state, "epoch": 3},
        lambda state: {f"module._orig_mod.{name}": value for name, value in state.items()},
    ],
)
def test_a_plain_file_of_weights(tmp_path, wrap):
    torch.save(wrap(mlp(5).state_dict()), tmp_path / "weights.pt")
    assert_identical(loaded(tmp_path / "run", source=tmp_path / "weights.pt"), mlp(5))


def test_chosen_blocks(run_dir, source):
    model = loaded(run_dir, source=source, blocks=[0])
    assert torch.equal(model[0].weight, tracker.checkpoints.read(source)["model"]["0.weight"])
    assert_identical(model[2], mlp(1)[2])


def test_the_report(tmp_path):
    torch.save(mlp().state_dict() | {"extra": torch.ones(1)}, tmp_path / "weights.pt")
    model = nn.Sequential(nn.Linear(4, 8), nn.PReLU(), nn.Linear(8, 5))
    loaded(tmp_path / "run", model, source=tmp_path / "weights.pt")
    assert events(tmp_path / "run", "text")[0].text.splitlines() == [
        "loaded: 0.weight, 0.bias",
        "unused: extra",
        "missing: 1.weight",
        "shape-mismatched: 2.weight [3, 8] -> [5, 8], 2.bias [3] -> [5]",
    ]
    (alert,) = events(tmp_path / "run", "alert")
    assert alert.level == "warning"
    assert "1 missing (1.weight)" in alert.message


def test_biases_alone_are_a_transfer_only_if_asked_for(tmp_path):
    torch.save(mlp().state_dict(), path := tmp_path / "weights.pt")
    wider = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 3))
    with pytest.raises(CheckpointError, match=r"no weight of more than one .*1 loaded \(2.bias"):
        loaded(tmp_path / "all", wider, source=path)
    assert not torch.equal(wider[2].bias, mlp()[2].bias)
    loaded(tmp_path / "bias", wider, source=path, blocks=["2.bias"])
    assert torch.equal(wider[2].bias, mlp()[2].bias)


def test_a_later_start_goes_on_with_the_schedule(run_dir, source):
    transfer = {"source": source, "start_epoch": 3}
    recipe = {"epochs": 3, "batch_size": 2, "schedule": "step", "milestones": [1, 2], "lr": 1}
    trained(run_dir, mlp(), blobs(6), plugins=["checkpoint"], transfer=transfer, **recipe)
    assert [step for step, _ in points(run_dir)["loss"]] == [7, 8, 9]
    assert [end.epoch for end in events(run_dir, "epoch_end")] == [3]
    assert tracker.checkpoints.read(run_dir)["optimizer"]["param_groups"][0]["lr"] == pytest.approx(
        0.01
    )


def test_the_curve_is_carried_over_once_however_often_the_run_resumes(tmp_path, source):
    def go(name, *plugins):
        transfer = {"source": source, "checkpoint": 4, "start_epoch": 3, "carry_curve": True}
        options = {"epochs": 4, "batch_size": 2, "transfer": transfer}
        return trained(
            tmp_path / name, mlp(), blobs(6), blobs(6), plugins=[EVERY_STEP, *plugins], **options
        )

    whole, found = go("whole"), points(tmp_path / "whole")
    assert [step for step, _ in found["valid/loss"]] == [2, 4, 7, 10]
    assert found["valid/loss"][:2] == points(source)["valid/loss"][:2]
    assert found["loss"][:4] == points(source)["loss"][:4]
    assert [end.epoch for end in events(tmp_path / "whole", "epoch_end")] == [1, 2, 3, 4]
    # The carried values were not scored by this run's weights.
    assert {c.step for c in events(tmp_path / "whole", "checkpoint") if c.score} == {7, 10}
    for step in (5, 7):
        with pytest.raises(Crash):
            go("cut", CrashAt(step))
    assert_identical(go("cut"), whole)
    assert points(tmp_path / "cut") == found


@pytest.mark.parametrize(
    ("transfer", "message"),
    [
        ({"checkpoint": 5}, "no checkpoint at step 5; it has step 2"),
        ({"nth": 9}, "no checkpoint number 9; it has .*step"),
        ({"blocks": ["head"]}, "transfer.blocks names 'head'"),
        ({"start_epoch": 7, "carry_curve": True}, "finished 4 epochs"),
        ({"source": "absent.pt"}, "does not exist"),
        ({"source": "pickled.pt"}, "cannot be read as plain weights"),
        ({"source": "list.pt"}, "holds a list"),
        ({"source": "other.pt"}, r"nothing in other.pt fits the model .*1 unused \(w\)"),
        ({"source": "other.pt", "averaged": True}, "no averaged weights"),
        ({"source": "mlp.pt", "start_epoch": 2, "carry_curve": True}, "needs a run folder"),
    ],
)
def test_a_bad_source_names_cause_and_cure(tmp_path, monkeypatch, source, transfer, message):
    monkeypatch.chdir(tmp_path)
    files = {
        "pickled": argparse.Namespace(),
        "list": [1],
        "other": {"w": torch.ones(1)},
        "mlp": mlp().state_dict(),
    }
    for name, contents in files.items():
        torch.save(contents, f"{name}.pt")
    with pytest.raises((CheckpointError, UsageError), match=message):
        trained(tmp_path / "run", mlp(), blobs(4), transfer={"source": source} | transfer)


def test_the_source_may_be_a_tag_and_is_recorded_as_an_input(source, run_dir):
    with tracker.edit(source) as run:
        run.tag("pretrained")
    loaded(run_dir, source=f"{source}@pretrained", checkpoint=6)
    (used,) = (event for event in tracker.load(run_dir).events() if event.type == "input")
    assert (used.run_id, used.source_step) == (tracker.load(source).id, 6)
