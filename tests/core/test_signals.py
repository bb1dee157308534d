import signal
import threading

import pytest
from jupyter_client.manager import start_new_kernel

import tracker
from support import jobs
from support.processes import exit_code, launch, members, python, wait_for


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    results = {}
    for workers in (0, 2):
        run_dir = tmp_path_factory.mktemp("whole")
        results[workers] = jobs.train(run_dir, loader={"workers": workers}), jobs.points(run_dir)
    return results


def last_step(run_dir):
    return tracker.checkpoints.find(run_dir, "last").step


@pytest.mark.parametrize(
    ("number", "workers"),
    [
        *((number, workers) for number in (signal.SIGTERM, signal.SIGINT) for workers in (0, 2)),
        (signal.SIGUSR1, 0),
        (signal.SIGUSR2, 2),
    ],
)
def test_a_signal_to_the_group_saves_at_the_next_step(run_dir, uninterrupted, number, workers):
    job = launch(jobs.signalled, run_dir, number, loader={"workers": workers})
    assert exit_code(job) == (1 if number == signal.SIGINT else 128 + number)
    assert (tracker.load(run_dir).status, last_step(run_dir)) == ("killed", 7)
    assert "killed" in (run_dir / "Stats").read_text()
    wait_for(lambda: not members(job.pid))
    weights = jobs.train(run_dir, loader={"workers": workers})
    assert (weights, jobs.points(run_dir)) == uninterrupted[workers]
    verdicts = {"unchecked" if number == signal.SIGINT else "reproduced"}
    if workers and number == signal.SIGTERM:
        verdicts.add("unchecked")  # this SIGTERM is the trainer's own, which ends its workers
    (resume,) = tracker.load(run_dir).resumes
    assert resume.verdict in verdicts


def test_the_steps_after_a_signal_reach_no_curve(run_dir):
    assert exit_code(launch(jobs.signalled, run_dir, signal.SIGTERM)) == 143
    events = list(tracker.load(run_dir).events())
    assert max(event.step for event in events) == events[-1].step == 7
    assert (run_dir / "log" / "0001.jsonl").read_text().count('"evidence","step":10,') == 1


def test_a_step_that_hangs_after_a_signal_is_cut_off(run_dir):
    code = """if True:
        import os, signal, sys, time, tracker, torch
        tracker.start
        sys.modules["tracker._run.loop.evidence"]._MOST_SECONDS = 0.2
        with tracker.start(sys.argv[1], plugins=["checkpoint"]) as run:
            run.attach(model=torch.nn.Linear(1, 1))
            for _ in run.steps(range(9)):
                os.kill(os.getpid(), signal.SIGTERM) if run.step == 1 else time.sleep(600)
    """
    assert python(code, run_dir).returncode == 143
    assert (tracker.load(run_dir).status, last_step(run_dir)) == ("killed", 1)


def test_workers_that_cannot_be_shielded_do_not_cost_the_checkpoint(run_dir):
    job = launch(jobs.signalled, run_dir, signal.SIGTERM, loader={"workers": 2}, hide_loader=True)
    assert (exit_code(job), last_step(run_dir)) == (143, 7)


def test_a_worker_ends_with_a_trainer_that_is_killed_as_it_starts(run_dir):
    job = launch(jobs.killed_while_workers_start, run_dir)
    assert exit_code(job) == -signal.SIGKILL
    wait_for(lambda: not members(job.pid), timeout=30)


def test_a_repeated_sigterm_still_saves(run_dir):
    job = launch(jobs.signalled, run_dir, signal.SIGTERM, times=2)
    assert (exit_code(job), last_step(run_dir)) == (143, 7)


def test_a_second_ctrl_c_ends_it_at_once(run_dir):
    job = launch(jobs.signalled, run_dir, signal.SIGINT, times=2)
    assert exit_code(job) == 1
    assert tracker.load(run_dir).status == "killed"
    assert all(each.step <= 5 for each in tracker.checkpoints.kept(run_dir))


@pytest.mark.parametrize(("handler", "code"), [("returns", 143), ("exits", 9)])
def test_the_users_handler_is_called_too(run_dir, tmp_path, handler, code):
    job = launch(jobs.signalled, run_dir, signal.SIGTERM, handler=handler, log=tmp_path / "out")
    assert (exit_code(job), last_step(run_dir)) == (code, 7)
    assert (tmp_path / "out").read_text().count("own handler") == 1


def test_with_no_loop_a_signal_ends_the_run_where_it_is(run_dir):
    code = """
import os, signal, sys, time, tracker
run = tracker.start(sys.argv[1], plugins=[])
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(600)
"""
    assert python(code, run_dir).returncode == 143
    assert list(tracker.load(run_dir).events())[-1].reason == "SIGTERM"


def test_a_signal_that_meets_no_boundary_ends_the_script_at_finish(tmp_path):
    code = """
import os, signal, sys, tracker
with tracker.start(sys.argv[1] + "/first", plugins=[]):
    ours = signal.signal(signal.SIGTERM, lambda *details: (print("wrapper"), ours(*details)))
with tracker.start(sys.argv[1] + "/second", plugins=[]):
    os.kill(os.getpid(), signal.SIGTERM)
print("the next run of the sweep")
"""
    done = python(code, tmp_path)
    assert (done.returncode, done.stdout) == (143, "wrapper\n")
    assert tracker.load(tmp_path / "second").status == "killed"


def test_handlers_are_put_back_after_the_last_of_two_runs(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    one, two = (tracker.start(tmp_path / name, plugins=[]) for name in "ab")
    one.finish()
    assert signal.getsignal(signal.SIGTERM) is not before
    two.finish()
    assert signal.getsignal(signal.SIGTERM) is before


def test_a_run_off_the_main_thread_leaves_signals_alone(run_dir):
    thread = threading.Thread(target=jobs.train, args=(run_dir,), kwargs={"epochs": 1})
    thread.start()
    thread.join()
    assert tracker.load(run_dir).status == "finished"


def test_ctrl_c_in_one_run_does_not_go_off_in_another(tmp_path):
    assert exit_code(launch(jobs.interrupted_beside_an_idle_run, tmp_path)) == 0
    assert [tracker.load(tmp_path / each).status for each in ("idle", "busy")] == [
        "finished",
        "killed",
    ]


def test_a_notebook_says_what_a_rerun_cell_does_and_finishes_its_runs_at_shutdown(tmp_path):
    cell = """
import tracker
run = tracker.start("run", plugins=["stats"])
for _ in run.epochs(2):
    for _ in run.steps([0]):
        run.log(loss=1.0)
"""
    printed = []
    manager, client = start_new_kernel(startup_timeout=180, cwd=str(tmp_path))
    try:
        for _ in range(2):
            client.execute_interactive(cell, timeout=180, output_hook=printed.append)
    finally:
        client.stop_channels()
        manager.shutdown_wait_time = 120  # for a loaded machine
        manager.shutdown_kernel()
    assert "finished steps are skipped" in str(printed)
    assert tracker.load(tmp_path / "run").status == "finished"
