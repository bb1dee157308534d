"""``tracker run``. Most scripts here import no torch, which keeps them quick."""

import os
import signal
import subprocess
import sys

import pytest

import tracker
from support.processes import cli
from support.torchrun import torchrun
from support.trainers import curves, of_type
from support.unedited import tracker_run


@pytest.fixture(autouse=True)
def without_sinks(monkeypatch):
    monkeypatch.setenv("TRACKER_PLUGINS", "-tensorboard,-stats")


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("pass", "finished"),
        ("raise SystemExit(3)", "failed"),
        ("1 / 0", "failed"),
        ("signal.raise_signal(signal.SIGINT)", "killed"),
        ("signal.raise_signal(signal.SIGTERM)", "killed"),
        ("signal.signal(10, lambda *_: sys.exit(0)), signal.raise_signal(10)", "killed"),
        ("signal.signal(15, lambda *_: sys.exit(0)), signal.raise_signal(15)", "killed"),
    ],
)
def test_a_script_runs_as_under_python(tmp_path, ending, status):
    script = f"""
        import signal, sys
        print(sys.argv, __name__, __file__, sys.path[0], sys.modules["__main__"].__dict__ is globals())
        print(signal.getsignal(signal.SIGUSR1), signal.signal(signal.SIGTERM, signal.SIG_DFL))
        sys.stdout.flush()
        {ending}
    """
    arguments = ["--dir", "x", "--help", "a b"]
    ours = tracker_run(tmp_path, script, *arguments)
    command = [sys.executable, "train.py", *arguments]
    plain = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    errors = "".join(s for s in ours.stderr.splitlines(True) if not s.startswith("tracker: "))
    assert (ours.returncode, ours.stdout, errors) == (plain.returncode, plain.stdout, plain.stderr)
    record = tracker.load(tmp_path / "run")
    assert (record.status, record.output) == (status, plain.stdout + plain.stderr)


def test_a_module_runs_as_under_python(tmp_path):
    (tmp_path / "project").mkdir()
    source = "import sys\nprint(sys.argv, sys.path[0], __name__, __spec__.name, flush=True)\n1 / 0"
    (tmp_path / "project/train.py").write_text(source)
    words = ["-m", "project.train", "-m", "--dir"]
    ours = cli("run", "--dir", "run", *words, cwd=tmp_path)
    plain = subprocess.run([sys.executable, *words], cwd=tmp_path, capture_output=True, text=True)
    assert (ours.returncode, ours.stdout) == (1, plain.stdout)
    assert tracker.load(tmp_path / "run").output == plain.stdout + plain.stderr


