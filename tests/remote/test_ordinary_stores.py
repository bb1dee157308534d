"""What an ordinary store, a clock or another machine does to a run at a URL."""

import json
import os
import time
from unittest import mock

import pytest

import tracker
from support import jobs, s3
from support.processes import wait_for
from tracker._delivery import mirror, takeover
from tracker._delivery.follower import Follower
from tracker._log.liveness import RunLock
from tracker._remote import layout
from tracker._remote.store import StoreError, open_store
from tracker._shared.urls import parse_url
from tracker.errors import ResumeError


@pytest.fixture(autouse=True)
def no_follower(monkeypatch):
    """The tests send from this process, which is quicker and lets them choose the moment."""
    monkeypatch.setattr(Follower, "revive", lambda self: None)
    monkeypatch.setattr(takeover, "_SILENT_SECONDS", 0)


def send(url):
    takeover.send_rest(parse_url(url), parse_url(url).folder())


def test_a_passing_404_is_never_taken_for_absence(s3_url, proxy, new_machine, caplog):
    with tracker.start(s3_url, plugins=[]) as run:
        run.log(loss=1.0)
    store, claim = open_store(parse_url(s3_url)), layout.own_claim(run.dir)
    assert (store.read("absent"), store.children("absent"), store.sizes("absent")) == (None, {}, {})
    proxy.always = (404, b"404 page not found")
    for ask in (store.read, store.children, store.sizes, lambda _: tracker.start(s3_url)):
        with pytest.raises(StoreError):
            ask(layout.claim_key(1))
    threads = mirror.MirrorThreads(store.url, run.dir, claim)
    threads.finish()
    wait_for(lambda: "retrying" in caplog.text)
    proxy.always = None
    threads.wait(60)
    new_machine()
    assert tracker.load(s3_url).status == "finished"


def test_renewed_keys_are_read_again(s3_url, proxy, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys := tmp_path / "keys"))
    text = f"[default]\naws_access_key_id=%s\naws_secret_access_key={s3.SECRET}\n"
    keys.write_text(text % "expired")
    proxy.rule = lambda request: 403 if "Credential=expired/" in str(request.headers) else None
    store = open_store(parse_url(s3_url))
    with pytest.raises(StoreError):
        store.write("a", b"1")
    keys.write_text(text % s3.KEY)
    assert store.create("a", b"1")


def test_a_run_finishes_in_a_bucket_that_refuses_deletes(s3_url, proxy, new_machine, caplog):
    tracker.start(s3_url, plugins=[]).finish()
    store = open_store(parse_url(s3_url))
    store.write(left := f"checkpoints/0001/{'0' * 12}/pruned.pt", b"old")
    proxy.rule = lambda request: 403 if request.method == "DELETE" else None
    send(s3_url)
    new_machine()
    assert (tracker.load(s3_url).status, store.read(left)) == ("finished", b"old")
    assert caplog.text.count("cannot delete") == 1


def test_a_live_run_whose_clock_is_off_is_running_and_refused(s3_url, new_machine, monkeypatch):
    with tracker.start(s3_url, plugins=[]) as run:
        run.log(loss=1.0)
    store = open_store(parse_url(s3_url))
    mirror.Mirror(store, run.dir, layout.own_claim(run.dir)).send_log()

    def beat(_=None):
        slow = layout.Heartbeat(host="other", pid=7, time=time.time() - 600, state="open")
        store.write(layout.heartbeat_key(1), layout.dump(slow))

    beat()
    new_machine()
    assert tracker.load(s3_url).status == "running"
    monkeypatch.setattr(takeover, "_SILENT_SECONDS", 60)
    monkeypatch.setattr(takeover, "time", mock.Mock(wraps=time, sleep=beat))
    with pytest.raises(ResumeError, match="process 7 on other"):
        tracker.start(s3_url, plugins=[])


def test_a_live_folder_whose_clock_is_off_is_refused(tmp_path):
    def beat(_=None):
        slow = {"host": "other", "pid": 7, "time": time.time() - 600}
        (tmp_path / ".heartbeat").write_text(json.dumps(slow))

    beat()
    with pytest.raises(ResumeError, match="process 7 on other"):
        RunLock(tmp_path, sleep=beat)


def test_only_the_files_that_changed_are_sent_again_whatever_their_size(url, store, new_machine):
    for text in ("lr=0.1", "lr=0.5"):
        with tracker.start(url, resume=True, plugins=[]) as run:
            if not run.resumed:
                (run.dir / "same.txt").write_text("same")
            (run.dir / "settings.txt").write_text(text)
            os.utime(run.dir / "settings.txt", (0, 0))
        send(url)
    assert len(list(store.glob("files/*/same.txt"))) == 1
    new_machine()
    with tracker.start(url, resume=True, plugins=[]) as run:
        assert (run.dir / "settings.txt").read_text() == "lr=0.5"


@pytest.mark.parametrize("then", ["sync", "start"])
def test_an_edit_from_another_machine_keeps_an_unsent_end(url, new_machine, tmp_path, then):
    def during(run, where):
        if (run.step, where) == (2, "step"):
            mirror.Mirror(open_store(parse_url(url)), run.dir, layout.own_claim(run.dir)).send_log()

    first = new_machine()
    jobs.train(url, during=during)
    second = new_machine()
    with tracker.edit(url) as run:
        run.tag("baseline")
    send(url)
    assert tracker.load(url).status == "killed"
    new_machine(first)
    if then == "start":
        with pytest.raises(ResumeError, match="is finished"):
            tracker.start(url, plugins=[])
    else:
        send(url)
    jobs.train(tmp_path / "whole")
    for machine in (first, second, None):
        new_machine(machine)
        record = tracker.load(url)
        assert (record.status, "baseline" in record.tags) == ("finished", True)
        assert jobs.points(url) == jobs.points(tmp_path / "whole")
        assert tracker.checkpoints.read(url)["model"]
        assert tracker.checkpoints.kept(url)[-1].step == record.step
