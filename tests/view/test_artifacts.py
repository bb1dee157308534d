"""Logged files come back, and the run that reads them says so."""

import hashlib
from pathlib import Path

import pytest
import torch

import tracker
from support.commands import invoke, strict
from support.handmade import HandmadeRun
from tracker.errors import LogError, UsageError
from tracker.events import Artifact, Tags


def contents(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture(autouse=True)
def maker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRACKER_CACHE", str(tmp_path / "cache"))
    Path("words/de").mkdir(parents=True)
    Path("words/gone").write_text("soon")
    with tracker.start("runs/maker", plugins=["checkpoint"]) as run:
        run.attach(model=torch.nn.Linear(2, 1))
        for _ in run.steps(range(2)):
            Path("model.tar.gz").write_text(f"model {run.step}")
            Path("words/de/list").write_text(f"list {run.step}")
            run.log_artifact("model.tar.gz")
            run.log_artifact("words", "data/vocab")
            Path("words/gone").unlink(missing_ok=True)
        run.tag("good", stage="prod")
    return tracker.load("runs/maker")


def test_a_file_or_folder_comes_back_as_it_was_at_a_step(maker):
    model = maker.artifact("model.tar.gz")
    assert (model.name, model.read_text()) == ("model.tar.gz", "model 2")
    model.write_text("spoilt")
    assert maker.artifact("model.tar.gz").read_text() == "model 2"
    assert maker.artifact("model.tar.gz", step=1).read_text() == "model 1"
    assert contents(maker.artifact("data/vocab")) == {"de/list": "list 2"}
    assert contents(maker.artifact("data/vocab/", 1)) == {"de/list": "list 1", "gone": "soon"}
    with pytest.raises(UsageError, match=r"did you mean 'model\.tar\.gz'"):
        maker.artifact("model.tar")
    with pytest.raises(UsageError, match="steps are 1, 2"):
        maker.artifact("data", step=3)


def test_get_prints_the_path_and_overwrites_nothing():
    assert Path(invoke("get", "maker", "model.tar.gz").stdout.strip()).read_text() == "model 2"
    for _ in range(2):
        invoke("get", "maker", "data/vocab", "-o", "out")
        assert invoke("get", "maker", "model.tar.gz", "-o", "out").stdout == "out/model.tar.gz\n"
    with pytest.raises(UsageError, match="exists and differs"):
        invoke("get", "maker", "data/vocab", "--step", 1, "-o", "out")
    assert contents(Path("out")) == {"de/list": "list 2", "model.tar.gz": "model 2"}


def test_a_damaged_file_is_refused_and_a_name_leads_nowhere_else(maker):
    good = f"media/{hashlib.sha256(b'model 2').hexdigest()}.gz"
    made = HandmadeRun(Path("runs/odd"))
    made.add(*(Artifact(name=name, path=good, size=7) for name in ("a/../../out", "..")))
    (made.dir / "media").mkdir()
    (made.dir / good).write_text("model 2")
    with pytest.raises(LogError, match="not a plain file or folder inside"):
        invoke("get", "odd", "a", "-o", "safe/here")
    assert tracker.load(made.dir).artifact("..").read_text() == "model 2"
    (maker.dir / good).write_text("model 3")
    with pytest.raises(LogError, match="does not match its checksum"):
        invoke("get", "maker", "model.tar.gz", "-o", "out")
    assert not Path("out").exists()


def test_a_run_records_what_it_reads_of_others(maker):
    with tracker.start("runs/user", plugins=[]) as run:
        run.log_artifact("model.tar.gz", "own")
        tracker.load("runs/user").artifact("own")
        for _ in range(2):
            tracker.load("runs@good").artifact("model.tar.gz", step=1)
        tracker.checkpoints.restore("runs@stage=prod", model=torch.nn.Linear(2, 1))
    maker.artifact("data")
    last = tracker.checkpoints.find(maker.dir)
    lines = invoke("show", "user").stdout.partition("\nartifacts\n")[2].splitlines()
    assert lines == [
        "own at step 0 (7 bytes)",
        "",
        "inputs",
        f"artifact model.tar.gz of maker ({maker.id[:8]}) at step 1",
        f"checkpoint {last.path} of maker ({maker.id[:8]}) at step 2",
    ]
    inputs = strict(invoke("show", "user", "--json").stdout)["inputs"]
    sums = {hashlib.sha256(b"model 1").hexdigest(), last.sha256}
    assert {each["sha256"] for each in inputs} == sums


def test_a_tag_stands_for_the_newest_run_that_has_it(maker):
    HandmadeRun(Path("runs/old/one")).add(Tags(tags={"good": "", "stage": "test"})).end()
    HandmadeRun(Path("runs@real")).end()
    for given, name in {"runs@good": "maker", "runs@stage=test": "one", "runs@real": None}.items():
        assert tracker.load(given).dir.name == (name or given)
        assert list(tracker.sql("select run from runs", given)["run"]) == [name or given]
        assert invoke("show", given).stdout.startswith(name or given)
    with pytest.raises(LogError, match="no run in runs has the tag 'god'; did you mean 'good'"):
        tracker.load("runs@god")
