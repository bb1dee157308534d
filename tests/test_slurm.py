"""``tracker submit``, against a real SLURM. The jobs run side by side, and mostly sleep."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tracker
from support.processes import cli
from support.slurm import cluster, slurm, until
from tracker._launch.slurm import job_script

#: It trains slowly until it has been requeued, so that any signal finds it in the loop.
TRAIN = """\
import os, sys, time, torch, tracker
import torch.distributed as dist

if "RANK" in os.environ:
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
is_slow = "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ
with tracker.start(plugins=["checkpoint"]) as run:
    run.attach(model=model)
    for _ in run.steps(range(400)):
        loss = (model(torch.randn(2)) - 1).square().sum()
        with torch.no_grad():
            for weight, change in zip(model.parameters(), torch.autograd.grad(loss, model.parameters())):
                weight -= 0.001 * change
        run.log(loss=loss)
        if is_slow:
            open("training", "w").close()
            time.sleep(0.3)
open("weights" + os.environ.get("RANK", ""), "w").write(str(model.weight.tolist()))
"""
#: It takes two seconds to save, and ends at once when it has been requeued.
SAVER = """\
name=start$SLURM_ARRAY_TASK_ID${PET_NNODES:+-$SLURMD_NODENAME}
echo "$TRACKER_JOB" >> $name
[[ $SLURM_RESTART_COUNT ]] && exit
trap 'trap "" TERM; sleep 2; echo saved >> $name; exit 143' TERM
touch $name-ready
while :; do sleep 1; done
"""
AWKWARD = [
    "a b",
    "it's",
    '"$(touch x)"',
    "`touch x`; #",
    "back\\slash",
    "@{python}",
    "",
    "x\n#SBATCH -H",
]
BIN = Path(sys.executable).parent
JOBS = {
    "limit": ["--time=1", "--", sys.executable, "../train.py"],
    "nodes": ["--nodes=2", "--", BIN / "torchrun", "--local-addr=127.0.0.1", "../train.py"],
    "deaf": [
        "--",
        "bash",
        "-c",
        '[[ $SLURM_RESTART_COUNT ]] || { trap "" TERM; sleep 200; }',
    ],
    "cancelled": ["--", "bash", "../saver"],
    "cancelled nodes": ["--nodes=2", "--", "bash", "../saver"],
    "cancelled late": ["--", "bash", "../saver"],
    "pre-empted": ["--partition=low", "--", "bash", "../saver"],
    "array": ["--array=0-1", "--signal=USR2@60", "--", "bash", "../saver"],
    "stopped": ["--", "bash", "-c", "exit 143"],
    "text": ["--comment", " ".join(AWKWARD[:-1]), "--", "printf", "<%s>", *AWKWARD],
}


class Job:
    def __init__(self, folder, words):
        folder.mkdir()
        done = cli("submit", "--parsable", "--output=output", *words, cwd=folder)
        assert done.returncode == 0, done.stderr
        self.folder, self.id = folder, done.stdout.strip()

    def wait_for(self, *files):
        until(lambda: all((self.folder / name).exists() for name in files))

    def read(self, name):
        return (self.folder / name).read_text()

    def end(self, task=""):
        """Returns the last state, and the number of requeues."""
        until(lambda: not slurm("squeue", "--noheader", f"--jobs={self.id}{task}"))
        shown = slurm("scontrol", "show", "job", self.id + task)
        return re.search(r"JobState=(\w+)", shown)[1], int(re.search(r"Restarts=(\d+)", shown)[1])


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Submits every job, and does to each what its test is about."""
    root = tmp_path_factory.mktemp("it's slurm")
    (root / "train.py").write_text(TRAIN)
    (root / "saver").write_text(SAVER)
    with cluster():
        jobs = {name: Job(root / name, words) for name, words in JOBS.items()}
        until(lambda: slurm("squeue", "--noheader", "--states=RUNNING", "-j", jobs["deaf"].id))
        slurm("scontrol", "update", f"JobId={jobs['deaf'].id}", "EndTime=now+2")
        jobs["cancelled"].wait_for("start-ready")
        jobs["cancelled nodes"].wait_for("start-n1-ready", "start-n2-ready")
        slurm("scancel", jobs["cancelled"].id, jobs["cancelled nodes"].id)
        jobs["cancelled late"].wait_for("start-ready")
        slurm("scancel", "--batch", "--signal=USR1", jobs["cancelled late"].id)
        slurm("scancel", jobs["cancelled late"].id)
        jobs["pre-empted"].wait_for("start-ready")
        slurm("sbatch", "--partition=high", "--output=/dev/null", "--wrap=true")
        jobs["array"].wait_for("start0-ready", "start1-ready")
        slurm("scancel", "--batch", "--signal=USR2", jobs["array"].id + "_1")
        jobs["nodes"].wait_for("training")
        slurm("scancel", "--batch", "--signal=USR1", jobs["nodes"].id)
        yield jobs


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    (folder / "train.py").write_text(TRAIN)
    subprocess.run([sys.executable, "train.py"], cwd=folder, check=True)
    (run,) = (folder / "runs").iterdir()
    return (folder / "weights").read_text(), tracker.load(run).metric("loss").values


