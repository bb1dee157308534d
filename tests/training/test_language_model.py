"""The language model under real torchrun, killed on one machine and finished on another."""

import math
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import tracker
from support.fitting import events, points
from support.manual import ROOT
from support.processes import wait_for
from tracker.errors import TrackerError

STEPS = 60


@contextmanager
def job_on_a_new_node(folder, url, ranks):
    """Runs the example on a node with an empty disk, and then kills what is left of it."""
    (node := folder / "node").mkdir()
    variables = {
        "TRACKER_CACHE": str(node),
        "CUDA_VISIBLE_DEVICES": "",
        "TRACKER_PLUGINS": "-tensorboard,-stats",
    }
    command = [
        *(Path(sys.executable).with_name("torchrun"), "--standalone"),
        *("--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"),
        *("examples/language_model.py", url, f"--steps={STEPS}"),
    ]
    with open(folder / "output", "a") as log:
        job = psutil.Popen(
            command, cwd=ROOT, env=os.environ | variables, stdout=log, stderr=subprocess.STDOUT
        )
    try:
        yield job
    finally:
        with suppress(psutil.NoSuchProcess):
            processes = [job, *job.children(recursive=True)]
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            wait_for(lambda: not any(map(is_alive, processes)))
        shutil.rmtree(node)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_it_is_killed_and_finishes_on_another_machine_and_number_of_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKER_CACHE", str(tmp_path / "reader"))
    url, output = (tmp_path / "bucket" / "run").as_uri(), tmp_path / "output"
    (tmp_path / "bucket").mkdir()

    def has_checkpoint():
        assert job.poll() is None, output.read_text()
        with suppress(TrackerError):
            return tracker.checkpoints.kept(url)

    with job_on_a_new_node(tmp_path, url, ranks=2) as job:
        wait_for(has_checkpoint)
    with job_on_a_new_node(tmp_path, url, ranks=1) as job:
        assert job.wait(240) == 0, output.read_text()

    assert tracker.load(url).status == "finished"
    first, second = (start.step for start in events(url, "start"))
    assert 0 == first < second < STEPS
    found = points(url)
    assert [step for step, _ in found["loss"]] == list(range(1, STEPS + 1))
    (trained,) = [end for end in events(url, "pass_end") if end.phase == "train"]
    assert trained.weights["loss"] == STEPS * 24 * 32
    perplexity = math.exp(found["valid/loss"][-1][1])
    shown = re.findall(r"valid .*perplexity ([\d.]+)", output.read_text(), re.IGNORECASE)[-1]
    assert float(shown) == pytest.approx(perplexity, rel=0.01)
    assert perplexity < 20
    assert events(url, "text")[0].text.startswith("The ")
