"""``tracker verify`` and ``tracker redo``, on real commands."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

import tracker
from support.manual import ROOT, blocks
from support.ports import free_port
from support.processes import cli
from support.unattended import SCRIPT as RANKED

SCRIPT = """
import itertools, random, sys, time, numpy, torch, tracker

flaw = sys.argv[1] if sys.argv[1:] else ""
if flaw != "unseeded":
    torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
model.bias.data *= 0.1 if flaw == "other init" else 1
optimizer = torch.optim.SGD(model.parameters(), 0.02 if flaw == "edited" else 0.01, momentum=0.9)
optimizer = torch.optim.Adam(model.parameters(), 0.1) if flaw == "own generator" else optimizer
globals()[carried := "renamed" if flaw == "renamed" else "warmth"] = 0.0
part = torch.utils.data.Subset(torch.arange(30.0)[:, None] / 20, range(10, 30))
loader = torch.utils.data.DataLoader(part, 4, shuffle=True)
scales = (1 + n / 10 for n in itertools.count())
folder = f"runs/{time.time_ns()}" if flaw == "stamped" else "runs/a"
sinks = [] if flaw == "for real" else [{"mlflow": {"uri": "sqlite:///mlflow.db"}}]
saving = [] if flaw == "unsaved" else [{"checkpoint": {"every_steps": 12}}]
with tracker.start(folder, plugins=sinks + saving) as run:
    run.attach(model=model, optimizer=optimizer)
    for _ in run.epochs(6):
        for x in run.steps(loader):
            began = time.perf_counter()
            scale = next(scales) if flaw == "generator" else 1.0
            globals()[carried] += 0.01
            scale += globals()[carried]
            scale += numpy.random.rand() if flaw == "numpy" else 0
            scale += 5 + 5 * random.SystemRandom().random() if flaw == "own generator" else 0
            scale += random.SystemRandom().random() * 3e-6 if flaw == "rounding" else 0
            scale += hash("a word") % 10**6 / 10**6 if flaw == "hashed" else 0
            loss = (model(x) - x * scale).square().mean()
            optimizer.zero_grad()
            loss.backward()
            if flaw != "waiting":
                optimizer.step()
            if flaw == "quiet" and run.step > 16:
                continue
            run.log(loss=loss * (1 + (flaw == "rescaled")), first=x[0], tick=time.perf_counter() - began)
