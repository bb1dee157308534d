"""``best`` and the curves mean what the script meant."""

import PIL.Image
import pytest
import torch
from click.testing import CliRunner

import tracker
from support.jobs import points
from tracker._cli import cli
from tracker.errors import CheckpointError

LOW_AT_2, HIGH_AT_3 = [0.9, 0.3, 0.6, 0.8], [0.5, 0.4, 0.9, 0.7]


def train(folder, scores, plugins=("checkpoint", "stats"), first=1):
    """The weight is the epoch. The training loss falls all the way."""
    model = torch.nn.Linear(1, 1)
    with tracker.start(folder, plugins=plugins) as run:
        run.attach(model=model)
        for epoch in run.epochs(4):
            for _ in run.steps(range(2)):
                model.weight.data.fill_(epoch)
                run.log(loss=1 / run.step)
            for name, values in scores.items() if epoch >= first else ():
                run.log({name: values[epoch - 1]})
    return model


def best_epoch(folder):
    return tracker.checkpoints.read(folder, "best")["model"]["weight"].item()


@pytest.mark.parametrize(
    ("scores", "epoch"),
    [
        ({"val_loss": LOW_AT_2}, 2),
        ({"Loss/val": LOW_AT_2, "Loss/val_kl": HIGH_AT_3}, 2),
        ({"val_IoU": HIGH_AT_3, "best_val_IoU": LOW_AT_2}, 3),
        ({"val_acc": HIGH_AT_3, "eval/loss": LOW_AT_2}, 2),
        ({"devAccuracy": HIGH_AT_3, "val_seconds": LOW_AT_2}, 3),
        ({"value_loss": LOW_AT_2, "train_eval/loss": LOW_AT_2}, 4),
    ],
)
def test_best_follows_the_validation_score_everywhere(run_dir, scores, epoch, caplog):
    train(run_dir, scores)
    assert best_epoch(run_dir) == epoch
    assert f"at step {2 * epoch}\n" in CliRunner().invoke(cli, ["show", str(run_dir)]).output
    assert f"epoch {epoch}, step {2 * epoch} (" in (run_dir / "Stats").read_text()
    assert not caplog.text


def test_early_stop_follows_it_too(run_dir):
    train(run_dir, {"val_loss": LOW_AT_2}, plugins=[{"early_stop": {"patience": 1}}])
    assert tracker.load(run_dir).step == 6


@pytest.mark.parametrize(
    ("scores", "goals"),
    [
        ({"val/a_loss": LOW_AT_2, "val/b_loss": [9, 9, 1, 5]}, {"val/a_loss": 2, "val/b_loss": 3}),
        ({"val_reward": HIGH_AT_3}, {"val_reward min": 2, "val_reward max": 3}),
    ],
)
def test_with_several_candidates_it_asks_and_keeps_the_best_of_each(run_dir, scores, goals, caplog):
    model = train(run_dir, scores, first=2)
    assert caplog.text.count("call run.set_goal") == 1
    assert tracker.load(run_dir).best is None
    with pytest.raises(CheckpointError, match=f"{next(iter(scores))}.*set_goal"):
        best_epoch(run_dir)
    export = CliRunner().invoke(
        cli, ["weights", str(run_dir), "-o", str(run_dir / "w.safetensors")]
    )
    assert "set_goal" in str(export.exception)
    assert "train/loss" not in CliRunner().invoke(cli, ["ls", str(run_dir)]).output
    for goal, epoch in goals.items():
        with tracker.edit(run_dir) as run:
            run.attach(model=model)
            run.set_goal(*goal.split())
            run.load_best()
        assert model.weight.item() == best_epoch(run_dir) == epoch


def test_after_load_best_an_edits_scores_go_at_that_step(run_dir):
    model = train(run_dir, {"valid/loss": LOW_AT_2})
    with tracker.edit(run_dir) as run:
        run.attach(model=model)
        run.load_best()
        for score in run.steps([0.5, 1.0], "test"):
            run.log(by_pass=score)
        run.log({"test/plain": 0.5})
    found = points(run_dir)
    assert (found["test/by_pass"], found["test/plain"]) == ([(4, 0.75)], [(4, 0.5)])
    assert tracker.load(run_dir).step == 8


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("after the pass", {"train/loss": [1, 1], "train/loss_mean": [3, 3]}),
        ("in the pass", {"train/loss": [4, 2, 4, 2], "train/loss_mean": [3, 3]}),
        ("from the second epoch", {"train/loss": [3, 3], "evaluation/train/loss": [1]}),
        ("before training", {"train/loss": [1, 3, 3]}),
    ],
)
def test_a_mean_and_the_scripts_values_are_never_one_curve(run_dir, when, expected):
    with tracker.start(run_dir, plugins=[]) as run:
        if when == "before training":
            run.log({"train/loss": 1})
        for epoch in run.epochs(2):
            for loss in run.steps([4.0, 2.0]):
                run.log({"train/loss" if when == "in the pass" else "loss": loss})
            list(run.steps([0], "valid"))
            if when == "after the pass" or (when, epoch) == ("from the second epoch", 2):
                run.log({"train/loss": 1})
    record = tracker.load(run_dir)
    assert {name: record.metric(name).values for name in record.names if "/" in name} == expected


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        (torch.ones(10, 3, 4, 5), (8 * 7 - 2, 2 * 6 - 2)),
        (torch.ones(2, 6, 5).numpy(), (12, 6)),
        ([PIL.Image.new("L", (5, 2), 255), torch.ones(3, 6, 5)], (12, 6)),
    ],
)
def test_a_batch_of_pictures_becomes_a_grid(run_dir, batch, size):
    with tracker.start(run_dir, plugins=[]) as run:
        run.log_image("batch", batch)
    (image,) = (event for event in tracker.load(run_dir).events() if event.type == "image")
    with PIL.Image.open(run_dir / image.path) as grid:
        assert grid.size == size
        assert [grid.convert("L").getpixel((x, 0)) for x in (4, 5, 7)] == [255, 0, 255]
