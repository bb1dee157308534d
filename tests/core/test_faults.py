import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import numpy as np
import pytest

import tracker
from support.jobs import points
from support.processes import cli, command_of, members, python, wait_for
from tracker._log.liveness import RunLock
from tracker.errors import ResumeError


@pytest.fixture
def background():
    """Starts a program as a job of its own and waits for its first line."""
    started = []

    def start(code, *arguments):
        command = [sys.executable, "-c", code, *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen(command, start_new_session=True, **pipes))
        assert started[-1].stdout.readline()
        return started[-1]

    yield start
    for job in started:
        for process in members(job.pid):
            process.kill()
        job.communicate()


WAITING = """
import os, sys, time, tracker
run = tracker.start(sys.argv[1], plugins=["stats"])
for step in run.steps(range(250)):
    run.log(loss=step)
if not sys.argv[2:]:
    print("ready", flush=True)
elif os.fork() == 0:
    print("ready", flush=True)
    time.sleep(600)
input()
run.log(late=1)
run.finish()
"""


def follower_of(job):
    """Only for a test that is marked ``cold``, because a fork has its server's command line."""
    return [p for p in members(job.pid) if "tracker._delivery" in command_of(p)]


def test_a_second_process_is_refused_and_the_holder_named(run_dir, background):
    job = background(WAITING, run_dir)
    with pytest.raises(ResumeError, match=f"open in process {job.pid} on "):
        tracker.start(run_dir)
    assert "open in process" in cli("rewind", run_dir, "--to", 1).stderr
    assert tracker.load(run_dir).status == "running"


@pytest.mark.cold
def test_sigkill_loses_nothing_and_a_forked_child_does_not_hide_it(run_dir, background):
    job = background(WAITING, run_dir, "fork")
    job.kill()
    job.wait()
    assert tracker.load(run_dir).status == "killed"
    assert len(points(run_dir)["loss"]) == 250
    wait_for(lambda: not follower_of(job))
    assert cli("sync", run_dir).returncode == 0
    assert "killed" in (run_dir / "Stats").read_text()
    tracker.start(run_dir, plugins=[]).finish()


@pytest.mark.cold
def test_a_killed_follower_is_replaced_and_never_imports_torch(run_dir, background):
    job = background(WAITING, run_dir)
    (first,) = wait_for(lambda: follower_of(job))
    wait_for((run_dir / "Stats").exists)
    assert not any("libtorch" in each.path for each in first.memory_maps())
    first.kill()
    wait_for(lambda: [each for each in follower_of(job) if each != first])
    job.communicate(b"\n")
    assert job.returncode == 0
    assert "sink stats: up to date" in cli("check", run_dir).stdout
    assert not members(job.pid)


def test_a_heartbeat_from_another_host(run_dir, monkeypatch):
    with pytest.raises(KeyboardInterrupt), tracker.start(run_dir, plugins=[]):
        raise KeyboardInterrupt
    log = run_dir / "log" / "0001.jsonl"
    log.write_bytes(log.read_bytes()[:-5])

    def beat(age=0.0):
        record = {"host": "elsewhere", "pid": 7, "time": time.time() - age}
        (run_dir / ".heartbeat").write_text(json.dumps(record))

    beat(age=3600)
    assert tracker.load(run_dir).status == "killed"
    beat()
    assert tracker.load(run_dir).status == "running"
    with pytest.raises(ResumeError, match="process 7 on elsewhere") as refused:
        RunLock(run_dir, sleep=lambda _: beat())
    assert refused.value.reason == "in_use"
    RunLock(run_dir, sleep=lambda _: None).release()  # it beats no more: the job was moved here