open("after the run", "w")
"""


def files(folder):
    found = (each for each in folder.rglob("*") if each.is_file() and ".cache" not in each.parts)
    return {each: each.read_bytes() for each in found}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("rehearsal")).joinpath("train.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "train.py", "for real"], cwd=folder, check=True)
    (folder / "after the run").unlink()
    before = files(folder)
    yield folder
    assert files(folder) == before, "neither command touches a real run or a server"


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ("", ["The two agree", "after step 6", "equals the uninterrupted"]),
        ("unseeded", ["is not seeded", "torch.manual_seed(0)", "loses no state"]),
        ("numpy", ["is not seeded", "Call numpy.random.seed(0)"]),
        # Forks of one server would all have the same hashes.
        pytest.param("hashed", ["PYTHONHASHSEED=0", "loses no state"], marks=pytest.mark.cold),
        ("own generator", ["is not seeded", "Seed every generator, your own too"]),
        ("rounding", ["is not deterministic", "use_deterministic_algorithms"]),
        ("generator", ["The two agree", "loses state", "at step 7", "'scales'", "state_dict"]),
        ("stamped", ["another folder at each start"]),
        ("unsaved", ["No checkpoint would be saved"]),
    ],
)
def test_verify_tells_the_causes_apart(folder, flaw, words):
    done = cli("verify", "--", sys.executable, "train.py", flaw, cwd=folder)
    assert [each for each in words if each not in done.stdout] == [], done.stdout + done.stderr
    assert done.returncode == bool(flaw)


def test_verify_refuses_a_script_that_has_not_begun_to_learn(folder):
    done = cli("verify", "--", sys.executable, "train.py", "waiting", cwd=folder)
    assert "no weights change in steps 7-12" in done.stderr
    assert "raise --steps" in done.stderr
    assert done.returncode == 1


def test_verify_shows_why_a_command_failed(folder):
    done = cli("verify", "--", sys.executable, "-c", "1 / 0", cwd=folder)
    assert (done.returncode, "ZeroDivisionError" in done.stderr) == (1, True)
    assert "give a command such as" in cli("verify", "no such program", cwd=folder).stderr


def test_verify_takes_torchrun(folder, tmp_path):
    port = free_port()
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    done = cli("verify", "--steps=8", "--", sys.executable, *torchrun, RANKED, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert os.listdir(tmp_path) == ["starts"]


def test_verify_takes_a_config(tmp_path):
    shutil.copy(ROOT / "examples/digits.yaml", tmp_path)
    train = [sys.executable, "-m", "tracker", "train", "digits.yaml"]
    done = cli("verify", "--steps=4", "--", *train, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert os.listdir(tmp_path) == ["digits.yaml"]


def redo(folder, step, *flags, flaw="", **options):
    command = [sys.executable, "train.py", flaw]
    return cli("redo", "runs/a", "--step", step, *flags, "--", *command, cwd=folder, **options)


@pytest.mark.parametrize(
    ("step", "origin"),
    [
        (17, "5 steps again, from the checkpoint of step 12"),
        (7, "7 steps again, from the beginning"),
    ],
)
def test_redo_gives_a_steps_batch_with_its_indices(folder, tmp_path, step, origin):
    done = redo(folder, step, "--batch", tmp_path / "batch.pt", "--layers")
    assert done.returncode == 0, done.stdout + done.stderr
    assert origin in done.stdout.splitlines()[0]
    assert "exactly, but for tick" in done.stdout
    batch = torch.load(tmp_path / "batch.pt")
    assert batch[0].item() == tracker.load(folder / "runs/a").metric("first").values[step - 1]
    indices = ", ".join(str(round(20 * each.item())) for each in batch)
    assert f"batch 1 of epoch {step // 5 + 1}, with the samples {indices}." in done.stdout
    assert "gradient_norm" in done.stdout


@pytest.mark.parametrize(
    ("step", "flaw", "code"),
    [(7, "edited", 1), (17, "edited", 1), (17, "rescaled", 1), (7, "unseeded", 1)],
)
def test_redos_exit_code_tells_a_commit_that_changed_the_numbers(folder, step, flaw, code):
    done = redo(folder, step, flaw=flaw)
    assert (done.returncode, "did not reproduce" in done.stdout) == (code, True), done.stderr


@pytest.mark.parametrize(("flaw", "codes"), [("renamed", [125, 0]), ("other init", [0, 1])])
def test_redo_from_the_start_judges_what_a_checkpoint_would_hide_or_spoil(folder, flaw, codes):
    near, whole = (redo(folder, 14, *flags, flaw=flaw) for flags in ([], ["--from-start"]))
    assert [near.returncode, whole.returncode] == codes, (near, whole)
    assert ("Add --from-start" in near.stderr) == (flaw == "renamed")
    assert "14 steps again, from the beginning" in whole.stdout


def test_redo_claims_no_step_that_it_could_not_compare(folder):
    done = redo(folder, 20, flaw="quiet")
    until, gap = re.search(r"(?s)steps 13-(\d+) of .*steps (\d+)-20 was", done.stdout).groups()
    assert (done.returncode, int(gap)) == (0, int(until) + 1)


def test_redo_tells_bisect_to_skip_a_command_that_fails_and_refuses_a_step_to_come(folder):
    broken = cli("redo", "runs/a", "--step=3", "--", sys.executable, "-c", "1 / 0", cwd=folder)
    assert broken.returncode == 125
    absent = cli("redo", "runs/a", "--step=3", "--", "./not in this commit", cwd=folder)
    assert (absent.returncode, "cannot run" in absent.stderr) == (125, True)
    late = redo(folder, 31)
    assert (late.returncode, "has only reached step 30" in late.stderr) == (125, True)


def test_redo_opens_a_debugger_in_the_loops_body(folder):
    done = redo(folder, 13, "--pdb", input="p 'at', run.step\nuntil\np 'with', x[0].item()\nc\n")
    first = tracker.load(folder / "runs/a").metric("first").values[12]
    assert "('at', 13)" in done.stdout
    assert f"('with', {first})" in done.stdout
    assert done.returncode == 0


@pytest.mark.preload("numpy")
def test_the_manuals_commands_find_the_poisoned_batch(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (script,) = [each for each in blocks("docs/diagnosis.md", "sh") if "guarded.py" in each]
    outputs = []
    for words in map(shlex.split, script.splitlines()):
        words = [sys.executable if word == "python" else word for word in words]
        words = [sys.executable, "-m", *words] if words[0] == "tracker" else words
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        outputs.append(done.stdout)
    assert "equals the uninterrupted" in outputs[0]
    assert "That reproduced steps" in outputs[-1]
    assert torch.load(tmp_path / "spike.pt")[1].tolist() == [1000] * 24
    assert "with the samples 456, 457, " in outputs[-1]
