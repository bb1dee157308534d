"""Sweeps, from Python and from a file."""

import os
import random
import shlex
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import optuna
import pytest
from click.testing import CliRunner

import tracker
from support import sweeping
from support.manual import ROOT, blocks
from support.mlflow_server import client, free_port, mlflow_runs
from support.postgres import postgres_server
from support.processes import cli, exit_code, launch, wait_for
from tracker._cli import cli as commands
from tracker._sweep.spec import read
from tracker.errors import ResumeError, UsageError
from tracker_integrations.optuna import sweep
from tracker_plugins.mlflow import MlflowSink

COMMAND = f"command: {shlex.join([sys.executable, sweeping.__file__])}"


def states(study):
    return [trial.state.name for trial in study.trials]


@pytest.fixture(params=["folder", "sqlite", "postgresql"])
def storage(request, tmp_path):
    if request.param == "postgresql":
        with postgres_server() as url:
            yield url
    else:
        yield f"sqlite:///{tmp_path}/study.db" if request.param == "sqlite" else None


def test_workers_that_are_killed_at_random_meet_the_budget_exactly(run_dir, storage):
    draw = random.Random(0)
    sweeping.work(run_dir, 1, storage)
    for _ in range(3):
        before = len(list(run_dir.glob("*/log/*")))
        workers = [launch(sweeping.work, run_dir, 12, storage) for _ in range(2)]
        wait_for(lambda before=before: len(list(run_dir.glob("*/log/*"))) > before)
        time.sleep(draw.uniform(0, 0.1))
        for worker in workers:
            os.kill(worker.pid, signal.SIGKILL)
            exit_code(worker)
    study = sweeping.work(run_dir, 12, storage)
    assert states(study) == ["COMPLETE"] * 12
    assert len({trial.params["x"] for trial in study.trials}) == 12
    records = [tracker.load(run_dir / str(trial.number)) for trial in study.trials]
    for trial, record in zip(study.trials, records, strict=True):
        assert (record.config, record.status) == (trial.params, "finished")
        expected = [trial.params["x"] ** 2 + 1 / steps for steps in (2, 4, 6, 8)]
        assert record.metric("valid/loss").values == pytest.approx(expected)
        assert trial.value == pytest.approx(expected[-1])
    assert any(len(list(record.dir.glob("log/*"))) > 1 for record in records)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("study.db", "Could not parse"),
        ("sqlite:///{folder}/absent/study.db", "unable to open"),
        ("postgresql+psycopg2://me:sesame@127.0.0.1:{port}/a", "Connection refused"),
        ("postgresql+pg8000://me:sesame@127.0.0.1:{port}/a", "No module named 'pg8000'"),
    ],
)
def test_a_storage_that_cannot_be_opened_is_explained(run_dir, tmp_path, url, cause):
    with pytest.raises(UsageError, match=f"sweep's storage .*{cause}.*; check that") as caught:
        sweeping.work(run_dir, 1, url.format(folder=tmp_path, port=free_port()))
    assert "sesame" not in str(caught.value)
    assert states(sweeping.work(run_dir, 1)) == ["COMPLETE"]


def test_an_interrupted_trial_goes_on_from_its_checkpoint(run_dir):
    def interrupted(run, trial):
        sweeping.objective(run, trial)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(run_dir, interrupted, trials=1, plugins=["checkpoint"])
    config = tracker.load(run_dir / "0").config
    assert sweeping.work(run_dir, 1).best_params == config
    assert [each.step for each in tracker.load(run_dir / "0").resumes] == [8]
    with pytest.raises(ResumeError, match="mode: 'min' -> 'max'"):
        sweep(run_dir, interrupted, trials=2, mode="max")


def test_failed_and_pruned_trials_are_recorded_and_the_sweep_goes_on(run_dir):
    def objective(run, trial):
        kind = trial.suggest_categorical("kind", ["raises", "bad", "plain", "returns"])
        if kind in ("raises", "returns"):
            return 1 / (kind == "returns")
        for epoch in run.epochs(5) if kind == "bad" else range(1, 6):
            run.log({"valid/loss": 5.0 * epoch})
        return None

    grid = optuna.samplers.GridSampler({"kind": ["raises", "bad", "plain", "returns"]})
    pruner = optuna.pruners.ThresholdPruner(upper=7)
    study = sweep(run_dir, objective, trials=9, sampler=grid, pruner=pruner, plugins=[])
    found = {}
    for trial in study.trials:
        record = tracker.load(run_dir / str(trial.number))
        points = sum(len(record.metric(name)) for name in record.names)
        found[record.config["kind"]] = (
            trial.state.name,
            record.status,
            "pruned" in record.tags,
            points,
        )
    assert len(study.trials) == 4 and study.best_value == 1
    assert found == {
        "raises": ("FAIL", "failed", False, 0),
        "bad": ("PRUNED", "finished", True, 2),
        "plain": ("PRUNED", "finished", True, 2),
        "returns": ("COMPLETE", "finished", False, 0),
    }


def test_a_budget_of_time_counts_over_restarts(run_dir):
    def objective(run, trial):
        time.sleep(0.1)
        return 0

    first = len(sweep(run_dir, objective, minutes=0.2 / 60, plugins=[]).trials)
    assert len(sweep(run_dir, objective, minutes=0.2 / 60, plugins=[]).trials) == first <= 2