def test_a_full_disk_costs_one_warning_and_a_count(run_dir):
    code = """
import resource, sys, tracker, PIL.Image, PIL.PngImagePlugin
with tracker.start(sys.argv[1], plugins=[]) as run:
    for step in range(1, 101):
        if step == 11:
            size = (run.dir / "log/0001.jsonl").stat().st_size
            resource.setrlimit(resource.RLIMIT_FSIZE, (size + 20, -1))
        if step == 91:
            run.log_image("noise", PIL.Image.effect_noise((300, 300), 50))
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        run.log(loss=step)
"""
    done = python(code, run_dir)
    assert done.returncode == 0
    assert done.stderr.count("cannot write") == 1
    assert "81 events could not be written" in done.stderr
    record = tracker.load(run_dir)
    assert record.metric("loss").steps == [*range(1, 11), *range(91, 101)]
    assert (record.status, record.damage, list(record.events())[-1].lost) == ("finished", [], 81)


def test_a_read_only_folder_is_read_but_not_started():
    code = """
import os, sys, tracker
scratch, folder = sys.argv[1:]
tracker.start(scratch, plugins=[]).finish()
tracker.load(scratch).names
if os.geteuid() == 0:  # root ignores permissions; all that is needed has been imported by now
    os.setuid(65534)
print(tracker.load(folder).metric("a").values)
for target in (folder, folder + "/new"):
    try:
        tracker.start(target, resume=True, plugins=[])
    except tracker.TrackerError as error:
        print(error)
"""
    base = Path(tempfile.mkdtemp())
    try:
        for name in ("scratch", "run"):
            with tracker.start(base / name, plugins=[]) as run:
                run.log(a=2)
        code = code.replace("tracker.start(scratch,", "tracker.start(scratch, resume=True,")
        subprocess.run(["chmod", "-R", "a+rX,a-w", base / "run"], check=True)
        base.chmod(0o755)
        first, *refusals = python(code, base / "scratch", base / "run").stdout.splitlines()
        assert first == "[2.0]"
        assert ["give a folder that can be written to" in line for line in refusals] == [True] * 2
    finally:
        subprocess.run(["chmod", "-R", "u+w", base], check=True)
        shutil.rmtree(base)


def test_children_cannot_end_or_spoil_the_run(run_dir, tmp_path):
    (tmp_path / "script.py").write_text("""
import multiprocessing, os, sys, time, tracker

if __name__ == "__main__":
    with tracker.start(sys.argv[1]) as run:
        run.log(parent=1, step=1)
        if os.fork() == 0:
            run.log(child=2, step=1)
            sys.exit(0)
        os.wait()
        for method in ("fork", "spawn"):
            child = multiprocessing.get_context(method).Process(target=time.sleep, args=(600,))
            child.start()
            time.sleep(0.2)
            child.terminate()
            child.join()
            assert child.exitcode == -15, child.exitcode
        assert tracker.load(run.dir).status == "running"
        run.log(parent=3, step=2)
""")
    subprocess.run([sys.executable, tmp_path / "script.py", run_dir], check=True)
    assert points(run_dir) == {"parent": [(1, 1), (2, 3)], "child": [(1, 2)]}
    assert [e.type for e in tracker.load(run_dir).events()].count("end") == 1


def test_a_notebook_cell_run_twice_takes_the_run_over(run_dir, caplog):
    handler = signal.getsignal(signal.SIGTERM)
    for value in (1, 2):
        run = tracker.start(os.path.relpath(run_dir), plugins=["stats"])
        run.log(loss=value)
    run.finish()
    assert "still open in this process" in caplog.text
    assert (tracker.load(run_dir).status, points(run_dir)) == ("finished", {"loss": [(1, 2)]})
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.parametrize("name", ["IPython", "numpy.ma", "torch.distributed.tensor"])
def test_a_library_that_another_thread_is_still_importing_is_not_touched(
    name, run_dir, monkeypatch
):
    import torch

    model, half_imported = torch.nn.Linear(1, 1), types.ModuleType(name)
    half_imported.__spec__ = types.SimpleNamespace(_initializing=True)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, name, half_imported)
        with tracker.start(run_dir, plugins=["console"]) as run:
            run.attach(model=model)
            for _ in run.steps(range(2)):
                run.log(loss=np.float32(2))
    assert list(tracker.load(run_dir).metric("loss").values) == [2, 2]
