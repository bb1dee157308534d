"""``tracker run --restarts``, with real processes and real signals."""

import signal
import socket
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracker
from support.ports import free_port
from support.processes import cli, wait_for
from support.unattended import Job
from support.webhook import webhook
from tracker._launch import node
from tracker._launch.causes import Cause
from tracker._launch.restarts import Budget

HOST = socket.gethostname()


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    """What an undisturbed job ends with, by its number of ranks."""
    flags = {1: "--restarts 1", 2: "--nproc 2"}
    jobs = {size: Job(tmp_path_factory.mktemp("calm"), each) for size, each in flags.items()}
    assert [job.wait() for job in jobs.values()] == [0, 0], jobs[2].output
    return {size: job.result() for size, job in jobs.items()}


def causes(job):
    return [(each.cause, each.rank, each.gave_up) for each in job.events("failure")]


def test_two_ranks_get_through_every_kind_of_fault_to_the_undisturbed_result(tmp_path, calm):
    faults = ["kill:1:3", "cuda:1:6", "term:1:8", "kill:0:14", "gil:1:17", "stop:0:19"]
    job = Job(tmp_path, "--nproc 2 --restarts 1 --hang-timeout 3", *faults, "--pause=0.01")
    assert job.wait() == 0, job.output
    assert job.result() == calm[2]
    kinds = [
        ("signal", 1),
        ("cuda_error", 1),
        ("signal", 1),
        ("signal", 0),
        ("hang", 1),
        ("hang", 0),
    ]
    assert causes(job) == [(*each, "") for each in kinds]
    messages = [each.message for each in job.events("failure")]
    assert messages[0] == f"rank 1 on {HOST} died of SIGKILL"
    assert messages[2] == f"rank 1 on {HOST} received SIGTERM"
    assert f"rank 1 on {HOST} is in hold_the_gil (" in messages[4]
    assert "holds the GIL" in messages[4]
    assert "get_stopped" in messages[5]
    printed = "".join(each.text for each in job.events("output") if each.rank == 1)
    assert all(words in printed for words in ("the last words", "about to fail", "ECC error"))
    assert {each.verdict for each in tracker.load(job.dir).resumes} <= {"reproduced", "unchecked"}
    wait_for(lambda: not job.processes_left(), timeout=10)


def test_one_process_is_no_rank_and_a_restart_that_fails_early_is_recorded(tmp_path, calm):
    job = Job(tmp_path, "--restarts 2", "kill:0:7", "reimport:0:any", "--resume=restart")
    assert job.wait() == 0, job.output
    assert (tmp_path / "starts").read_text().split() == ["alone"] * 3
    assert job.result() == calm[1]
    assert [(each.cause, each.attempt) for each in job.events("failure")] == [
        ("signal", 1),
        ("error", None),
    ]
    assert [each.step for each in tracker.load(job.dir).resumes] == [5]


def test_the_same_error_at_the_same_step_twice_ends_the_job_with_its_traceback(tmp_path):
    job = Job(tmp_path, "--nproc 2 --restarts 9", "+raise:1:7")
    assert (job.wait(), job.starts) == (1, 2)
    assert causes(job) == [("error", 1, ""), ("error", 1, "the same error came twice at step 7")]
    *_, raised, verdict = job.output.splitlines()
    assert raised.startswith("RuntimeError: a bug at")
    assert "the same error came twice" in verdict
    assert "rank 1" in cli("ls", "--json", tmp_path / "runs").stdout


def test_the_webhook_hears_once_of_a_killed_job_that_is_given_up(tmp_path, monkeypatch):
    with webhook() as hook:
        monkeypatch.setenv("TRACKER_WEBHOOK_URL", hook.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        job = Job(tmp_path, "--restarts 1", "+kill:0:3")
        assert (job.wait(), job.starts) == (128 + signal.SIGKILL, 2)
    ((_, body),) = hook.received
    assert (body["kind"], body["run_id"]) == ("gave_up", tracker.load(job.dir).id)
    assert "died of SIGKILL. The job is not started again" in body["message"]


def test_a_rank_that_exits_is_named_and_not_those_that_lose_it(tmp_path):
    job = Job(tmp_path, "--nproc 2", "exit:1:7")
    assert job.wait() == 3
    assert [each.message for each in job.events("failure")] == [
        f"rank 1 on {HOST} exited with code 3"
    ]


@pytest.mark.parametrize(("argument", "code"), [("+import:0:any", 1), ("--misspelt", 2)])
def test_a_bug_before_the_run_opens_ends_the_job_too(tmp_path, argument, code):
    job = Job(tmp_path, "--restarts 9", argument)
    assert (job.wait(), job.output.count("starting the job again")) == (code, 1)
    assert not (tmp_path / "runs").exists()


def test_without_progress_the_budget_runs_out(tmp_path):
    job = Job(tmp_path, "--restarts 2", "+kill:0:7")
    assert (job.wait(), job.starts) == (128 + signal.SIGKILL, 3)
    assert causes(job)[-1] == ("signal", 0, "it has used all 2 restarts without getting further")


def test_a_refusal_is_not_restarted_and_changes_nothing(tmp_path):
    with tracker.start(tmp_path / "runs" / "done", plugins=[]) as run:
        run.log(loss=1)
    job = Job(tmp_path, "--restarts 3", "--dir=runs/done")
    assert (job.wait(), job.starts) == (1, 1)
    assert "is finished" in job.output
    assert [path.name for path in job.dir.glob("log/*")] == ["0001.jsonl"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2, signal.SIGINT])
