"""Disks as clusters have them: purged, copied, moved, linked, stale and without locks."""

import errno
import fcntl
import os
import shutil

import pytest

import tracker
from support.jobs import Crash, crash_at, points, train
from support.processes import wait_for
from tracker import checkpoints
from tracker._log.liveness import RunLock
from tracker.errors import CheckpointError, LogError, ResumeError

EACH_EPOCH = ["checkpoint"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return train(folder, plugins=EACH_EPOCH), points(folder)


def crash(run_dir, step=13):
    with pytest.raises(Crash):
        train(run_dir, plugins=EACH_EPOCH, during=crash_at(step))


def finish(run_dir, **options):
    return train(run_dir, plugins=EACH_EPOCH, **options), points(run_dir)


@pytest.mark.parametrize("purged", ["files", "folder"])
def test_a_run_whose_checkpoints_were_purged_is_refused(run_dir, whole, purged):
    crash(run_dir)
    for file in (run_dir / "checkpoints").glob("*.pt" if purged == "files" else "*"):
        file.unlink()
    before = points(run_dir)
    for resume in ("auto", True):
        with pytest.raises(CheckpointError, match=r"damaged or missing.*rewind_to=0"):
            finish(run_dir, resume=resume)
    with tracker.start(run_dir, plugins=[], resume=True) as run:
        run.tag("purged")
    assert points(run_dir) == before
    assert finish(run_dir, rewind_to=0) == whole


@pytest.mark.parametrize("fault", ["damaged", "missing"])
def test_by_default_there_is_a_checkpoint_to_fall_back_on(run_dir, whole, fault, caplog):
    crash(run_dir)
    newest = run_dir / checkpoints.find(run_dir).path
    os.truncate(newest, 100) if fault == "damaged" else newest.unlink()
    assert finish(run_dir) == whole
    assert f"{newest.name} is {fault}" in caplog.text
    assert [e.step for e in tracker.load(run_dir).events() if e.type == "start"] == [0, 5]


def test_a_log_that_ends_before_the_newest_checkpoint_resumes_from_an_earlier_one(
    run_dir, whole, caplog
):
    crash(run_dir)
    os.truncate(run_dir / "log/0001.jsonl", checkpoints.find(run_dir).position.offset - 700)
    assert finish(run_dir) == whole
    assert "the log ends before the checkpoint of step 10; going on from step 5" in caplog.text


def test_a_log_that_ends_before_every_checkpoint_is_damage(run_dir, whole, caplog):
    crash(run_dir)
    os.truncate(
        run_dir / "log/0001.jsonl", min(c.position.offset for c in checkpoints.kept(run_dir)) - 50
    )
    assert finish(run_dir)[0] == whole[0]
    assert "the curves have a gap" in caplog.text
    assert ["0001.jsonl has lost its end" in each for each in tracker.load(run_dir).damage] == [
        True
    ]


def test_a_run_follows_its_folder_when_that_is_renamed(run_dir, tmp_path, whole, caplog):
    moved = tmp_path / "moved"

    def move(run, where):
        if (run.step, where) == (8, "step"):
            wait_for(lambda: checkpoints.kept(run_dir)[-1].step == 5)
            run_dir.rename(moved)
            run.log_image("later", [[0.5]])

    assert train(run_dir, plugins=EACH_EPOCH, during=move) == whole[0]
    assert not run_dir.exists() and str(moved) in caplog.text
    record = tracker.load(moved)
    assert (record.status, checkpoints.find(moved, "final").step) == ("finished", record.step)
    assert [(moved / e.path).is_file() for e in record.events() if e.type == "image"] == [True]


def test_a_folder_that_is_deleted_while_live_fails_at_the_next_save(run_dir):
    def delete(run, where):
        if (run.step, where) == (8, "step"):
            wait_for(lambda: checkpoints.kept(run_dir)[-1].step == 5)
            shutil.rmtree(run_dir)

    with pytest.raises(CheckpointError, match="was deleted"):
        train(run_dir, plugins=EACH_EPOCH, during=delete)


@pytest.mark.parametrize("when", ["before", "later"])
def test_checkpoints_may_be_a_link_to_another_disk(run_dir, tmp_path, whole, when):
    disk = tmp_path / "large disk"
    if when == "before":
        disk.mkdir()
        run_dir.mkdir(parents=True)
        (run_dir / "checkpoints").symlink_to(disk)
    crash(run_dir)
    if when == "later":
        (run_dir / "checkpoints").rename(disk)
        (run_dir / "checkpoints").symlink_to(disk)
    assert finish(run_dir) == whole
    assert tracker.load(run_dir).best.path.resolve().parent == disk
    assert checkpoints.read(run_dir, "best")["model"]

    stranger = shutil.copytree(run_dir, tmp_path / "stranger", symlinks=True)
    with pytest.raises(LogError, match="links are not followed"):
        checkpoints.kept(stranger)
    with pytest.raises(LogError, match="a folder of its own"):
        tracker.start(stranger, resume=True, plugins=[])


def test_a_checkpoint_that_a_kill_left_unlisted_is_removed(run_dir):
    crash(run_dir)
    newest = run_dir / checkpoints.find(run_dir).path
    unlisted = shutil.copy(newest, newest.with_name("epoch=0003-step=00000012.pt"))
    copy = shutil.copy(newest, newest.with_stem(newest.stem + "-mine"))
    finish(run_dir)
    assert (unlisted.exists(), copy.exists()) == (False, True)


def test_without_locks_a_live_run_is_running_and_is_not_opened_twice(run_dir, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    tracker.start(run_dir, plugins=[]).finish(KeyboardInterrupt())
    (run_dir / "log/0001.jsonl").write_bytes(
        b"".join((run_dir / "log/0001.jsonl").read_bytes().splitlines(True)[:-1])
    )
    monkeypatch.setattr(fcntl, "flock", unsupported)
    first = RunLock(run_dir)
    assert tracker.load(run_dir).status == "running"
    with pytest.raises(ResumeError, match=f"open in process {os.getpid()}"):
        RunLock(run_dir, sleep=lambda _: first.write_heartbeat())
    heartbeat = run_dir / ".heartbeat"
    heartbeat.write_text(heartbeat.read_text().replace(f'"pid":{os.getpid()}', '"pid":4194305'))
    assert tracker.load(run_dir).status == "killed"
    tracker.start(run_dir, plugins=[]).finish()


@pytest.mark.parametrize("failures", [1, 7])
def test_a_stale_file_handle_loses_nothing(run_dir, monkeypatch, failures, caplog):
    left, write = [failures], os.write

    def stale(descriptor, data):
        if b'"step":3,' in data and left[0]:
            left[0] -= 1
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", stale)
    with tracker.start(run_dir, plugins=[]) as run:
        for value in range(1, 21):
            run.log(loss=value)
    assert (left, points(run_dir)) == ([0], {"loss": [(step, step) for step in range(1, 21)]})
    assert not caplog.text