@pytest.mark.parametrize(
    ("init", "number", "lost"),
    [("", signal.SIGTERM, 2), ("id='x', resume='allow'", signal.SIGKILL, 0)],
)
def test_a_rerun_leaves_one_value_per_step(tmp_path, init, number, lost, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # SIGKILL leaves a folder there
    script = f"""
        import signal, sys, wandb
        first, mark = map(int, sys.argv[1:])
        wandb.init({init}).config.first = first
        for step in range(first, 8):
            wandb.log({{"mark": mark}}, step=step)
            if (mark, step) == (1, 4):
                signal.raise_signal({int(number)})
    """
    assert tracker_run(tmp_path, script, 0, 1).returncode == -number
    assert tracker.load(tmp_path / "run").status == "killed"
    assert tracker_run(tmp_path, script, 5 - lost, 2).returncode == 0
    assert curves(tmp_path / "run") == {"mark": [(s, 1 + (s >= 5 - lost)) for s in range(8)]}
    assert tracker.load(tmp_path / "run").status == "finished"


def test_a_rerun_keeps_what_was_logged_without_a_step(tmp_path):
    script = """
        import signal, sys, wandb
        from tracker_integrations.tensorboard import SummaryWriter
        mark, first = map(int, sys.argv[1:])
        wandb.init()
        wandb.log({"plain": mark, "both": 0})
        SummaryWriter().add_scalar("size", mark)
        for step in range(first, 5):
            wandb.log({"both": mark}, step=step)
        wandb.log({"plain": mark})
        signal.raise_signal(signal.SIGTERM)
    """
    tracker_run(tmp_path, script, 1, 1)
    tracker_run(tmp_path, script, 2, 3)
    assert curves(tmp_path / "run") == {
        "plain": [(0, 1), (4, 1), (5, 2), (6, 2)],
        "both": [(0, 0), (1, 1), (2, 1), (3, 2), (4, 2)],
        "size": [(0, 1), (1, 2)],
    }


def test_a_run_is_resumed_in_the_process_that_finished_it(tmp_path):
    script = """
        import wandb
        from tracker_integrations.tensorboard import SummaryWriter
        for score in (1, 2):
            with wandb.init(id="x", resume="allow") as run:
                assert run.resumed == (score == 2)
                run.log({"score": score})
                SummaryWriter("logs").add_scalar("far", 0, 100 * score)
    """
    assert tracker_run(tmp_path, script).returncode == 0
    assert curves(tmp_path / "run") == {"score": [(0, 1), (1, 2)], "far": [(100, 0), (200, 0)]}


def test_a_value_that_two_libraries_log_is_one_curve(tmp_path):
    script = """
        import wandb
        from tracker_integrations.tensorboard import SummaryWriter
        writer, run = SummaryWriter(), wandb.init()
        for step in range(3):
            run.log({"same": step / 3, "other": step}, step=step)
            writer.add_scalar("same", step / 3, 10 * step)
            writer.add_scalar("other", -step, step)
    """
    tracker_run(tmp_path, script)
    assert curves(tmp_path / "run") == {
        "same": [(0, 0), (10, 1 / 3), (20, 2 / 3)],
        "other": [(0, 0), (1, -1), (2, -2)],
        "wandb/other": [(0, 0), (1, 1), (2, 2)],
    }


def test_several_runs_and_a_finished_one_is_left_alone(tmp_path):
    script = """
        import sys, wandb
        from tracker_integrations.tensorboard import SummaryWriter
        for lr in map(int, sys.argv[1:]):
            with wandb.init(config={"lr": lr}):
                SummaryWriter(f"logs/{lr}").add_scalar("score", lr)
                print("rate", lr)
                wandb.log({"loss": lr})
    """
    assert tracker_run(tmp_path, script, 1, 2).returncode == 0
    assert "is finished and stays so" in tracker_run(tmp_path, script, 3).stderr
    for lr, name in enumerate(["run", "run-2", "run-3"], 1):
        record = tracker.load(tmp_path / name)
        assert (record.status, record.config) == ("finished", {"lr": lr})
        assert (record.metric("loss").values, record.output.count("rate")) == ([lr], 1)
        assert record.metric("score").values == [lr]
    tracker_run(tmp_path, script, 4, options=["--dir", "run", "--resume"])
    assert curves(tmp_path / "run") == {"loss": [(0, 1), (1, 4)], "score": [(0, 1), (1, 4)]}


def test_jobs_with_their_own_writers_keep_their_own_runs_through_a_rerun(tmp_path):
    script = """
        import signal, sys
        from tracker_integrations.tensorboard import SummaryWriter
        step = int(sys.argv[1])
        for job in range(2):
            writer = SummaryWriter(f"logs/{job}/train")
            writer.add_scalar("loss", job, step)
            if (job, step) == (1, 0):
                signal.raise_signal(signal.SIGTERM)
            del writer
            with SummaryWriter(f"logs/{job}/test") as test:
                test.add_scalar("loss", job, step)
    """
    for step in range(2):
        tracker_run(tmp_path, script, step)
    assert [curves(run) for run in sorted(tmp_path.glob("run*"))] == [
        {"loss": [(0, 0)], "test/loss": [(0, 0)]},
        {"loss": [(0, 1), (1, 1)], "test/loss": [(1, 1)]},
        {"loss": [(1, 0)], "test/loss": [(1, 0)]},
    ]


def test_the_jobs_of_a_multirun_end_their_runs_and_find_them_again(tmp_path):
    script = """
        import sys, wandb
        from tracker_integrations._adapters.runs import script
        for lr in map(int, sys.argv[1:]):
            end = script().begin_job(f"lr={lr}")  # as the hook in Hydra's run_job does
            wandb.init().config.lr = lr
            wandb.log({"loss": lr})
            end(ValueError() if lr == 1 else None)
    """
    tracker_run(tmp_path, script, 1, 2)
    tracker_run(tmp_path, script, 3, 1)
    records = map(tracker.load, sorted(tmp_path.glob("run*")))
    assert [(r.status, r.config["lr"], r.metric("loss").values) for r in records] == [
        ("failed", 1, [1, 1]),
        ("finished", 2, [2]),
        ("finished", 3, [3]),
    ]


def test_spawned_and_forked_workers_log_to_the_one_run(tmp_path):
    script = """
        import multiprocessing, sys, wandb
        from wandb.sdk.wandb_run import Run

        def start():
            wandb.init(config={"from": "worker"})
            wandb.log({"spawned": 1}, step=3)

        def go_on(run, name):
            assert isinstance(run, Run)
            run.log({name: 2}, step=4)

        def work(method, target, *args):
            worker = multiprocessing.get_context(method).Process(target=target, args=args)
            worker.start()
            worker.join()
            assert worker.exitcode == 0

        if __name__ == "__main__" and sys.argv[1] == "worker":
            work("spawn", start)
        elif __name__ == "__main__":
            run = wandb.init()
            work("spawn", go_on, run, "pickled")
            work("fork", go_on, run, "forked")
            run.finish()
    """
    for who in ("worker", "parent"):
        done = tracker_run(tmp_path, script, who, options=["--dir", f"runs/{who}"])
        assert done.returncode == 0, done.stderr
    assert sorted(os.listdir(tmp_path / "runs")) == ["parent", "worker"]
    assert curves(tmp_path / "runs/worker") == {"spawned": [(3, 1)]}
    assert tracker.load(tmp_path / "runs/worker").config == {"from": "worker"}
    assert curves(tmp_path / "runs/parent") == {"pickled": [(4, 2)], "forked": [(4, 2)]}


def test_every_library_shares_the_run_with_no_tensorboard_installed(tmp_path):
    script = """
        import sys
        sys.modules["tensorboard"] = None
        import mlflow, tensorboardX, torch, wandb
        from torch.utils.tensorboard import SummaryWriter

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 2
            def __getitem__(self, index):
                train.add_scalar(f"loaded {index}", index, 0)
                return index

        train, val = SummaryWriter("logs/train"), tensorboardX.SummaryWriter("logs/val")
        wandb.init()
        for step in torch.utils.data.DataLoader(Data(), num_workers=2):
            train.add_scalar("loss", 1, step)
            val.add_scalar("loss", 2, step)
            wandb.log({"loss": 3})
            mlflow.log_metric("loss", 4, step=int(step))
        wandb.finish()
        train.add_graph(None)
        train.close()
    """
    done = tracker_run(tmp_path, script, options=[])
    assert done.returncode == 0, done.stderr
    (run_dir,) = (tmp_path / "runs").iterdir()
    names = ["train/loss", "val/loss", "loss", "mlflow/loss"]
    expected = {name: [(0, value), (1, value)] for value, name in enumerate(names, 1)}
    assert curves(run_dir) == expected | {f"train/loaded {n}": [(0, n)] for n in range(2)}
    assert [e.kind for e in of_type(run_dir, "alert")] == ["unsupported_calls"]
    assert "were not recorded: 1 of SummaryWriter.add_graph" in done.stderr
    assert tracker.load(run_dir).status == "finished"
    assert sorted(os.listdir(tmp_path)) == ["logs", "runs", "train.py"]


def test_under_torchrun_rank_0_makes_the_one_run(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import os, wandb\nwandb.init().log({'rank': int(os.environ['RANK'])})")
    arguments = ["tracker", "run", "--dir", tmp_path / "runs/a", script]
    codes, output = torchrun("-m", arguments, ranks=2)
    assert codes == [0], output
    assert os.listdir(tmp_path / "runs") == ["a"]
    assert curves(tmp_path / "runs/a") == {"rank": [(0, 0)]}
    assert "what rank 1 logs is left out" in output


def test_a_folder_that_cannot_be_used_is_refused_before_the_script_starts(tmp_path):
    with tracker.start(tmp_path / "run", plugins=[]):
        done = tracker_run(tmp_path, "print('started')")
    assert (done.returncode, done.stdout) == (1, "")
    assert "is open in another process" in done.stderr
    done = cli("run", "--dir", "train.py/run", "train.py", cwd=tmp_path)
    assert "is not a folder that can be written" in done.stderr
