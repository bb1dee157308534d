"""The record tells what trained: settings, the config, the code between stages, and ``best``."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.optim import lr_scheduler

import tracker
from support.jobs import Crash, points
from support.resuming import alerts, assert_exact, learn, started
from tracker._cli import cli

SCHEDULES = {
    "none": lambda optimizer, lr, steps: None,
    "one cycle": lambda optimizer, lr, steps: lr_scheduler.OneCycleLR(optimizer, lr, steps),
    "cosine": lambda optimizer, lr, steps: lr_scheduler.CosineAnnealingLR(optimizer, steps, 0.005),
    "steps": lambda optimizer, lr, steps: lr_scheduler.MultiStepLR(optimizer, [2, steps // 2]),
    "function": lambda optimizer, lr, steps: lr_scheduler.LambdaLR(
        optimizer, lambda s: 1 - s / steps
    ),
    "warm-up": lambda optimizer, lr, steps: lr_scheduler.SequentialLR(
        optimizer,
        [
            lr_scheduler.LinearLR(optimizer, 0.1, 1, 2),
            lr_scheduler.CosineAnnealingLR(optimizer, steps),
        ],
        [2],
    ),
}


def scheduled(folder, schedule="none", home="attached", stop=None, **config):
    config = {"lr": 0.1, "decay": 0.01, "steps": 12} | config
    model = nn.Linear(1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"], weight_decay=config["decay"])
    scheduler = SCHEDULES[schedule](optimizer, config["lr"], config["steps"])
    parts = {"optimizer": optimizer} | ({"scheduler": scheduler} if scheduler else {})
    homes = {
        "attached": parts,
        "in an object": {"trainer": SimpleNamespace(**parts)},
        "variable": {},
    }
    plugins = [{"checkpoint": {"every_steps": 4, "last_every_steps": 1}}]
    run = tracker.start(folder, config=config, plugins=plugins, resume=True)
    with contextlib.suppress(Crash), run:
        vars(model).update(parts if home == "on the model" else {})
        run.attach(model=model, **homes.get(home, {}))
        for _ in run.steps(range(99), until=config["steps"]):
            if run.step == stop:
                raise Crash
            group = optimizer.param_groups[0]
            run.log(lr=group["lr"], decay=group["weight_decay"])
            optimizer.step()
            scheduler and scheduler.step()
        if "score" in config:
            run.log({"valid/loss": 1})
    return {name: tracker.load(folder).metric(name).values for name in ("lr", "decay")}


@pytest.mark.parametrize(
    "change", [{"lr": 0.01, "decay": 0.5}, {"steps": 20}], ids=["rate", "length"]
)
@pytest.mark.parametrize(
    ("schedule", "home"),
    [
        *((schedule, "attached") for schedule in SCHEDULES),
        *(("cosine", "in an object"), ("one cycle", "variable"), ("steps", "on the model")),
    ],
)
def test_a_changed_setting_goes_on_as_if_it_had_been_there(tmp_path, schedule, change, home):
    before = scheduled(tmp_path / "run", schedule, home, stop=5)
    scheduled(tmp_path / "run", schedule, home, stop=8, **change)
    found = scheduled(tmp_path / "run", schedule, home, **change)
    fresh = scheduled(tmp_path / "fresh", schedule, home, **change)
    for name, values in found.items():
        assert values == pytest.approx(before[name] + fresh[name][4:])
    if "decay" in change:
        assert (
            sum("weight_decay is 0.5 and no longer 0.01" in a for a in alerts(tmp_path / "run"))
            == 1
        )


def test_a_fork_trains_with_its_own_settings(tmp_path):
    scheduled(tmp_path / "parent")
    fork = tracker.fork(tmp_path / "parent", tmp_path / "fork", step=4)
    assert scheduled(fork, decay=0.5)["decay"] == 4 * [0.01] + 8 * [0.5]
    assert tracker.load(fork).config["decay"] == 0.5


def test_a_start_that_trains_nothing_and_a_rewind_leave_the_config_that_trained(run_dir):
    scheduled(run_dir)
    scheduled(run_dir, lr=0.5)
    assert tracker.load(run_dir).config["lr"] == 0.1
    assert scheduled(run_dir, lr=0.5, steps=16)["lr"] == 12 * [0.1] + 4 * [0.5]
    assert tracker.load(run_dir).config["lr"] == 0.5
    assert CliRunner().invoke(cli, ["rewind", str(run_dir), "--to", "8"]).exit_code == 0
    assert tracker.load(run_dir).config == {"lr": 0.1, "decay": 0.01, "steps": 12}
    assert "lr: 0.1" in (run_dir / "config.yaml").read_text()


@pytest.mark.parametrize("home", ["attached", "variable"])
def test_a_start_that_trains_nothing_does_not_use_up_a_change(run_dir, home):
    before = scheduled(run_dir, "steps", home)["lr"]
    scheduled(run_dir, "steps", home, lr=0.5, score=True)
    assert scheduled(run_dir, "steps", home, lr=0.5, steps=13)["lr"][12] == pytest.approx(
        5 * before[11]
    )


def test_a_score_that_is_added_inside_a_curve_takes_no_point_away(run_dir):
    before = scheduled(run_dir)
    with tracker.start(run_dir, plugins=[], resume=True) as run:
        run.log(lr=7.0, step=3)
    assert tracker.load(run_dir).metric("lr").values == before["lr"]
    assert points(run_dir)["evaluation/lr"] == [(3, 7.0)]


@pytest.mark.parametrize("stops", [(2, 4, 5), (6, 9, 12)])
@pytest.mark.parametrize("loop", ["epochs", "break", "passes"])
def test_code_between_stages_sees_what_it_saw_the_first_time(tmp_path, loop, stops):
    def stage(run, number, stop):
        if loop == "passes":
            for _ in run.steps(range(4)):
                learn(run, number, stop)
            return
        for epoch in run.epochs(2 * number if loop == "epochs" else 99):
            for _ in run.steps(range(2)):
                learn(run, number, stop)
            if epoch == 2 * number and loop == "break":
                break

    def between(run, model, seen):
        momentum = run.attached["optimizer"].state[model.weight]["momentum_buffer"]
        seen.append((run.step, model.weight.tolist(), momentum.tolist(), torch.rand(1).item()))
        run.log(between=model.weight.sum())
        model.weight.data *= 0.5

    def script(folder, stop):
        (run, model), seen = started(folder), []
        with run:
            stage(run, 1, stop)
            between(run, model, seen)
            stage(run, 2, stop)
            between(run, model, seen)
            stage(run, 3, stop)
        return seen, model.weight.tolist()

    assert_exact(script, tmp_path, *stops)


def test_load_best_between_stages_loads_that_stages_best_also_in_a_fork(tmp_path):
    def script(folder, stop):
        (run, model), loaded = started(folder), []
        with run:
            for total in (3, 6):
                for epoch in run.epochs(total):
                    for _ in run.steps(range(2)):
                        learn(run, stop=stop)
                    run.log({"valid/loss": [5, 3, 4, 2, 1, 6][epoch - 1]})
                run.load_best()
                loaded.append(model.weight.tolist())
        return loaded

    expected = assert_exact(script, tmp_path, 12)
    with pytest.raises(Crash):
        script(tmp_path / "parent", 12)
    assert script(tracker.fork(tmp_path / "parent", tmp_path / "fork"), None) == expected


def test_a_loop_that_a_break_had_left_is_not_entered_again(run_dir):
    for crashes in (True, False):
        with contextlib.suppress(Crash), started(run_dir)[0] as run:
            for epoch in run.epochs(9):
                for _ in run.steps(range(2)):
                    learn(run)
                run.log({"valid/loss": epoch})
                if epoch >= 2:
                    break
            run.load_best()
            if crashes:
                raise Crash
    assert (tracker.load(run_dir).status, run.step) == ("finished", 4)


@pytest.mark.parametrize("in_epochs", [True, False])
def test_a_finished_script_with_folds_records_the_same_scores_again(run_dir, in_epochs):
    def script():
        torch.manual_seed(0)
        with tracker.start(run_dir, plugins=["checkpoint"], resume=True) as run:
            scores = []
            for fold in range(3):
                model = nn.Linear(2, 1)
                run.attach(model=model, optimizer=torch.optim.Adam(model.parameters(), 0.1))
                for _ in run.epochs(fold + 1) if in_epochs else [1]:
                    for _ in run.steps(range(2)):
                        learn(run, fold)
                scores.append(model.weight.sum().item())
                run.log({f"fold{fold}": scores[-1]})
            run.log(mean=sum(scores) / len(scores))
        return points(run_dir)

    assert script() == script()


@pytest.mark.parametrize("where", ["before the update", "after the update", "in a pass"])
def test_best_is_the_weights_that_were_scored(tmp_path, where):
    def score(model):
        return (model.bias - 0.5).abs().item()

    def script(folder, stop):
        run, model = started(folder)
        with run:
            for _ in run.steps(range(9)):
                if where == "before the update":
                    run.log({"valid/loss": score(model)})
                for _ in run.steps([0], "valid") if where == "in a pass" else ():
                    run.log(loss=score(model))
                learn(run, stop=stop)
                if where == "after the update":
                    run.log({"valid/loss": score(model)})
        last = model.weight.tolist()
        tracker.checkpoints.restore(folder, "best", model=model)
        return score(model), last

    best, last = assert_exact(script, tmp_path, 3, 6)
    record = tracker.load(tmp_path / "cut")
    assert best == record.best.value == min(record.metric("valid/loss").values)
    assert tracker.checkpoints.read(tmp_path / "cut")["model"]["weight"].tolist() == last
