"""``tracker save`` and ``tracker stop``."""

import signal
import time

import pytest

import tracker
from support.processes import cli
from support.unattended import Job
from tracker._delivery import requests


@pytest.mark.parametrize("place", ["folder", "url"])
def test_a_live_job_saves_and_then_stops_for_good(tmp_path, place, monkeypatch):
    monkeypatch.setenv("TRACKER_CACHE", str(tmp_path / "trainers cache"))
    run = f"file://{tmp_path}/store/a" if place == "url" else str(tmp_path / "runs" / "a")
    job = Job(tmp_path, f"--nproc 2 --restarts 3 --dir {run}", "--steps=5000", "--pause=0.2")
    monkeypatch.setenv("TRACKER_CACHE", str(tmp_path / "another machine"))
    try:
        job.until("start", run=run)
        job.until("parameters", run=run)
        saved = cli("save", run)
        assert saved.stdout.startswith("Saved step "), saved.stderr
        (asked,) = job.events("request", run)
        assert tracker.checkpoints.find(run).step >= asked.step
        assert tracker.load(run).status == "running"

        stopped = cli("stop", run)
        (end,) = job.events("end", run)
        assert stopped.stdout == f"Stopped, with step {end.step} saved.\n", stopped.stderr
        assert (end.status, end.reason) == ("killed", "stopped on request")
        assert (job.wait(), job.starts) == (128 + signal.SIGTERM, 1), job.output
        assert "is not running" in cli("stop", run).stderr
    finally:
        job.end()


def test_a_script_without_loops_cannot_save_but_stops(tmp_path):
    script = tmp_path / "unedited.py"
    script.write_text("import time, wandb\nwandb.init()\nwandb.log({'a': 1})\ntime.sleep(200)\n")
    job = Job(tmp_path, "--restarts 2", script=script)
    job.until("metrics")
    assert "nothing attached" in cli("save", job.dir).stderr
    assert cli("stop", job.dir).stdout == "Stopped, with no new checkpoint.\n"
    assert job.wait() == 128 + signal.SIGTERM
    assert [each.reason for each in job.events("end")] == ["stopped on request"]


def test_a_request_for_another_attempt_and_any_other_file_do_nothing(run_dir):
    folder = run_dir / requests.FOLDER
    folder.mkdir(parents=True)
    (stale := run_dir / requests.key_of(7, "stop", "0" * 16)).touch()
    (folder / "0001-stop-$(reboot)").write_text("import os")
    with tracker.start(run_dir, plugins=[]) as run:
        for _ in run.steps(iter(stale.exists, False)):
            time.sleep(0.01)
    assert tracker.load(run_dir).status == "finished"
    assert not [each for each in tracker.load(run_dir).events() if each.type == "request"]
