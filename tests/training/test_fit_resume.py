"""A resumed ``fit`` equals an uninterrupted one, and a changed recipe is refused or takes effect."""

from functools import partial

import pytest
import torch

import tracker
from support.fitting import (
    EVERY_STEP,
    At,
    Augmented,
    Crash,
    CrashAt,
    assert_identical,
    blobs,
    events,
    mlp,
    noisy_mlp,
    points,
    signalled_with_workers,
    trained,
)
from support.processes import exit_code, launch, members, wait_for
from tracker.errors import ResumeError, UsageError
from tracker.training import Recipe, fit

RECIPES = {
    "plain": {},
    "workers": {"workers": 2, "accumulate": 2},
    "everything": {
        "optimizer": "sgd",
        "schedule": "cosine",
        "warmup_epochs": 0.5,
        "accumulate": 3,
        "ema": 0.9,
        "precision": "fp16",
        "clip_norm": 1,
        "decay": 0.01,
        "valid_every_steps": 2,
        "mc_dropout": 2,
    },
    "own scheduler": {
        "optimizer": "torch.optim:Adagrad",
        "schedule": partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5),
        "scheduler_interval": "epoch",
    },
}


def noisy(folder, *plugins, train=None, **recipe):
    """Twelve steps, four an epoch."""
    options = {"epochs": 3, "batch_size": 6, "lr": 0.05} | recipe
    return trained(
        folder,
        noisy_mlp(),
        train or Augmented(22),
        Augmented(5),
        test=blobs(5),
        plugins=plugins,
        **options,
    )


@pytest.mark.parametrize("name", RECIPES)
def test_resumed_equals_uninterrupted(tmp_path, name):
    whole = noisy(tmp_path / "whole", EVERY_STEP, **RECIPES[name])
    for step in (1, 3, 5, 6, 9, 12):  # before any checkpoint, in mid-epoch and at either end of one
        with pytest.raises(Crash):
            noisy(tmp_path / "cut", EVERY_STEP, CrashAt(step), **RECIPES[name])
    assert_identical(noisy(tmp_path / "cut", EVERY_STEP, **RECIPES[name]), whole)
    assert points(tmp_path / "cut") == points(tmp_path / "whole")
    assert [start.step for start in events(tmp_path / "cut", "start")] == [0, 0, 2, 4, 5, 8, 11]
    assert not events(tmp_path / "cut", "alert")


def test_every_kept_step_can_be_gone_back_to(tmp_path):
    keep = {"checkpoint": {"every_steps": 1, "keep_periodic": None}}
    whole, expected = noisy(tmp_path / "run", keep), points(tmp_path / "run")
    for step in (2, 4, 11):
        fork = tracker.fork(tmp_path / "run", tmp_path / f"fork{step}", step=step)
        assert_identical(noisy(fork, keep), whole)
        assert points(fork) == expected


def test_finished_batches_are_not_loaded_again(run_dir):
    with pytest.raises(Crash):
        noisy(run_dir, EVERY_STEP, CrashAt(12))
    noisy(run_dir, EVERY_STEP, train=(data := Augmented(22)))
    assert len(data.loaded) == 4


def test_a_signal_to_the_trainer_and_its_workers_saves_at_that_step(tmp_path):
    job = launch(signalled_with_workers, tmp_path / "cut", 2, log=tmp_path / "output")
    assert exit_code(job) == 143, (tmp_path / "output").read_text()
    wait_for(lambda: not members(job.pid))
    assert tracker.checkpoints.find(tmp_path / "cut").step == 2
    resumed, whole = (signalled_with_workers(tmp_path / name, 0) for name in ("cut", "whole"))
    assert_identical(resumed, whole)


def test_a_changed_recipe_is_refused_with_the_difference(run_dir):
    with pytest.raises(Crash):
        noisy(run_dir, EVERY_STEP, CrashAt(3))
    with pytest.raises(ResumeError, match=r"recipe\.lr: 0\.05 -> 0\.5"):
        noisy(run_dir, EVERY_STEP, lr=0.5)
    noisy(run_dir, EVERY_STEP)
    assert tracker.load(run_dir).status == "finished"


@pytest.mark.parametrize(
    "as_config", [lambda r: r, lambda r: r.model_dump(mode="json", exclude_defaults=True)]
)
def test_the_recipe_may_be_in_the_config_already(run_dir, as_config):
    def train(*plugins, lr=0.1):
        recipe = Recipe(epochs=3, lr=lr, optimizer="torch.optim:SGD")
        with tracker.start(run_dir, config={"recipe": as_config(recipe)}, plugins=plugins) as run:
            fit(run, mlp(), blobs(4), recipe=recipe)

    with pytest.raises(Crash):
        train("checkpoint", CrashAt(2))
    with pytest.raises(ResumeError, match=r"recipe\.lr"):
        train("checkpoint", lr=0.2)
    train("checkpoint")
    assert [step for step, _ in points(run_dir)["loss"]] == [1, 2, 3]


