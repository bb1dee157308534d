import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from PIL import Image

import tracker
from support.processes import cli, wait_for
from support.torchrun import torchrun
from tracker._cli import demo
from tracker.events import SinkInfo
from tracker.training._config import load


def test_from_a_folder_of_images_to_a_run_that_goes_on(here):
    for colour in ("red", "blue"):
        Path("my: pets #1", colour).mkdir(parents=True)
        for size in range(4, 14):
            Image.new("RGB", (size, 9), colour).save(f"my: pets #1/{colour}/{size}.JPG")
    assert here("init", "conf/my pets.yaml", "--data", "my: pets #1") == (
        0,
        "Wrote conf/my pets.yaml. Train with: tracker train 'conf/my pets.yaml'\n",
    )
    written = Path("conf/my pets.yaml").read_text()
    assert "is there already" in here("init", "conf/my pets.yaml")[1]
    train = ["train", "conf/my pets.yaml", "data.size=8", "plugins=checkpoint"]
    assert here(*train, "--check") == (
        0,
        "16 train, 4 valid, 2 classes\nconf/my pets.yaml is fine. It trains in runs/my pets.\n",
    )
    assert not Path("runs").exists()

    assert here(*train)[0] == 0
    assert tracker.load("runs/my pets").metric("valid/accuracy").values[-1] == 1
    code, output = here(*train)
    assert code == 1 and output.endswith("(run=FOLDER), or --resume to go on with it\n")
    assert "leave out --no-resume" in here(*train, "--no-resume")[1]
    assert here(*train, "recipe.epochs=12", "--resume")[0] == 0
    assert list(tracker.load("runs/my pets").metric("loss").steps) == list(range(1, 13))
    assert "recipe.epochs: 12 -> 10" in here(*train, "--rewind-to=12")[1]
    assert Path("conf/my pets.yaml").read_text() == written


def test_an_error_is_one_harmless_line(here, monkeypatch):
    assert here("train", "absent.yaml")[1].startswith(
        "Error: cannot read absent.yaml: No such file"
    )
    Path("c.yaml").write_text('data: digits\nmodel: cnn\nrecipe: {"\\e[2J": 1}')
    code, output = here("train", "c.yaml")
    assert (code, output.count("\n"), "\x1b" in output) == (1, 1, False)
    assert (
        "one process" in here("train", "c.yaml", "recipe={}", "federated.clients=2", "--nproc=2")[1]
    )
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "2")
    assert "leave out --nproc" in here("train", "c.yaml", "--nproc=2")[1]


WAITING = """
import os, pathlib, time, torch

def data():
    x = torch.randn(400, 3)
    return torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())

def step(model, batch):
    if "SLOW" in os.environ:
        pathlib.Path("training").touch()
        time.sleep(0.05)
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
"""


def test_ranks_stay_on_loopback_end_with_their_launcher_and_resume_under_torchrun():
    Path("waiting.py").write_text(WAITING)
    Path("c.yaml").write_text(
        "data: waiting:data\nmodel: linear\nplugins: [checkpoint]\n"
        "recipe: {epochs: 12, batch_size: 10, optimizer: sgd, step: waiting:step, device: cpu}"
    )
    command = [sys.executable, "-m", "tracker", "train", "c.yaml", "--nproc", "2"]
    with subprocess.Popen(command, env=os.environ | {"SLOW": "1"}) as launcher:
        try:
            wait_for(lambda: Path("training").exists() or launcher.poll() is not None, 240)
            job = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children()]
            sockets = [each for process in job for each in process.net_connections()]
        finally:
            launcher.send_signal(signal.SIGKILL)
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    wait_for(lambda: tracker.load("runs/c").status == "killed")
    assert 0 < tracker.checkpoints.find("runs/c").step < 480

    Path("entry.py").write_text("from tracker._cli import main\nmain()")
    codes, output = torchrun("entry.py", ["train", "c.yaml"], ranks=2)
    assert codes == [0], output
    load("c.yaml", ["run=alone"]).train()
    starts = [event for event in tracker.load("runs/c").events() if event.type == "start"]
    assert [start.world_size for start in starts] == [2, 2]
    weights = [tracker.checkpoints.read(folder, "final")["model"] for folder in ("runs/c", "alone")]
    torch.testing.assert_close(*weights)


def test_a_refusal_is_told_once_for_all_ranks():
    Path("waiting.py").write_text(WAITING)
    Path("c.yaml").write_text("data: waiting:data\nmodel: linear\nplugins: []\nrecipe: {epochs: 1}")
    load("c.yaml").train()
    done = cli("train", "c.yaml", "--nproc=2")
    assert done.returncode == 1
    assert (done.stderr.count("Error"), done.stderr.count("or --resume to go on")) == (1, 1)


def test_the_demo(project):
    from mlflow import MlflowClient

    from support.tensorboard import logged_scalars, scalars

    done = cli("demo")
    assert (done.returncode, done.stderr) == (0, "")
    (folder,) = Path("runs").glob("demo-*")
    accuracy = tracker.load(folder).metric("valid/accuracy").values
    assert accuracy[-1] >= 0.97 and f"valid/accuracy {accuracy[-1]:.4f}" in done.stdout
    assert "ETA" in done.stdout
    words = {
        line.split()[0]: shlex.split(line) for line in done.stdout.split("Done")[1].split("\n  ")
    }
    for what in ("Terminal", "Browser", "TensorBoard", "Stats", "Curve", "Checkpoints"):
        assert Path(words[what][-1] if what != "Checkpoints" else words[what][2]).exists()
    assert scalars(folder) == logged_scalars(folder)
    assert words["MLflow"][-1] == f"sqlite:///{project}/runs/mlflow.db"
    client = MlflowClient(words["MLflow"][-1])
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    assert (run.info.status, run.data.metrics["valid/accuracy"]) == ("FINISHED", accuracy[-1])


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("https://me:hunter2@host/path?token=hunter2", "https://host/path"),
        ("postgresql://me:hunter2@host/db", '--backend-store-uri "$MLFLOW_TRACKING_URI"'),
    ],
)
def test_the_demo_shows_no_credentials_and_says_how_to_get_tensorboard(monkeypatch, uri, shown):
    from support.handmade import HandmadeRun
    from tracker._shared.plugins import resolve

    sinks = [resolve([{"mlflow": {"uri": uri}}])[0].sink_info(), SinkInfo(name="tensorboard")]
    HandmadeRun(Path("run"), sinks=sinks).end()
    monkeypatch.setitem(sys.modules, "tensorboard", None)  # as if it were not installed
    monkeypatch.setenv("PATH", "")
    ways = dict(demo._ways_to_look(Path("run")))
    assert ways["MLflow"].endswith(shown) and "hunter2" not in str(ways)
    assert ways[""].endswith("-m pip install tensorboard)")
