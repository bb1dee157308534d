"""TensorBoard and Stats of real runs: live, replayed and after a crash."""

import re
import shutil
import signal
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import tracker
from support import tensorboard
from support.manual import blocks
from tracker.events import ClientFailure, ClientResult, Costs, RoundEnd

MANUAL = Path(__file__).parents[2] / "docs" / "builtin-plugins.md"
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


def test_views_that_were_deleted_come_back_whole_on_a_resume(run_dir):
    for step in (1, 2):
        with tracker.start(run_dir, plugins=VIEWS, resume=True, step=step - 1) as run:
            run.log(loss=step, step=step)
        if step == 1:
            shutil.rmtree(run_dir / "tensorboard")
            (run_dir / "Stats").unlink()
    assert tensorboard.scalars(run_dir) == {"loss": [(1, 1), (2, 2)]}
    assert "1.5 (mean of 2, last 2)" in (run_dir / "Stats").read_text()


def test_federated_rounds_show_in_every_view(run_dir, capsys):
    def costs(rounds):
        seconds = {
            "seconds": 8,
            "compute_seconds": 4,
            "copy_seconds": 1,
            "communication_seconds": 2,
        }
        return Costs(bytes_up=2**20 * rounds, **{k: v * rounds for k, v in seconds.items()})

    with tracker.start(run_dir, plugins=["console", *VIEWS]) as run:
        for number in run.epochs(2):
            for _ in run.steps([None]):
                for client, name, loss in [
                    ("b", "loss/a", 3),
                    ("a/b", "loss", 2),
                    ("c", "loss", 1),
                ]:
                    values = {name: loss / number}
                    run.emit(ClientResult(client=client, examples=5, values=values, costs=costs(1)))
                run.emit(ClientFailure(client="d\x1b", kind="empty", message="it has no data"))
                run.log(loss=0.625)
            run.emit(
                RoundEnd(clients=3, failed=1, examples=15, costs=costs(1), total=costs(number))
            )

    curves = tensorboard.scalars(run_dir)
    assert curves["clients/loss/a/b"] == [(1, 3), (2, 1.5)]
    assert curves["clients/loss/a%2Fb"] == [(1, 2), (2, 1)]
    assert curves["client_costs/compute_seconds/c"] == [(1, 4), (2, 4)]
    assert curves["round/seconds_less_copy"] == [(1, 7), (2, 7)]
    assert curves["all_rounds/seconds_less_copy_and_communication"] == [(1, 5), (2, 10)]
    assert (run_dir / "Stats").read_text().split("\n\n")[2].splitlines() == [
        "Round 2",
        "  time                          8.000 s",
        "  total time                    16.000 s",
        "  communication time            2.000 s (all rounds 4.000 s)",
        "  data-copy time                1.000 s (all rounds 2.000 s)",
        "  total - copy                  7.000 s (all rounds 14.000 s)",
        "  total - copy - communication  5.000 s (all rounds 10.000 s)",
        "  clients                       3 averaged, 1 failed, 15 examples",
        r"  failed client                 d\x1b: empty: it has no data",
        "  train/loss                    0.625",
    ]
    printed = capsys.readouterr().out.splitlines()
    assert r"round 2: client d\x1b is left out (empty: it has no data)" in printed
    assert (
        "round 2  3 clients  15 examples  1 failed  in 8.00 s  compute 4.00 s  data copy 1.00 s  "
        "communication 2.00 s  up 1.00 MiB  down 0.00 MiB"
    ) in printed


def test_the_example_in_the_manual_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TRACKER_WEBHOOK_URL", raising=False)
    exec(blocks(MANUAL)[0], {})
    assert "perplexity" in capsys.readouterr().out
    made = {path.name for path in (tmp_path / "runs" / "tour").iterdir()}
    assert made >= {"Stats", "tensorboard", "provenance"}


@pytest.mark.parametrize(
    "point",
    [
        point
        for point in entry_points(group="tracker")
        if point.module.startswith("tracker_plugins")
    ],
    ids=lambda point: point.name,
)
def test_the_manual_has_each_plugin_and_option(point):
    link = re.search(rf"^\| \[`{point.name}`\]\(([^#)]*)", MANUAL.read_text(), re.M)
    page = (MANUAL.with_name(link[1]) if link[1] else MANUAL).read_text()
    options = getattr(point.load(), "Options", tracker.plugin.Options).model_fields
    assert [name for name in options if f"`{name}`" not in page] == []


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


@pytest.mark.preload()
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
