"""An outside author's events can carry a file or survive a rewind, also where their class is unknown."""

from typing import Literal

import pytest
import torch

import tracker
from support.processes import cli, python
from tracker import events
from tracker.errors import UsageError


class Embeddings(events.FileEvent):
    type: Literal["test.embeddings"] = "test.embeddings"


class ByHand(events.Event):
    type: Literal["test.by_hand"] = "test.by_hand"
    path: str


class Invoice(events.PersistentEvent):
    type: Literal["test.invoice"] = "test.invoice"
    dollars: float


def train(run_dir, during):
    with tracker.start(run_dir, plugins=[{"checkpoint": {"every_steps": 1}}]) as run:
        run.attach(model=torch.nn.Linear(1, 1))
        for _ in run.steps(range(3)):
            during(run)


def test_a_fork_takes_the_files_of_events_whose_class_it_does_not_know(run_dir, tmp_path):
    def emit(run):
        (source := tmp_path / "vectors.txt").write_text(f"step {run.step}")
        run.emit(Embeddings(path=str(source)))
        (run.dir / "mine.txt").write_text("mine")
        for path in ("mine.txt", "log/0001.jsonl", "../outside", "not there"):
            run.emit(ByHand(path=path))

    train(run_dir, emit)
    fork = tmp_path / "fork"
    assert cli("fork", run_dir, fork, "--at", 2).returncode == 0
    found = [e for e in tracker.load(fork).events() if isinstance(e, Embeddings)]
    assert [(fork / event.path).read_text() for event in found] == ["step 1", "step 2"]
    assert (fork / "mine.txt").read_text() == "mine"
    assert cli("check", fork).returncode == 0
    (fork / found[0].path).write_text("changed")
    assert "does not match its checksum" in cli("check", fork).stdout


def test_an_event_without_its_file_is_refused(run_dir):
    with tracker.start(run_dir, plugins=[]) as run, pytest.raises(UsageError, match="give a file"):
        run.emit(Embeddings(path="no such file"))


def test_a_persistent_event_survives_a_rewind(run_dir):
    def emit(run):
        run.emit(Invoice(dollars=run.step))
        run.emit(ByHand(path=""))

    train(run_dir, emit)
    assert cli("rewind", run_dir, "--to", 1).returncode == 0
    found = [(e.type, e.step) for e in tracker.load(run_dir).events() if "test" in e.type]
    assert found == [
        ("test.invoice", 1),
        ("test.by_hand", 1),
        ("test.invoice", 2),
        ("test.invoice", 3),
    ]
    code = "import sys, tracker; print([e.dollars for e in tracker.load(sys.argv[1]).events() "
    assert python(code + "if e.type == 'test.invoice'])", run_dir).stdout == "[1.0, 2.0, 3.0]\n"
