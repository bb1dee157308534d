"""TensorBoard and Stats of real runs: live, replayed and after a crash."""

import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import tracker
from support import tensorboard

VIEWS = ["tensorboard", "stats"]


def command(*arguments):
    program = Path(sys.executable).with_name("tracker")
    subprocess.run([program, *map(str, arguments)], check=True, capture_output=True)


def replay(folder):
    command("replay", folder, "--to", "tensorboard", "--to", "stats")


def train(folder, plugins):
    with tracker.start(folder, config={"lr": 0.1}, plugins=plugins) as run:
        for epoch in run.epochs(3):
            for _ in run.steps(range(20)):
                run.log({"acc@1 (x)": run.step / 7}, loss=1 / run.step)
            for batch in run.steps(range(2), phase="valid"):
                run.log(loss=abs(epoch - 2) + batch, n=1 + 2 * batch)


def test_live_and_replayed_views_hold_exactly_the_log(run_dir, tmp_path):
    train(run_dir, VIEWS)
    expected = tensorboard.logged_scalars(run_dir)
    assert expected["valid/loss"] == [(20, 1.75), (40, 0.75), (60, 1.75)]
    assert len(expected["acc@1 (x)"]) == 60
    stats = (run_dir / "Stats").read_text()
    assert stats.endswith("Status: finished\nBest: valid/loss 0.75 at epoch 2, step 40\n")
    assert tensorboard.scalars(run_dir) == expected

    log_alone = tmp_path / "copy"
    shutil.copytree(run_dir / "log", log_alone / "log")
    for folder in (log_alone, log_alone, run_dir):
        replay(folder)
        assert tensorboard.scalars(folder) == expected
        assert (folder / "Stats").read_text() == stats

    shutil.rmtree(run_dir / "tensorboard")
    (run_dir / "Stats").unlink()
    replay(run_dir)
    assert tensorboard.scalars(run_dir) == expected
    assert (run_dir / "Stats").read_text() == stats


CRASHING = """
import os, pathlib, signal, sys, time, tracker

class Saver:
    @tracker.hookimpl
    def on_boundary(self, run, boundary):
        if boundary.kind == "epoch" and run.step == 100:
            boundary.save("last")

class Weights:
    def state_dict(self):
        return {}
    def load_state_dict(self, state):
        pass

folder, crash = pathlib.Path(sys.argv[1]), sys.argv[2] == "crash"
with tracker.start(folder, plugins=["tensorboard", "stats", Saver()]) as run:
    run.attach(weights=Weights())
    for epoch in run.epochs(8 if crash else 5):
        for _ in run.steps(range(25)):
            run.log(loss=run.step + (1000 if crash and run.step > 100 else 0))
            if run.step == 151:
                print(flush=True)
                sys.stdin.readline()
                os.kill(os.getpid(), signal.SIGKILL)
"""


def test_after_a_crash_each_step_has_one_value(run_dir):
    """The second attempt ends at step 125, so that what is left of the first would show."""
    script = [sys.executable, "-c", CRASHING, run_dir]
    run_dir.parent.mkdir()
    with tensorboard.serve(run_dir.parent) as server:
        name = f"{run_dir.name}/tensorboard"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*script, "crash"], **pipes) as process:
            process.stdout.readline()
            abandoned = tensorboard.logged_scalars(run_dir)
            assert abandoned["loss"][149] == (150, 1150)
            assert server.settled_scalars(abandoned, name) == abandoned
            assert tensorboard.until(lambda: "Epoch 6" in (run_dir / "Stats").read_text())
            assert tensorboard.until(lambda: tracker.checkpoints.kept(run_dir))
        assert process.returncode == -signal.SIGKILL

        subprocess.run([*script, "resume"], check=True)
        expected = {
            "loss": [(step, step) for step in range(1, 126)],
            "train/loss": [(step, step - 12) for step in range(25, 126, 25)],
        }
        assert server.settled_scalars(expected, name) == expected
    assert tensorboard.scalars(run_dir) == expected
    stats = (run_dir / "Stats").read_text()
    blocks = re.findall(r"^Epoch (\d+) .*\n.*\n.*\n  train/loss +(.*)", stats, re.M)
    assert blocks == [("1", "13"), ("2", "38"), ("3", "63"), ("4", "88"), ("5", "113")]
    assert "Status: finished" in stats
