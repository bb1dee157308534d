import json
import os
import socket
import subprocess
import sys
from importlib import metadata

import pytest

import tracker
from tracker.events import Artifact, Tags, Text
from tracker_plugins.provenance._masking import mask_diff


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


@pytest.mark.parametrize(
    ("file", "line", "masked"),
    [
        ("a.py", '+API_KEY = "hunter2"  # mine', '+API_KEY = "***"  # mine'),
        ("a.py", "-password: str | None = 'a\\'b'", "-password: str | None = '***'"),
        ("a.py", '+os.environ["HF_TOKEN"] = "x"', '+os.environ["HF_TOKEN"] = "***"'),
        ("a.py", '+f(secret="x", name="y", token="z")', '+f(secret="***", name="y", token="***")'),
        ("a.py", '+url = "postgres://me:x@db/runs"', '+url = "postgres://***@db/runs"'),
        ("a.py", "+api_key = args.api_key", None),
        ("a.py", '+f(password="", name="y")', None),
        ("a.py", '+f(eos_token="</s>", max_tokens=5)', None),
        ("a.yaml", "+  password: two words\r", "+  password: ***\r"),
        ("a.yaml", "+  password: YWJj=", "+  password: ***"),
        ("a.json", ' {"apiKey": "x", "lr": 1}', ' {"apiKey": "***", "lr": 1}'),
        ("a.sh", "+export WANDB_API_KEY=abc", "+export WANDB_API_KEY=***"),
        ("a.sh", "+  --hf-token abc \\", "+  --hf-token *** \\"),
        ("k", "+-----BEGIN PRIVATE KEY-----\n+abc\n+-----END PRIVATE KEY-----", "+***\n+***\n+***"),
    ],
)
def test_secrets_in_a_diff_are_masked(file, line, masked):
    header = f"diff --git a/{file} b/{file}\n"
    assert mask_diff(f"{header}{line}\n+after\n") == f"{header}{masked or line}\n+after\n"


@pytest.mark.timeout(60)
@pytest.mark.parametrize("piece", ["a", "a-", 'secret="\\', "secret: ", "--a ", " "])
def test_masking_a_huge_line_ends(piece):
    assert mask_diff(f"diff --git a/a b/a\n+{piece * 50_000}\n+after").endswith("\n+after")