def test_more_epochs_go_on_as_if_asked_for_at_first(tmp_path):
    noisy(tmp_path / "longer", "checkpoint", epochs=2)
    # The test set is scored between the two, and must leave no trace in the weights.
    assert_identical(
        noisy(tmp_path / "longer", "checkpoint", resume=True), noisy(tmp_path / "whole")
    )
    assert [step for step, _ in points(tmp_path / "longer")["test/loss"]] == [8, 12]


@pytest.mark.parametrize("optimizer", ["adam", "sgd", "rmsprop"])
def test_a_fork_trains_with_its_new_rate_and_optimizer(tmp_path, optimizer):
    parent = trained(tmp_path / "parent", mlp(), blobs(8), plugins=["checkpoint"], epochs=2)
    fork = tracker.fork(tmp_path / "parent", tmp_path / "fork")
    still = trained(
        fork, mlp(1), blobs(8), plugins=["checkpoint"], epochs=3, lr=0, optimizer=optimizer
    )
    assert_identical(still, parent)
    assert tracker.load(fork).config["recipe"]["lr"] == 0
    moments = tracker.checkpoints.read(fork)["optimizer"]["state"][0]
    assert moments.get("step") == {"adam": 3, "sgd": None, "rmsprop": 1}[optimizer]


def test_a_new_rate_of_the_users_own_optimizer_takes_effect(run_dir):
    def train(epochs, lr):
        optimizer = torch.optim.Adam((model := mlp()).parameters(), lr=lr)
        with tracker.start(run_dir, plugins=["checkpoint"], resume=True) as run:
            fit(run, model, blobs(8), recipe=Recipe(epochs=epochs), optimizer=optimizer)
        return model

    assert_identical(train(1, 0.1), train(2, 0.0))


def test_a_new_batch_size_in_mid_epoch_goes_on_and_says_so(run_dir):
    with pytest.raises(Crash):
        noisy(run_dir, EVERY_STEP, CrashAt(4))
    noisy(run_dir, EVERY_STEP, resume=True, batch_size=8, accumulate=2)
    assert [alert.kind for alert in events(run_dir, "alert")] == ["inexact_resume"]
    assert [end.weights["loss"] for end in events(run_dir, "pass_end") if end.phase == "train"][
        1:
    ] == [22, 22]


def two_stages(folder, *plugins):
    model, data = noisy_mlp(), (Augmented(22), blobs(5))
    with tracker.start(folder, plugins=[EVERY_STEP, *plugins]) as run:
        fit(run, model, *data, Recipe(epochs=1, batch_size=6, freeze=[0]), test=blobs(5))
        fit(run, model, *data, Recipe(epochs=2, batch_size=8, optimizer="sgd"), test=blobs(5))
    return model


@pytest.mark.parametrize("step", [3, 5, 6, 7])
def test_two_fits_in_one_run_resume_exactly(tmp_path, step):
    whole = two_stages(tmp_path / "whole")
    assert not torch.equal(whole[0].weight.cpu(), noisy_mlp()[0].weight)
    with pytest.raises(Crash):
        two_stages(tmp_path / "cut", CrashAt(step))
    assert_identical(two_stages(tmp_path / "cut"), whole)
    assert points(tmp_path / "cut") == points(tmp_path / "whole")
    best = tracker.load(tmp_path / "cut").best.step
    assert [step for step, _ in points(tmp_path / "cut")["test/loss"]] == [4, best]
    config = tracker.load(tmp_path / "cut").config
    assert (config["recipe"]["optimizer"], config["recipe_2"]["optimizer"]) == ("adam", "sgd")


def test_a_second_fit_with_nothing_to_do_says_why(run_dir, caplog):
    model = mlp()
    with tracker.start(run_dir, plugins=[At(1, lambda run: run.request_stop())]) as run:
        fit(run, model, blobs(4), recipe=Recipe(epochs=2))
        with pytest.raises(UsageError, match="for 2 more, give epochs=4"):
            fit(run, model, blobs(4), recipe=Recipe(epochs=2))
        fit(run, model, blobs(4), recipe=Recipe(epochs=4))
    assert "fit trained nothing: the run had stopped, at epoch 1" in caplog.text
