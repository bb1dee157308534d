"""Commands and readers, given URLs on a machine that did not train."""

import json
import os
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import tracker
from support import jobs, tensorboard
from support.processes import wait_for
from tracker._cli import cli
from tracker._delivery.follower import Follower
from tracker._delivery.uploads import CheckpointUpload, LogUpload
from tracker._remote import fetching, layout, views
from tracker._remote.store import open_store
from tracker._report.folder import Folder
from tracker._shared.urls import parse_url
from tracker._view.live import LiveRun
from tracker.errors import LogError, ResumeError

PERIODIC = [{"checkpoint": {"every_steps": 5}}]


def command(*words):
    result = CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def add_files(run, where):
    if (run.step, where) == (2, "step"):
        run.log_image("picture", np.zeros((4, 4, 3), np.uint8))
        (run.dir / "mine.txt").write_text("kept")


def test_every_command_takes_a_url_and_none_fetches_a_checkpoint_for_a_curve(
    s3_url, proxy, new_machine, tmp_path
):
    prefix = s3_url.rpartition("/")[0]
    jobs.train(s3_url, plugins=PERIODIC, during=add_files, config={"lr": 1})
    new_machine()
    fork = f"{prefix}/deeper/fork"
    assert f"{fork} branches from {s3_url} at step 10" in command("fork", s3_url, fork, "--at", 10)

    new_machine()
    proxy.requests.clear()
    listed = json.loads(command("ls", prefix, "--json"))
    assert {run["run"]: run["state"] for run in listed} == {
        "première run": "finished",
        "deeper/fork": "forked",
    }
    assert len(json.loads(command("compare", prefix, "--json"))["runs"]) == 2
    assert len(json.loads(command("show", s3_url, "--json"))["checkpoints"]) == 5
    assert "finished" in command("watch", s3_url)
    assert len(tracker.load_runs(prefix)) == 2
    assert "valid/loss" in command("export", s3_url)
    assert not [r for r in proxy.requests if "/media/" in r.path]
    assert "2 runs" in command("report", prefix, "-o", tmp_path / "report.html")
    assert [r for r in proxy.requests if "/media/" in r.path]

    new_machine()
    command("replay", s3_url, "--to", "tensorboard")
    record = tracker.load(s3_url)
    assert tensorboard.scalars(record.dir) == tensorboard.logged_scalars(record.dir)
    assert tensorboard.accumulator(record.dir).Tags()["images"] == ["picture"]
    assert record.best.step in (5, 10, 15)
    assert not [
        r for r in proxy.requests if r.path.endswith(".pt") or r.method in ("PUT", "DELETE")
    ]
    assert "DAMAGED" not in command("check", fork)


def test_forks_and_rewinds_at_a_url_resume_exactly(url, new_machine, tmp_path):
    weights = jobs.train(tmp_path / "plain", plugins=PERIODIC, during=add_files)
    local = tracker.fork(tmp_path / "plain", url, step=5)
    assert tracker.load(local).parent.step == 5
    new_machine()
    assert tracker.fork(tmp_path / "plain", url, step=5).name == local.name
    with pytest.raises(ResumeError, match="is in use"):
        tracker.fork(tmp_path / "plain", url, step=10)
    assert jobs.train(url, plugins=PERIODIC) == weights

    new_machine()
    assert "is back at step 10" in command("rewind", url, "--to", 10)
    new_machine()
    assert (tracker.load(url).status, tracker.load(url).step) == ("killed", 10)
    back = tracker.fork(url, tmp_path / "back")
    assert len(list(back.glob("media/*.png"))) == 1
    assert jobs.train(back, plugins=PERIODIC) == weights


def test_watch_and_ui_follow_a_live_run_and_leave_its_trainer_alone(url, store, monkeypatch):
    monkeypatch.setattr(views, "_REFRESH_SECONDS", 0.05)
    with tracker.start(url, plugins=[]) as run:
        run.log(loss=1.0)
        (run.dir / "mine.txt").write_text("kept")
        copy = tracker.load(url).dir
        assert copy != run.dir
        watched, page = LiveRun(copy), Folder(copy.parent)
        wait_for(lambda: watched.poll() or watched.last)
        assert (watched.status, watched.last) == ("running", {"loss": 1.0})
        run.log(loss=0.5)
    wait_for(lambda: '"finished"' in json.dumps(page.overview(), default=str))
    wait_for(lambda: watched.poll() or watched.status == "finished")
    assert watched.last == {"loss": 0.5}

    shutil.rmtree(run.dir)
    with tracker.start(url, plugins=[], resume=True, deadline=0) as run:
        assert (run.dir / "mine.txt").read_text() == "kept"

    # A run that is made again at the same URL shares nothing with either copy of the old one.
    shutil.rmtree(store)
    with pytest.raises(LogError, match="is not a run"):
        tracker.load(url)
    with tracker.start(url, plugins=[]) as run:
        run.log(other=2.0)
    assert tracker.load(url).names == ["other"]