@pytest.mark.slurm
@pytest.mark.parametrize(("name", "weights"), [("nodes", "weights1"), ("limit", "weights")])
def test_a_warned_job_saves_is_requeued_and_ends_in_the_same_weights(
    jobs, undisturbed, name, weights
):
    job = jobs[name]
    assert job.end() == ("COMPLETED", 1), job.read("output")
    (folder,) = (job.folder / "runs").iterdir()
    record = tracker.load(folder)
    assert (job.read(weights), record.metric("loss").values) == undisturbed
    first, second = (event for event in record.events() if event.type == "start")
    assert first.step == 0 < second.step < 400
    assert first.world_size == (2 if name == "nodes" else 1)


@pytest.mark.slurm
@pytest.mark.parametrize("name", ["cancelled", "cancelled nodes", "cancelled late"])
def test_a_cancelled_job_saves_and_stays_cancelled(jobs, name):
    assert jobs[name].end() == ("CANCELLED", 0)
    for file in ["start-n1", "start-n2"] if "nodes" in name else ["start"]:
        assert jobs[name].read(file).splitlines()[1:] == ["saved"]


@pytest.mark.slurm
def test_a_pre_empted_job_goes_on_in_the_same_folder(jobs):
    job = jobs["pre-empted"]
    assert job.end() == ("COMPLETED", 1)
    first, saved, second = job.read("start").splitlines()
    assert (saved, first[:2], second) == ("saved", "0:", f"1:{first[2:]}")
    assert Path(first[2:]).parent == job.folder / "runs"


@pytest.mark.slurm
def test_each_task_of_an_array_has_its_own_folder_and_is_requeued_alone(jobs):
    job = jobs["array"]
    assert job.end("_1") == ("COMPLETED", 1)
    (untouched,) = job.read("start0").splitlines()
    folder = untouched.removeprefix("0:").removesuffix("-0")
    assert job.read("start1").splitlines() == [f"0:{folder}-1", "saved", f"1:{folder}-1"]


@pytest.mark.slurm
def test_a_command_that_ends_by_itself_is_not_requeued(jobs):
    assert jobs["stopped"].end() == ("FAILED", 0)


@pytest.mark.slurm
def test_words_stay_text(jobs):
    job = jobs["text"]
    assert job.end() == ("COMPLETED", 0)
    assert job.read("output") == "".join(f"<{word}>" for word in AWKWARD)
    comment = slurm("squeue", "--noheader", "--states=all", f"--jobs={job.id}", "--format=%k")
    assert comment == " ".join(AWKWARD[:-1]).strip()


@pytest.mark.slurm
def test_a_command_that_outlasts_the_limit_is_requeued_too(jobs):
    job = jobs["deaf"]
    assert job.end() == ("COMPLETED", 1)
    assert "DUE TO TIME LIMIT" in job.read("output")


@pytest.mark.parametrize(
    ("options", "asked"),
    [
        ([], "B:USR1@300"),
        (["-t", "2"], "B:USR1@30"),
        (["-t4:30"], "B:USR1@67"),
        (["--time=0:10:00", "--time-min=1"], "B:USR1@150"),
        (["--time", "0-0:08"], "B:USR1@120"),
        (["--time=2-0"], "B:USR1@300"),
        (["--time=0"], "B:USR1@300"),
        (["--time=1", "--signal", "R:sigusr2@45"], "RB:USR2@45"),
    ],
)
def test_the_warning_fits_the_limit(options, asked):
    assert re.findall(r"^#SBATCH .*--signal=(\S+)$", job_script(options, ["true"]), re.M) == [asked]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--time=1", "python", "train.py"], "give the command after --"),
        (["--comment=a\nrm x", "--", "true"], "line break"),
        (["--signal=B:TERM@60", "--", "true"], "use --signal=USR1@SECONDS"),
        (["--", "true"], "there is no sbatch on PATH"),
    ],
)
def test_refusals_name_the_cure(words, message, tmp_path):
    done = cli("submit", *words, env=os.environ | {"PATH": str(tmp_path)})
    assert done.returncode != 0
    assert message in done.stderr


@pytest.mark.parametrize(
    ("ends", "status", "code", "is_requeued"),
    [
        ([5, 5, 5], "killed", 143, True),
        ([5, 4, 5, 5], "killed", 143, False),
        ([5, 4, 5, 6], "killed", 0, True),
        ([5], "finished", 0, False),
    ],
)
def test_a_warned_job_is_requeued_while_its_run_gets_further(
    tmp_path, ends, status, code, is_requeued
):
    command = [
        "bash",
        "-c",
        f"trap 'exit {code}' TERM; kill -USR1 $PPID; while :; do sleep 0.05; done",
    ]
    script = cli("submit", "--dry-run", "--", *command, cwd=tmp_path).stdout
    folder = re.search(r"^folder=(.*)\$\{", script, re.M)[1]
    for step in ends:
        with tracker.start(folder, plugins=[], resume="auto") as run:
            run.log(loss=1.0, step=step)
            run.finish(KeyboardInterrupt() if status == "killed" else None)
    spy = 'scontrol() { echo "$@"; }\nSLURM_JOB_ID=7\n'
    done = subprocess.run(["bash", "-c", spy + script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (code, "requeue 7\n" * is_requeued)
    assert ("got no further" in done.stderr) == (status == "killed" and not is_requeued)