def test_trials_are_children_of_one_mlflow_run(run_dir, mlflow_uri):
    sweep(run_dir, lambda run, trial: 0, trials=2, plugins=[])
    with mock.patch.dict(os.environ):
        arguments = ["replay", str(run_dir), "--to", "mlflow", f"-omlflow.uri={mlflow_uri}"]
        assert CliRunner().invoke(commands, arguments).exit_code == 0
        sink = MlflowSink(MlflowSink.Options(uri=mlflow_uri))
        sweep(run_dir, lambda run, trial: 0, trials=3, plugins=[sink])
    trials = [mlflow_runs(mlflow_uri, run_dir / name)[0] for name in "012"]
    (parent,) = {run.data.tags["mlflow.parentRunId"] for run in trials}
    assert client(mlflow_uri).get_run(parent).info.run_name == run_dir.name


def test_a_command_with_seeds_on_two_gpus(tmp_path):
    (tmp_path / "s.yaml").write_text(
        f"{COMMAND} --name 'a b;{{x}}' --x {{x}}\nmethod: grid\nseeds: 2\nparameters:\n  x: [0, 1, 2]\n"
    )
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "4,7"}
    done = cli("sweep", "s.yaml", "--jobs", 2, cwd=tmp_path, env=variables)
    assert done.returncode == 0, done.stderr
    assert "ZeroDivisionError" in done.stderr and "valid/loss -1 ± 0.71  x=2" in done.stdout
    records = [tracker.load(each.parent) for each in (tmp_path / "runs/s").glob("*/log")]
    found = {(each.config["x"], each.config["seed"]): each.status for each in records}
    assert found == {(0, 0): "failed"} | {(x, seed): "finished" for x in (1, 2) for seed in (0, 1)}
    assert {each.tags["gpu"] for each in records} == {"4", "7"}
    assert all(each.tags["name"] == f"a b;{each.config['x']}" for each in records)
    assert "--name 'a b;2' --x 2 --seed=0" in done.stdout.splitlines()[-1]


@pytest.mark.cold
def test_a_signal_leaves_the_trial_for_the_next_run(tmp_path):
    (tmp_path / "s.yaml").write_text(f"{COMMAND}\nmethod: grid\nparameters: {{x: 2, name: stop}}\n")
    assert cli("sweep", "s.yaml", cwd=tmp_path).returncode == 143
    assert tracker.load(tmp_path / "runs/s/0").status == "killed"
    assert "Trials: 1 complete" in cli("sweep", "s.yaml", cwd=tmp_path).stdout


def test_a_training_config_is_swept_and_the_printed_command_repeats_the_best(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("c.yaml").write_text("data: digits\nmodel: linear\nrecipe: {epochs: 1}\nplugins: []\n")
    Path("s.yaml").write_text(
        "train: c.yaml\ntrials: 1\npruner: median\nparameters:\n"
        "  recipe.lr: {low: 1e-3, high: 1e-1, log: true}\n  recipe.betas: [[0.5, 0.9]]\n"
    )
    done = CliRunner().invoke(commands, ["sweep", "s.yaml"], catch_exceptions=False)
    again = shlex.split(done.output.splitlines()[-1].removeprefix("To repeat it: tracker"))
    assert CliRunner().invoke(commands, again, catch_exceptions=False).exit_code == 0
    best, repeated = (tracker.load(each) for each in ("runs/s/0", "runs/s-best"))
    assert best.metric("loss").values == repeated.metric("loss").values
    assert (best.config["recipe"]["betas"], best.tags["trial"]) == ([0.5, 0.9], "0")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "trails: 3\nparameters: {x: [1]}",
            r"s.yaml:2: 'trails' is not a key.*did you mean 'trials'",
        ),
        ("parameters: {x: [1]}", "needs a budget"),
        ("trials: 3\nparameters:\n  x: {low: 0, high: 1.0, log: true}", "s.yaml:4: .*low above 0"),
        ("trials: 3\nparameters:\n  x: {min: 0, high: 1}", "'min' is not a key"),
        ("trials: 3\nparameters:\n  x: {low: 0, high: 1}", "only 0 or 1"),
        ("trials: 3\nparameters:\n  recipe.optimizer: [adam, sdg]", "s.yaml:4: .*sdg"),
        ("trials: 3\nparameters:\n  x:", "s.yaml:4: x has no values"),
        ("method: grid\nparameters:\n  x: {low: 0, high: 1.0}", "list them, or give a step"),
        ("method: grid\nparameters:\n  x: {low: 0, high: 1000000000}", "over 100,000 points"),
        ("trials: 3\nwatch: valid/odd\nparameters: {x: [1]}", "s.yaml:3: .*needs a direction"),
        ("trials: 3\nparameters:\n  recipe.lrr: [1]", "s.yaml:4: 'lrr' is not a key of recipe"),
    ],
)
def test_a_fault_in_the_file_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(f"train: {ROOT / 'examples/digits.yaml'}\n{text}\n")
    with pytest.raises(UsageError, match=message):
        read(tmp_path / "s.yaml")


def test_the_manuals_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks("docs/sweeps.md", "python")[0], names := {})
    assert set(states(names["study"])) <= {"COMPLETE", "PRUNED"} and len(names["study"].trials) == 8
    Path("s.yaml").write_text(
        blocks("docs/sweeps.md", "yaml")[0].replace("python ", f"{sys.executable} ")
    )
    assert read(Path("s.yaml")).seeds == 3
    assert read(ROOT / "examples/sweep.yaml").trials == 12
