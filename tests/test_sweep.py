"""Sweeps, from Python and from a file."""

import contextlib
import errno
import json
import os
import random
import shlex
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import optuna
import pytest
import sqlalchemy
from click.testing import CliRunner

import tracker
from support import sweeping
from support.manual import ROOT, blocks
from support.mlflow_server import client, mlflow_runs
from support.ports import free_port
from support.postgres import postgres_server
from support.processes import cli, exit_code, launch, wait_for
from support.torchrun import torchrun
from tracker._cli import cli as commands
from tracker._sweep.spec import read
from tracker._sweep.study import Budget, Sweep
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
    if storage and storage.startswith("postgresql"):
        check_dropped_connections(run_dir / "dropped", storage)


def check_dropped_connections(folder, url):
    def objective(run, trial):
        others = "pid <> pg_backend_pid() and backend_type = 'client backend'"
        query = f"select pg_terminate_backend(pid, 5000) from pg_stat_activity where {others}"
        with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).connect() as connection:
            assert connection.execute(sqlalchemy.text(query)).all()
        return trial.suggest_float("x", 0, 1)

    assert states(sweep(folder, objective, trials=2, storage=url, plugins=[])) == ["COMPLETE"] * 2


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


def swept(folder, text, *options):
    (folder / "s.yaml").write_text(text)
    return cli("sweep", "s.yaml", *options, cwd=folder)


def grid_of(tmp_path, text):
    """Returns the command of each point of a sweep's grid, without running any."""
    (tmp_path / "s.yaml").write_text(f"method: grid\n{text}")
    spec = read(tmp_path / "s.yaml")
    sampler = optuna.samplers.GridSampler({k: v.grid() for k, v in spec.parameters.items()})
    study, size = optuna.create_study(sampler=sampler), sampler._n_min_trials
    return sorted(spec.arguments(spec.suggest(study.ask()), tmp_path) for _ in range(size))


@pytest.mark.parametrize(
    ("written", "texts"),
    [
        ("[010, 10, 1.10, 1e-3, no, a\\d]", ["010", "10", "1.10", "1e-3", "no", "a\\d"]),
        ("[1, 1.0, true, 0, false, .nan]", ["1", "1.0", "true", "0", "false", ".nan"]),
        ("[[en, no], [1, 2]]", ['["en", "no"]', "[1, 2]"]),
        ("{low: 1e-13, high: 3e-13, step: 1e-13}", ["1e-13", "2e-13", "3e-13"]),
    ],
)
def test_values_reach_a_command_as_they_were_written(tmp_path, written, texts):
    found = grid_of(tmp_path, f"command: env a_\\d+\\.png b\\ c\nparameters:\n  x: {written}")
    assert found == sorted(["env", r"a_\d+\.png", "b c", f"--x={text}"] for text in texts)


@pytest.mark.cold
def test_argparse_gets_booleans_and_lists_and_the_printed_command_repeats_them(tmp_path):
    (tmp_path / "t.py").write_text(
        "import argparse, tracker\n"
        "parser = argparse.ArgumentParser()\n"
        "parser.add_argument('--a', type=bool)\n"
        "parser.add_argument('--b', action='store_true')\n"
        "parser.add_argument('--c', action='store_true')\n"
        "parser.add_argument('--d', action=argparse.BooleanOptionalAction, default=True)\n"
        "parser.add_argument('--e', nargs='+', type=int)\n"
        "with tracker.start(config=parser.parse_args(), plugins=[]) as run:\n"
        "    run.log({'valid/loss': 1})\n"
    )
    given = {"a": False, "b": False, "c": True, "d": False, "e": [[8, 4]]}
    command = [sys.executable, "t.py", "--b", "{b}"]
    done = swept(tmp_path, json.dumps({"command": command, "method": "grid", "parameters": given}))
    assert tracker.load(tmp_path / "runs/s/0").config == given | {"e": [8, 4]}
    assert done.stdout.endswith("t.py --a= --c --no-d --e 8 4\n")


@pytest.mark.cold
@pytest.mark.parametrize("launcher", ["${env}", "env"])
def test_a_wandb_file_runs_an_unedited_script(tmp_path, launcher):
    (tmp_path / "t.py").write_text(
        "import sys, wandb\n"
        "wandb.init(config={'lr': 1.0, 'net': {'depth': 1, 'width': 8}})\n"
        "wandb.config.update({'lr': 2.0})\n"
        "assert sys.argv[1:] == ['lr=0.25', 'amp=False', 'net.depth=4'], sys.argv\n"
        "wandb.log({'score': wandb.config.lr * wandb.config.net['depth']})\n"
    )
    done = swept(
        tmp_path,
        "program: t.py\nmethod: bayes\nmetric: {name: score, goal: maximize, target: 1}\n"
        "early_terminate: {type: hyperband, min_iter: 3}\n"
        f"command: ['{launcher}', '${{interpreter}}', '${{program}}', '${{args_no_hyphens}}']\n"
        "parameters:\n  lr: {values: [0.25]}\n  amp: {value: false}\n"
        "  net: {parameters: {depth: {min: 4, max: 4}}}\n",
    )
    assert "Trials: 1 complete\nBest is trial 0: score 1 " in done.stdout, done.stderr
    config = tracker.load(tmp_path / "runs/s/0").config
    assert config == {"lr": 0.25, "amp": False, "net": {"depth": 4, "width": 8}}


