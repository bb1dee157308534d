"""The language model under real torchrun: started by its SLURM script, killed and finished."""

import math
import os
import re
import shlex
import shutil
import signal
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
def slurm_job(folder, url, ranks, **commands):
    """Runs the batch script on a node with an empty disk, and then kills what is left of it.

    ``commands`` are shell scripts that it finds first on its path.
    """
    (node := folder / "node").mkdir()
    for name, script in commands.items():
        (node / name).write_text(f"#!/bin/bash\n{script}\n")
        (node / name).chmod(0o755)
    variables = {
        "PATH": os.pathsep.join([str(node), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "TMPDIR": str(node),
        "SLURM_JOB_ID": "7",
        "SLURM_GPUS_ON_NODE": str(ranks),
        "PET_LOCAL_ADDR": "127.0.0.1",
        "CUDA_VISIBLE_DEVICES": "",
        "TRACKER_PLUGINS": "-tensorboard,-stats",
    }
    command = ["bash", "examples/language_model.slurm", url, f"--steps={STEPS}"]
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

    torchrun = shlex.quote(str(Path(sys.executable).with_name("torchrun")))
    forked = f'PYTHONPATH=tests:$PYTHONPATH exec python -m support.warm {torchrun} "$@"'
    with slurm_job(tmp_path, url, ranks=2, torchrun=forked) as job:
        wait_for(has_checkpoint)
    with slurm_job(tmp_path, url, ranks=1) as job:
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


@pytest.mark.parametrize(("name", "expected"), [("USR1", "requeue 7\n"), ("TERM", "")])
def test_the_script_waits_for_the_trainer_and_requeues_when_time_is_up(tmp_path, name, expected):
    trainer = "trap 'echo saved; exit 1' TERM; echo ready; while :; do sleep 0.02; done"
    output = tmp_path / "output"
    with slurm_job(tmp_path, "url", 1, torchrun=trainer, scontrol='echo "$@"') as job:
        wait_for(output.read_text)
        job.send_signal(signal.Signals[f"SIG{name}"])
        assert job.wait(60) == 1
    assert output.read_text() == f"ready\nsaved\n{expected}"