def test_a_signal_to_the_launcher_saves_and_is_not_restarted(tmp_path, number):
    job = Job(tmp_path, "--nproc 2 --restarts 3", "--steps=5000", "--pause=0.02")
    job.until("metrics")
    job.process.send_signal(number)
    assert (job.wait(), job.starts) == (128 + number, 1), job.output
    assert job.events("checkpoint")[-1].step == job.events("end")[-1].step
    assert causes(job) == []


def test_two_nodes_restart_together(tmp_path, calm):
    endpoint = f"127.0.0.1:{free_port()}"
    flags = f"--nproc 1 --restarts 1 --nnodes 2 --rdzv-endpoint {endpoint} --hang-timeout 3"
    jobs = [Job(tmp_path, flags, "kill:1:7", "gil:1:12", "--pause=0.05") for _ in range(2)]
    assert [job.wait() for job in jobs] == [0, 0], jobs[0].output + jobs[1].output
    assert jobs[0].result() == calm[2]
    assert causes(jobs[0]) == [("signal", 1, ""), ("hang", 1, "")]
    hosts = {each.host for each in jobs[0].events("system") if "node1/memory/used" in each.values}
    assert hosts == {HOST}


def test_an_unedited_script_goes_on_in_its_run_and_its_other_rank_is_heard(tmp_path):
    script = tmp_path / "unedited.py"
    script.write_text("""
import os, pathlib, time, torch.distributed as dist, wandb
dist.init_process_group("gloo")
saved, rank = pathlib.Path("saved"), dist.get_rank()
first = int(saved.read_text()) if saved.exists() else 0
if rank == 0:
    wandb.init(project="p")
for step in range(first, 6):
    dist.barrier()
    if rank == 0:
        wandb.log({"loss": 1 / (1 + step)}, step=step, commit=True)
        saved.write_text(str(step))
    elif step == 3 and not first:
        print("rank 1 says goodbye")
        raise OSError("the disk went away")
dist.barrier()
""")
    job = Job(tmp_path, "--nproc 2 --restarts 1", script=script)
    assert job.wait() == 0, job.output
    assert list(tracker.load(job.dir).metric("loss").steps) == [*range(6)]
    assert causes(job) == [("error", 1, "")]
    printed = "".join(each.text for each in job.events("output") if each.rank == 1)
    assert "rank 1 says goodbye" in printed
    assert "OSError: the disk went away" in printed


def test_a_kill_that_the_kernel_has_counted_is_for_lack_of_memory(tmp_path, monkeypatch):
    import subprocess

    monkeypatch.setattr(node, "_COUNTERS", counters := tmp_path / "vmstat")
    counters.write_text("pgfault 5\noom_kill 3\n")
    (notes := tmp_path / "notes").touch()
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as child:
        watched = node.Node({child.pid: 5}, notes, None)
        counters.write_text("pgfault 9\noom_kill 4\n")
        child.kill()
        wait_for(lambda: watched.look() or watched.has_failed)
    (cause,) = watched.report(0).causes
    assert (cause.kind, cause.rank, cause.host) == ("out_of_memory", 5, HOST)


@given(st.integers(1, 4), st.lists(st.integers(0, 5), max_size=40))
def test_a_job_is_restarted_at_most_so_often_from_each_furthest_step(restarts, steps):
    budget, kill = Budget(restarts), Cause(kind="signal", rank=0, host="", message="")
    for count, step in enumerate(steps, 1):
        since_furthest = count - steps.index(max(steps[:count]))
        if budget.refusal(kill, (1, step)):
            assert since_furthest == restarts + 1
            break
        assert since_furthest <= restarts


def test_the_flags_are_refused_under_torchrun_and_nodes_need_an_endpoint(monkeypatch):
    assert "--rdzv-endpoint" in cli("run", "--nnodes=2", __file__).stderr
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "leave out --nproc" in cli("run", "--restarts=2", __file__).stderr