@pytest.mark.parametrize(
    ("written", "drawn", "value"),
    [
        ("{min: 0, max: 1}", 1, 1),
        ("{distribution: uniform, min: 0, max: 1}", 0.5, 0.5),
        ("{distribution: log_uniform, min: -2, max: 0}", 0.5, 0.5),
        ("{distribution: q_log_uniform_values, min: 16, max: 256, q: 8}", 0.5, 64),
        ("{distribution: q_uniform, min: 0, max: 0.6, q: 0.1}", 0.5, 0.3),
        ("{distribution: log_normal, mu: 0, sigma: 2}", 0.5, 1.0),
        ("{values: [a, b], probabilities: [0.9, 0.1]}", 0.8, "a"),
    ],
)
def test_wandbs_distributions(tmp_path, written, drawn, value):
    text = f"command: [sh, '${{args}}']\nmethod: random\nparameters:\n  x: {written}"
    (tmp_path / "s.yaml").write_text(text)
    found = read(tmp_path / "s.yaml").suggest(optuna.trial.FixedTrial({"x": drawn}))
    assert found == {"x": (value, str(value))}


def choosing(choices):
    def objective(run, trial):
        run.log({"valid/acc": {"a": 1, "b": 2, "c": 3}[trial.suggest_categorical("x", choices)]})

    return objective


def test_a_sweep_that_is_corrected_before_any_result_runs_every_point(run_dir):
    def search(choices, mode="max"):
        options = {"watch": "valid/acc", "sampler": optuna.samplers.GridSampler({"x": choices})}
        return sweep(run_dir, choosing(choices), trials=9, mode=mode, plugins=[], **options)

    assert states(search(["A", "B"], "min")) == ["FAIL"] * 2
    assert states(search(["A", "B"])) == ["FAIL"] * 2
    study = search(["a", "b", "c"])
    assert (states(study), study.best_value) == (["COMPLETE"] * 3, 3)
    assert len(tracker.load_runs(run_dir)) == 3
    with pytest.raises(ResumeError, match=r"other settings \(x: "):
        sweep(run_dir, choosing(["a"]), trials=4, watch="valid/acc", mode="max", plugins=[])
    assert states(search(["a", "b", "c"])) == ["COMPLETE"] * 3 + [mock.ANY]


def test_a_corrected_file_begins_again_but_a_check_changes_nothing(tmp_path):
    text = f"{COMMAND}\nmethod: grid\ntrials: 1\nparameters:\n  x: [%s]"
    assert "Trials: 1 failed" in swept(tmp_path, text % "0").stdout
    assert swept(tmp_path, text % "1", "--check").returncode == 0
    assert tracker.load(tmp_path / "runs/s/0").status == "failed"
    assert "Trials: 1 complete" in swept(tmp_path, text % "1").stdout


@pytest.mark.parametrize("cut", [1, 20, 900])
def test_a_torn_journal_costs_no_trial(run_dir, cut):
    def objective(run, trial):
        run.log({"valid/loss": trial.suggest_float("x", 0, 1)})

    sweep(run_dir, objective, trials=3, plugins=[])
    os.truncate(run_dir / "study.log", (run_dir / "study.log").stat().st_size - cut)
    study = sweep(run_dir, objective, trials=4, plugins=[])
    assert states(study) == ["COMPLETE"] * 4
    assert all(trial.params == {"x": trial.value} for trial in study.trials)


def test_a_full_disk_fails_no_trial(run_dir):
    def objective(run, trial):
        if not run_dir.joinpath("room").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return 1

    with pytest.raises(tracker.TrackerError, match="a disk is full"):
        sweep(run_dir, objective, trials=2, plugins=[])
    run_dir.joinpath("room").touch()
    assert states(sweep(run_dir, objective, trials=2, plugins=[])) == ["COMPLETE"] * 2


def test_a_trial_that_kills_each_worker_fails_unless_it_gets_further(run_dir):
    study = Sweep(run_dir, "min", {}, storage=None, sampler=None, pruner=None)
    kills = run_dir / ".locks/0.kills"
    left = []

    def dying(trial, lock):
        if len(left) == 2:
            with tracker.start(run_dir / "0", plugins=[]) as run:
                run.log(loss=1, step=5)
        left.append(kills.read_bytes())  # a worker that is killed leaves this file as it is now
        raise KeyboardInterrupt

    while states(study.study) != ["FAIL"] and len(left) < 10:
        with contextlib.suppress(KeyboardInterrupt):
            list(study.work(Budget(1), dying, threading.Event()))
        kills.write_bytes(left[-1])
    assert len(left) == 2 + 4


def test_the_ranks_of_a_job_run_each_trial_together(run_dir):
    codes, output = torchrun(sweeping.__file__, ("--ranks", run_dir), ranks=2)
    first, second = (json.loads((run_dir / f"rank-{rank}").read_text()) for rank in (0, 1))
    assert first == second and len(first) == 2, (codes, output)
    assert [tracker.load(run_dir / name).config for name in "01"] == first


def test_the_manuals_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks("docs/sweeps.md", "python")[0], names := {})
    assert set(states(names["study"])) <= {"COMPLETE", "PRUNED"} and len(names["study"].trials) == 8
    Path("s.yaml").write_text(
        blocks("docs/sweeps.md", "yaml")[0].replace("python ", f"{sys.executable} ")
    )
    assert read(Path("s.yaml")).seeds == 3
    assert read(ROOT / "examples/sweep.yaml").trials == 12