def test_a_run_on_another_machine_counts_as_killed_once_its_heartbeat_is_old(url, store):
    with tracker.start(url, plugins=[]):
        pass
    (segment,) = sorted(store.glob("log/*"))[-1:]
    lines = segment.read_bytes().splitlines(keepends=True)
    start = int(segment.name.split("-")[1])
    segment.unlink()
    rest = b"".join(lines[:-1])
    (store / layout.Segment(1, start, start + len(rest)).key).write_bytes(rest)
    beat = json.loads((path := store / "heartbeat/0001.json").read_text())
    for age, status in ((0, "running"), (61, "killed")):
        moved = {"host": "other", "state": "open", "time": beat["time"] - age}
        path.write_text(json.dumps(beat | moved))
        assert tracker.load(url).status == status


def test_bytes_sent_grow_with_the_log_and_the_objects_stay_few(url, store, run_dir, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    remote, sent = open_store(parse_url(url)), []
    write = remote.write
    monkeypatch.setattr(
        remote, "write", lambda key, data: write(key, data) or sent.append(len(data))
    )
    (run_dir / "log").mkdir(parents=True)
    upload = LogUpload(remote, run_dir, 1, 0)
    claim = layout.Claim(attempt=1, token="a", host="here", pid=1, time=0)
    with upload.path.open("wb", buffering=0) as log:
        for number in range(1100):
            log.write(b'{"line": %d}\n' % number)
            upload.send(log.tell())
            upload.merge()
            if number == 40:
                fetching.fetch_log(remote, run_dir / "early reader", claim)
    assert sum(sent) <= 3 * upload.path.stat().st_size
    assert len(list(store.glob("log/*"))) == 1 + 2 + 12  # 1,100 is 32 * 32 + 2 * 32 + 12
    for reader in ("early reader", "late reader"):
        fetching.fetch_log(remote, run_dir / reader, claim)
        assert (run_dir / reader / "log/0001.jsonl").read_bytes() == upload.path.read_bytes()


def test_an_attempt_deletes_nothing_once_there_is_a_newer_claim(url, store, run_dir):
    remote = open_store(parse_url(url))
    remote.write(layout.claim_key(1), b"{}")
    remote.write(key := "checkpoints/0001/0123456789ab/unlisted.pt", b"weights")
    remote.write("checkpoints/mine.pt", b"not the run's")
    assert remote.create(layout.claim_key(2), b"mine")
    assert not remote.create(layout.claim_key(2), b"theirs")
    CheckpointUpload(remote, run_dir, 1).prune([])
    assert (store / key).exists()
    CheckpointUpload(remote, run_dir, 2).prune([])
    assert os.listdir(store / "checkpoints") == ["mine.pt"]


def test_of_two_claims_one_wins_even_if_a_reply_is_lost(s3_url, proxy):
    faults = iter(["drop"])
    proxy.rule = lambda request: next(faults, None)
    remote = open_store(parse_url(s3_url))
    assert remote.create("claim", b"mine")
    assert not remote.create("claim", b"theirs")
    assert proxy.counts["drop"] == 1


def test_sync_takes_a_cache_folder_but_no_address_from_a_copy_of_it(
    url, store, tmp_path, monkeypatch
):
    monkeypatch.setattr(Follower, "revive", lambda self: None)  # so that nothing is sent
    with tracker.start(url, plugins=[]) as run:
        run.log(loss=1.0)
    command("sync", shutil.copytree(run.dir, tmp_path / "stranger"))
    assert not (store / "log").exists()
    assert f"{store}: up to date" in command("sync", run.dir)
    assert tracker.load(url).metric("loss").values == [1.0]


def test_a_config_trains_at_a_url_and_goes_on_from_another_machine(url, new_machine, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(f"run: {url}\ndata: breast_cancer\nmodel: linear\nrecipe: {{epochs: 1}}\n")
    command("train", config)
    new_machine()
    with pytest.raises(ResumeError, match="nothing left to train"):
        command("train", config, "--resume", "recipe.lr=0.5")
    command("train", config, "--resume", "recipe.epochs=2")
    assert tracker.checkpoints.find(url).epoch == 2
