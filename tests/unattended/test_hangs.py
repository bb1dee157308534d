"""A hang is named under any launcher, and a job that is only slow is never ended."""

import os
import signal
import time

import pytest

from support.ports import free_port
from support.processes import cli
from support.unattended import Job

TORCHRUN = {"launcher": ["torch.distributed.run"]}
TWO_RANKS = "--nproc-per-node=2 --rdzv-backend=static --master-addr=127.0.0.1 --master-port={port}"


def kill_ranks(job):
    for rank in job.events("hang")[-1].ranks:
        os.kill(rank.pid, signal.SIGKILL)
    job.wait()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("gil:1:7", ["in hold_the_gil (", "holds the GIL"]),
        ("stop:1:7", ["in get_stopped (", "is stopped"]),
        ("gil:0:7", ["in hold_the_gil (", "holds the GIL"]),
        ("worker:1:7", ["dataloader.py", "__getitem__ ("]),
    ],
)
def test_a_hang_under_plain_torchrun_is_named_and_not_ended(tmp_path, fault, words):
    job = Job(tmp_path, TWO_RANKS.format(port=free_port()), fault, "--stall=2", **TORCHRUN)
    alert = job.until("alert", lambda alert: alert.kind == "stall" and alert.step >= 6)
    try:
        rank = int(fault.split(":")[1])
        assert alert.rank == rank
        assert f"rank {1 - rank}" not in alert.message
        assert all(each in alert.message for each in [f"rank {rank}", "unattended_job.py", *words])
        waiting = job.events("hang")[-1].ranks[1 - rank]
        assert waiting.step in (6, 7)  # under the GIL, a rank sends no answer about step 6 either
        assert "main" in [frame.function for frame in waiting.stacks[0].frames]
        assert "has enqueued collective" in waiting.collectives[0]
        assert waiting.stacks[0].frames[0].function in cli("show", job.dir, "--stacks").stdout
        assert job.process.poll() is None
    finally:
        kill_ranks(job)


def test_slow_work_is_never_ended(tmp_path):
    """Each of these takes five times the timeout: a first step, an evaluation, a save, a debugger."""
    flags = "--restarts 1 --hang-timeout 1"
    faults = ["sleep:0:1", "evaluate:0:7", "evaluate at the top:0:7", "save:0:any", "debug:0:7"]
    jobs = [Job(tmp_path / str(n), flags, fault, "--stall=1000") for n, fault in enumerate(faults)]
    jobs[-1].until("metrics", lambda event: event.step == 6)
    time.sleep(5)
    jobs[-1].process.stdin.write(b"continue\n")
    jobs[-1].process.stdin.flush()
    assert [(job.wait(), job.starts) for job in jobs] == [(0, 1)] * 5


def test_the_same_wait_in_an_ordinary_step_is_ended_only_if_something_restarts_it(tmp_path):
    flags = ["--restarts 1 --hang-timeout 1", "--nproc 1 --hang-timeout 1"]
    restarted, left = (
        Job(tmp_path / str(n), f, "hang:0:7", "--stall=3") for n, f in enumerate(flags)
    )
    left.until("alert", lambda alert: alert.kind == "stall" and alert.step == 7)
    try:
        assert (restarted.wait(), restarted.starts) == (0, 2), restarted.output
        assert left.process.poll() is None
    finally:
        kill_ranks(left)
