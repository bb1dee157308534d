import json
import os
import socket
import subprocess
import sys
from importlib import metadata

import pytest

import tracker
from support.processes import python
from tracker.events import Artifact, Tags, Text


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    done = subprocess.run(
        ["git", *identity, *map(str, arguments)], cwd=folder, check=True, capture_output=True
    )
    return done.stdout.decode().strip()


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    folder = tmp_path / "mon projet"
    (folder / "src").mkdir(parents=True)
    (folder / "model.py").write_text("width = 1\n")
    (folder / ".env").write_text("X=old\n")
    git(folder, "init", "--initial-branch=trunk")
    git(folder, "add", ".")
    git(folder, "commit", "--message=First")
    return folder


def kept(run_dir, attempt=1, **options):
    tracker.start(run_dir, plugins=[{"provenance": options}], resume=True).finish()
    return json.loads((run_dir / f"provenance/{attempt}/provenance.json").read_text())


def test_a_script_keeps_its_command_packages_and_code_without_secrets(repository, run_dir):
    script = repository / "src" / "train.py"
    script.write_text(
        "import sys, tracker\ntracker.start(sys.argv[1], plugins='provenance').finish()"
    )
    (repository / "model.py").write_text("width = 2\n")
    (repository / ".env").write_text("X=hunter2\n")
    git(repository, "remote", "add", "origin", "https://me:hunter2@example.com/p.git")
    git(repository, "config", "diff.noprefix", "true")
    git(repository, "config", "color.ui", "always")
    subprocess.run(
        [sys.executable, script, run_dir, "--api-key", "hunter2"],
        cwd=repository.parent,
        env={**os.environ, "MY_PASSWORD": "hunter2", "SLURM_JOB_ID": "42"},
        check=True,
    )

    folder, commit = run_dir / "provenance" / "1", git(repository, "rev-parse", "HEAD")
    facts = json.loads((folder / "provenance.json").read_text())
    assert facts["command"][-2:] == ["--api-key", "***"]
    assert (facts["host"], facts["environment"]["SLURM_JOB_ID"]) == (socket.gethostname(), "42")
    assert facts["git"] == {
        "root": str(repository),
        "commit": commit,
        "branch": "trunk",
        "remote": "https://***@example.com/p.git",
        "dirty": True,
        "changed": [".env", "model.py"],
        "untracked": ["src/"],
        "diff": {"cut": False, "masked": False},
    }
    assert f"\npluggy=={metadata.version('pluggy')}\n" in (folder / "packages.txt").read_text()
    assert not [f for f in run_dir.rglob("*") if f.is_file() and b"hunter2" in f.read_bytes()]

    logged = list(tracker.load(run_dir).events())
    tags = {"git.commit": commit, "git.branch": "trunk", "git.dirty": "true"}
    assert [event.tags for event in logged if isinstance(event, Tags)] == [tags]
    assert not [event for event in logged if isinstance(event, Artifact | Text)]

    git(repository, "checkout", ".")
    git(repository, "apply", folder / "diff.patch")
    assert (repository / "model.py").read_text() == "width = 2\n"


def test_each_attempt_has_its_own_and_a_large_diff_is_cut(repository, run_dir):
    assert kept(run_dir, repository=str(repository))["git"]["dirty"] is False
    (repository / "model.py").write_bytes(b"not UTF-8: \xe9\n" * 100_000)
    facts = kept(run_dir, attempt=2, repository=str(repository), max_diff_bytes=1000)

    assert facts["git"]["diff"]["cut"]
    assert not (run_dir / "provenance/1/diff.patch").exists()
    diff = (run_dir / "provenance/2/diff.patch").read_bytes()
    assert 900 < len(diff) <= 1000
    assert diff.endswith(b"+not UTF-8: \xe9\n")


def test_without_a_repository_or_git_the_rest_is_kept(repository, run_dir, monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    facts = kept(run_dir, repository=str(repository))
    assert (facts["git"], facts["python"]["executable"]) == (None, sys.executable)
    assert "not in a git repository" in caplog.text


def test_a_link_in_the_run_folder_is_not_written_through(run_dir, tmp_path, caplog):
    tracker.start(run_dir, plugins=[]).finish()
    (tmp_path / "outside").mkdir()
    (run_dir / "provenance").symlink_to(tmp_path / "outside")
    tracker.start(run_dir, plugins=["provenance"], resume=True).finish()
    assert list((tmp_path / "outside").iterdir()) == []
    assert "links are not followed" in caplog.text


def test_the_diff_holds_only_source_files_and_masks_them(repository, run_dir):
    others = ["secrets.json", "settings.yaml", ".envrc", "notes.txt", "secrets.py", "db.ipynb"]
    for name in [*others, "job [1].sh"]:
        (repository / name).write_text("unlabelled = 'made-up-1'\n")
    (repository / "job [1].sh").write_text("export OPENAI_KEY=made-up-2\n")
    (repository / "model.py").write_text("token = next_id\napi_key = 'made-up-3'\n")
    git(repository, "add", ".")
    assert set(others) < set(kept(run_dir, repository=str(repository))["git"]["changed"])
    lines = (run_dir / "provenance/1/diff.patch").read_text().splitlines()
    added = [line for line in lines if line.startswith("+") and not line.startswith("+++")]
    assert added == ["+export OPENAI_KEY=***", "+token = next_id", "+api_key = '***'"]


DEFAULT_RUN = """
import sys, time, tracker
with tracker.start(sys.argv[1]) as run:
    print("private words")
    run.log(loss=float("nan"))
    while not any(e.type == "system" for e in tracker.load(run.dir).events()):
        time.sleep(0.1)
"""


@pytest.mark.parametrize("edit", ["", "+provenance"])
def test_a_default_run_records_its_circumstances_and_the_diff_only_if_asked(
    repository, run_dir, edit
):
    (repository / "model.py").write_text("width = 2\n")
    variables = os.environ | {"TRACKER_PLUGINS": edit}
    done = python(DEFAULT_RUN, run_dir, cwd=repository, env=variables, check=True)
    record, folder = tracker.load(run_dir), run_dir / "provenance/1"
    facts = json.loads((folder / "provenance.json").read_text())
    assert record.tags["git.commit"] == git(repository, "rev-parse", "HEAD")
    assert (facts["git"]["changed"], facts["cpus"]) == (["model.py"], os.cpu_count())
    assert f"\ntorch=={metadata.version('torch')}\n" in (folder / "packages.txt").read_text()
    assert [event.kind for event in record.events() if event.type == "alert"] == ["non_finite"]
    assert ((folder / "diff.patch").exists(), record.output, done.stderr) == (bool(edit), "", "")
