"""Real runs, the follower and the CLI, against a real MLflow server and through faults."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest

import tracker
from support.manual import blocks
from support.mlflow_server import client, mlflow_points, mlflow_runs
from support.processes import cli, python
from support.proxy import FaultProxy


def logged(folder):
    record = tracker.load(folder)
    series = (record.metric(name) for name in record.names)
    return {one.name: sorted(zip(one.steps, one.values, strict=True)) for one in series}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)


def latest(uri, folder, name):
    return next((run.data.metrics.get(name) for run in mlflow_runs(uri, folder)), None)


def test_live_equals_replay_through_an_outage_and_a_refusal(run_dir, mlflow_uri, tmp_path, capfd):
    def rule(request):
        return 400 if b'"key": "poison"' in request.body else None

    with FaultProxy(mlflow_uri, rule=rule) as proxy:
        plugins = [{"mlflow": {"uri": proxy.uri, "experiment": "live"}}]
        with tracker.start(run_dir, config={"poison": 1}, plugins=plugins, deadline=120) as run:
            for step in range(1, 101):
                run.log(loss=1 / step, count=step)
                if step == 9:
                    wait_until(lambda: latest(mlflow_uri, run_dir, "count") == 9)
                    proxy.always = "down"
                if step == 50:
                    wait_until(lambda: proxy.counts["down"])
                    proxy.always = None
    expected = {
        "loss": [(step, 1 / step) for step in range(1, 101)],
        "count": [(step, step) for step in range(1, 101)],
    }
    assert mlflow_points(mlflow_uri, run_dir) == logged(run_dir) == expected
    assert mlflow_runs(mlflow_uri, run_dir)[0].info.status == "FINISHED"
    printed = capfd.readouterr()
    assert printed.out == "" and "skipped the param 'poison'" in printed.err

    second = tmp_path / "second.db"
    for _ in range(2):
        done = cli("replay", run_dir, "--to", "mlflow", "-o", f"mlflow.uri=sqlite:///{second}")
        assert done.returncode == 0, done.stderr
    assert mlflow_points(second, run_dir) == expected


@pytest.mark.parametrize("fault", ["hang", 429])
def test_the_deadline_holds_and_a_copy_of_the_folder_sends_the_rest(
    run_dir, mlflow_uri, tmp_path, fault, capfd, caplog, monkeypatch
):
    with FaultProxy(mlflow_uri, always=fault) as proxy:
        uri = proxy.uri.replace("//", "//ada:hunter2@")
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "synced later")
        with tracker.start(run_dir, plugins=[{"mlflow": {"uri": uri}}], deadline=1) as run:
            run.log(loss=0.0)
            wait_until(proxy.counts.total)
            # A request is now stuck or refused, and stays so: logging cannot be waiting for it.
            for step in range(2, 1001):
                run.log(loss=step)
            leaving = time.monotonic()
        assert time.monotonic() - leaving < 30, "well before the request times out"
        monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
        said = caplog.text + capfd.readouterr().err
        assert "tracker sync" in said and "hunter2" not in said
        assert not any(b"hunter2" in p.read_bytes() for p in run_dir.rglob("*") if p.is_file())

        copy = shutil.copytree(run_dir, tmp_path / "other machine" / "run")
        proxy.always, before = None, proxy.counts.total()
        refused = cli("sync", copy)
        assert refused.returncode != 0 and proxy.counts.total() == before
        assert not (copy.parent / "mlflow.db").exists()

        headers = []
        proxy.rule = lambda request: headers.append(request.headers.get("Authorization"))
        done = cli("sync", copy, env=os.environ | {"MLFLOW_TRACKING_URI": uri})
        assert done.returncode == 0, done.stderr
    assert set(headers) == {"Basic YWRhOmh1bnRlcjI="}
    assert mlflow_points(mlflow_uri, copy) == logged(run_dir)
    (held,) = mlflow_runs(mlflow_uri, copy)
    assert held.info.status == "FINISHED"
    assert client(mlflow_uri).get_experiment(held.info.experiment_id).name == "synced later"


def test_the_manual_runs(mlflow_uri, tmp_path, monkeypatch, pytestconfig):
    page = (pytestconfig.rootpath / "docs/mlflow.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(blocks("docs/mlflow.md")[0], {})
    replay, sync = (
        shlex.split(line.replace("RUN", "runs/sent").replace("http://host:5000", mlflow_uri))
        for line in re.findall(r"`tracker (\w+ RUN [^`]*)`", page)
    )
    assert cli(*sync).returncode == 0
    assert cli(*replay).returncode == 0
    for store in (tmp_path / "runs/mlflow.db", mlflow_uri):
        assert mlflow_points(store, "runs/sent") == {"loss": [(1, 0.5)]}
        assert mlflow_runs(store, "runs/sent")[0].data.params == {"lr": "0.001"}


TRAINER = """
import os, sys, torch, tracker

folder, attempt, pause_at = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
with tracker.start(folder, plugins=["checkpoint", "mlflow"], deadline=120) as run:
    run.attach(model=torch.nn.Linear(1, 1))
    for epoch in run.epochs(3):
        for _ in run.steps(range(100)):
            run.log(loss=1000 * attempt + run.step)
            if run.step == pause_at:
                sys.stdin.readline()
"""


def test_a_crash_replaces_the_run_and_a_signal_does_not(run_dir, mlflow_uri):
    def train(attempt, pause_at=0, then=None):
        command = [sys.executable, "-c", TRAINER, run_dir, str(attempt), str(pause_at)]
        environment = os.environ | {"MLFLOW_TRACKING_URI": mlflow_uri}
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, start_new_session=True
        ) as job:
            if then:
                wait_until(lambda: list(run_dir.glob("checkpoints/*.pt")))
                wait_until(lambda: latest(mlflow_uri, run_dir, "loss") == 1000 * attempt + pause_at)
                wait_until(lambda: tracker.load(run_dir).best)
                os.killpg(job.pid, then)
        (held,) = mlflow_runs(mlflow_uri, run_dir)
        return job.returncode, held.info

    _, crashed = train(1, 150, signal.SIGKILL)
    code, stopped = train(2, 230, signal.SIGTERM)
    assert code != 0 and stopped.status == "KILLED"
    code, finished = train(3)
    assert code == 0 and finished.status == "FINISHED"

    assert crashed.run_id != stopped.run_id == finished.run_id
    (gone,) = mlflow_runs(mlflow_uri, run_dir, deleted=True)
    assert gone.info.run_id == crashed.run_id
    points = mlflow_points(mlflow_uri, run_dir)
    assert points == logged(run_dir)
    assert points["loss"] == [
        (step, step + (1000 if step <= 100 else 2000 if step <= 230 else 3000))
        for step in range(1, 301)
    ]


SIDE_BY_SIDE = """
import sys, tracker

plugins = ["mlflow", {"alerts": {"stall": None}}]  # one run stands still while the other finishes
runs = [tracker.start(folder, plugins=plugins, deadline=120) for folder in sys.argv[1:]]
for number, run in enumerate(runs):
    run.log(loss=number)
for run in runs:
    run.finish()
assert "mlflow" not in sys.modules
"""


def test_two_runs_create_the_embedded_store_at_once(run_dir, tmp_path):
    folders = [run_dir / "50% a?", run_dir / "b"]
    (cwd := tmp_path / "cwd").mkdir()
    done = python(SIDE_BY_SIDE, *folders, cwd=cwd)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    for number, folder in enumerate(folders):
        assert mlflow_points(run_dir / "mlflow.db", folder) == {"loss": [(1, number)]}
    assert not os.listdir(cwd)
