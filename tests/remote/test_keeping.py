"""``tracker cp`` and ``rm``, and what listings, queries and ``get`` ask of a store."""

import errno
import itertools
import shutil
from pathlib import Path

import pytest

import tracker
from support import jobs
from support.commands import invoke, strict
from support.handmade import HandmadeRun
from tracker._delivery import copying
from tracker._remote.store import Store, StoreError, open_store
from tracker._shared.urls import parse_url
from tracker.errors import LogError
from tracker.events import Tags

PERIODIC = [{"checkpoint": {"every_steps": 3}}]


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    named = {str(path.relative_to(folder)): path for path in found}
    return {name: path.read_bytes() for name, path in named.items() if not name.startswith(".")}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run that crashed at step 8, and the weights that it would have reached."""

    def during(run, where):
        if (run.step, where) == (2, "step"):
            (run.dir / "mine.txt").write_text("kept")
            run.log_artifact(run.dir / "mine.txt")
        if run.step == 8:
            raise jobs.Crash

    folder = tmp_path_factory.mktemp("trained")
    with pytest.raises(jobs.Crash):
        jobs.train(folder / "crashed", plugins=PERIODIC, during=during)
    return folder / "crashed", jobs.train(folder / "whole", plugins=PERIODIC)


@pytest.fixture
def source(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "runs/source")


def test_a_run_goes_through_urls_and_folders_and_can_be_trained_on(
    source, trained, s3_url, url, new_machine, tmp_path
):
    before, places = files(source), [source, s3_url, url, tmp_path / "back", tmp_path / "copy"]
    for origin, place in itertools.pairwise(places):
        new_machine()
        assert invoke("cp", origin, place).stdout.endswith(": copied\n")
        assert invoke("cp", origin, place).stdout.endswith(": already there\n")
    assert files(source) == files(places[-1]) == before
    assert Path(invoke("get", s3_url, "mine.txt").stdout.strip()).read_text() == "kept"
    for place in url, places[-1]:
        assert jobs.train(place, plugins=PERIODIC) == trained[1]
    assert "another state of this one" in invoke("cp", source, places[-1], code=1).stderr


def test_a_copy_to_a_url_that_is_cut_short_is_no_run_and_a_repeat_sends_only_the_rest(
    source, url, monkeypatch
):
    sent, upload = [], Store.upload

    def failing_once(store, key, *arguments):
        sent.append(key)
        if len(sent) == 3:
            raise StoreError("the store is down")
        upload(store, key, *arguments)

    monkeypatch.setattr(Store, "upload", failing_once)
    invoke("cp", source, url, code=1)
    with pytest.raises(LogError, match="is not a run"):
        tracker.load(url)
    invoke("cp", source, url)
    assert [key for key in sent if sent.count(key) > 1] == [sent[2]] * 2
    assert tracker.checkpoints.kept(url) == tracker.checkpoints.kept(source)
    assert strict(invoke("ls", url, "--json").stdout)[0]["attempts"] == 1


def test_a_copy_to_a_full_disk_is_no_run_and_a_repeat_copies_only_the_rest(source, monkeypatch):
    copied, copy = [], shutil.copyfileobj

    def failing_once(reading, *arguments):
        copied.append(reading.name)
        if len(copied) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        copy(reading, *arguments)

    monkeypatch.setattr(copying.shutil, "copyfileobj", failing_once)
    target = source.with_name("copy")
    assert "repeat the command" in invoke("cp", source, target, code=1).stderr
    assert list(tracker.load_runs(source.parent).index) == ["source"]
    invoke("cp", source, target)
    assert len(copied) == len(set(copied)) + 1
    assert files(target) == files(source)


def test_cp_overwrites_nothing_follows_no_link_and_refuses_damage(source, store, url, tmp_path):
    store.mkdir(parents=True)
    (store / "theirs").write_text("kept")
    other = HandmadeRun(tmp_path / "other").end().dir
    refusals = {store: "not empty", url: "not empty", other: "another run", source / "a": "inside"}
    for place, message in refusals.items():
        assert message in invoke("cp", source, place, code=1).stderr
    assert files(store) == {"theirs": b"kept"}
    with tracker.start(tmp_path / "live", plugins=[]) as run:
        assert "is running" in invoke("cp", run.dir, tmp_path / "new", code=1).stderr

    (source / "link").symlink_to(store)
    (damaged := source / tracker.checkpoints.kept(source)[0].path).write_text("torn")
    assert "is damaged" in invoke("cp", source, tmp_path / "new", code=1).stderr
    damaged.unlink()
    invoke("cp", source, tmp_path / "new")
    assert not (tmp_path / "new/link").exists()
    assert tracker.checkpoints.kept(tmp_path / "new") == tracker.checkpoints.kept(source)


def test_a_listing_fetches_no_log_and_a_query_only_those_that_it_needs(
    s3_url, proxy, new_machine, tmp_path
):
    for name in "a", "b", "deep/c":
        HandmadeRun(tmp_path / "runs" / name).add(Tags(tags={name: ""})).log([1], loss=0).end()
    invoke("cp", tmp_path / "runs", s3_url)
    new_machine()

    def logs_read(*words):
        proxy.requests.clear()
        output = invoke(*words).stdout
        paths = {each.path for each in proxy.requests if each.path.endswith(".jsonl")}
        return output, sorted(path.split("/")[-3] for path in paths)

    assert logs_read("ls", s3_url) == (invoke("ls", tmp_path / "runs").stdout, [])
    assert len(proxy.requests) <= 7 * 3 + 2  # for each run, and for each other folder
    query = "select sum(value) s from metrics join runs using (run) where tag.b is not null"
    assert logs_read("sql", query, s3_url, "--format", "csv") == ("s\n1.0\n", ["b"])
    assert logs_read("show", f"{s3_url}@deep/c")[1] == ["c"]

    # A run with no summary, or one that its log has outgrown, is read from the log.
    remote = open_store(parse_url(s3_url))
    remote.delete(["a/summary/0001.json"])
    size = sum(remote.sizes("b/log").values())
    line = Tags(tags={"late": ""}).model_dump_json().encode() + b"\n"
    remote.write(f"b/log/0001-{size:012d}-{size + len(line):012d}.jsonl", line)
    listed, read = logs_read("ls", s3_url, "--json")
    assert [list(run["tags"]) for run in strict(listed)] == [["a"], ["b", "late"], ["deep/c"]]
    assert read == ["a", "b"]


def test_rm_asks_and_then_deletes_only_the_run(source, trained, tmp_path):
    fork = tracker.fork(source, source.with_name("fork"))
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("kept")
    (source / "link").symlink_to(outside)
    assert "nothing was deleted" in invoke("rm", source, input="n\n", code=1).stderr
    invoke("rm", source, input="y\n")
    assert [path.name for path in source.parent.iterdir()] == ["fork"]
    assert files(outside) == {"file": b"kept"}
    assert jobs.train(fork, plugins=PERIODIC) == trained[1]


def test_rm_refuses_what_is_live_or_more_or_less_than_a_run(source, url, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "notes/log").mkdir(parents=True)
    (tmp_path / "notes/log/0001.jsonl").write_text('{"loss": 1}\n')
    HandmadeRun(tmp_path / "outer").end()
    HandmadeRun(tmp_path / "outer/forks/a").end()
    monkeypatch.chdir(HandmadeRun(tmp_path / "project").end().dir)
    refusals = {
        "link": "is a link",
        "runs": "is not a run",
        "notes": "no valid event",
        "outer": "holds another run",
        "project": "holds the working folder",
    }
    before = files(tmp_path)
    for name, message in refusals.items():
        assert message in invoke("rm", "--yes", tmp_path / name, code=1).stderr
    assert files(tmp_path) == before
    for place in tmp_path / "live", url:
        with tracker.start(place, plugins=[]):
            assert "is running" in invoke("rm", "--yes", place, code=1).stderr
        invoke("rm", "--yes", place)
    assert not (tmp_path / "live").exists()
    assert not list((tmp_path / "store").iterdir())


def test_rm_at_a_url_leaves_its_neighbours(s3_url, tmp_path):
    run = HandmadeRun(tmp_path / "run").log([1], loss=0).end().dir
    for place in s3_url, f"{s3_url}2", f"{s3_url}/inner":
        invoke("cp", run, place)
    assert "holds another run" in invoke("rm", "-y", s3_url, code=1).stderr
    assert "is not a run" in invoke("rm", "-y", s3_url.rpartition("/")[0], code=1).stderr
    invoke("rm", "-y", f"{s3_url}/inner")
    invoke("rm", "-y", s3_url)
    assert not open_store(parse_url(s3_url)).sizes("")
    assert tracker.load(f"{s3_url}2").metric("loss").values == [1]
