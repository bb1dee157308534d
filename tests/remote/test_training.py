"""Training at a URL: resuming on other machines, and stores that are slow, down or refusing."""

import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import fsspec
import pytest

import tracker
from benchmarks import vanish
from support import jobs, s3, tensorboard
from support.manual import blocks
from support.mlflow_server import mlflow_points, mlflow_runs
from support.processes import cli, exit_code, launch, python, wait_for
from tracker._delivery.follower import Follower
from tracker._log import liveness
from tracker._run.process import resources, slow_disk
from tracker.errors import LogError, ResumeError, TrackerError, UsageError
from tracker_plugins.mlflow import MlflowSink

EACH_EPOCH = ["checkpoint"]
_REFUSAL = (403, b"<Error><Code>InvalidAccessKeyId</Code><Message>no such key</Message></Error>")


def crash(url, step, **options):
    with pytest.raises(jobs.Crash):
        jobs.train(url, during=jobs.crash_at(step), **options)


def starts(run):
    return [event.step for event in tracker.load(run).events() if event.type == "start"]


def fetched(proxy):
    return [r.path for r in proxy.requests if r.method == "GET" and r.path.endswith(".pt")]


def stored_steps(url):
    try:
        return [each.step for each in tracker.checkpoints.kept(url)]
    except LogError:
        return []


def test_a_run_that_loses_its_disk_at_random_moments_equals_an_uninterrupted_one(endpoint):
    result = vanish.run(kills=5, seed=3, endpoint=endpoint)
    assert [name for name, held in result["checks"].items() if not held] == []
    assert result["steps resumed from"]


def test_sigterm_sends_the_last_checkpoint_first_and_another_machine_fetches_only_that(
    s3_url, proxy, new_machine, tmp_path
):
    older_is_on_its_way = tmp_path / "on its way"

    def hang_the_older(request):
        if request.method == "PUT" and "step%3D00000005" in request.path:
            older_is_on_its_way.touch()
            return "hang"
        return proxy.requests.append(request)

    proxy.rule = hang_the_older
    plugins = [{"checkpoint": {"keep_best": 0}}]
    options = {"plugins": plugins, "deadline": 15}  # the job waits it out for the older checkpoint
    job = launch(s3.on_machine, new_machine(), s3.preempted, s3_url, older_is_on_its_way, **options)
    assert exit_code(job) == 128 + signal.SIGTERM
    new_machine()
    assert (tracker.load(s3_url).status, stored_steps(s3_url)) == ("killed", [7])
    assert fetched(proxy) == []

    proxy.rule = proxy.requests.append
    weights = jobs.train(s3_url, plugins=[*plugins, "tensorboard"])
    assert weights == jobs.train(tmp_path / "whole", plugins=plugins)
    assert len(fetched(proxy)) == 1
    assert jobs.points(s3_url) == jobs.points(tmp_path / "whole")
    (local,) = Path(os.environ["TRACKER_CACHE"]).glob("mirrored/s3/*/runs/*")
    assert tensorboard.scalars(local) == tensorboard.logged_scalars(tmp_path / "whole")


def test_a_slow_store_gets_whole_checkpoints_in_order_and_the_disk_stays_bounded(s3_url, proxy):
    """Each upload lasts until the trainer has pruned its file, and several more."""
    saves, most_files = threading.Semaphore(0), []

    def outlast_three_saves(request):
        if request.method == "PUT" and request.path.endswith(".pt"):
            while saves.acquire(blocking=False):
                pass
            uploading.set()
            for _ in range(3):
                saves.acquire(timeout=60)
        proxy.requests.append(request)

    def during(run, where):
        if where == "step":
            most_files.append(len(list(run.dir.glob("checkpoints/*.pt"))))
            saves.release()
            if any(r.method == "DELETE" for r in proxy.requests):
                saves.release(1000)
                proxy.rule = proxy.requests.append
                raise jobs.Crash
            uploading.wait(60)

    uploading = threading.Event()
    proxy.rule = outlast_three_saves
    with pytest.raises(jobs.Crash):
        jobs.train(s3_url, epochs=10_000, during=during)
    assert max(most_files) <= 4, "the last, the best, and one of each that is about to be pruned"

    log, files = b"", set()
    for request in proxy.requests:
        name = request.path.rpartition("/")[2].replace("%3D", "=").encode()
        if request.method == "PUT" and "/log/" in request.path:
            log += request.body
        elif request.method == "PUT" and "/checkpoints/" in request.path:
            files.add(name)
        elif request.method == "PUT" and "/index/" in request.path:
            index = request.body
            listed = [part.partition(b'"')[0] for part in index.split(b'"checkpoints/')[1:]]
            assert all(each in files and each in log for each in listed)
        elif request.method == "DELETE":
            assert name not in index
    assert len(files) < len(most_files)
    assert "best" in tracker.checkpoints.find(s3_url, "best").roles


def test_a_store_that_goes_down_holds_no_training_and_sync_sends_the_rest(
    s3_url, proxy, new_machine, caplog
):
    def go_down(run, where):
        proxy.always = "hang"

    trainer = new_machine()
    weights = jobs.train(s3_url, during=go_down, deadline=0.5)
    assert f"tracker sync '{s3_url}'" in caplog.text

    proxy.always = None
    new_machine()
    assert tracker.load(s3_url).status != "finished"
    new_machine(trainer)
    done = cli("sync", s3_url)
    assert done.returncode == 0, done.stderr
    new_machine()
    assert tracker.load(s3_url).status == "finished"
    final = tracker.checkpoints.read(s3_url, "final")["model"]
    assert [value.tolist() for value in final.values()] == weights


def test_a_run_is_not_finished_at_the_url_before_its_weights_are_there(s3_url, proxy, new_machine):
    def refuse_weights(request):
        return _REFUSAL if request.method == "PUT" and "final" in request.path else None

    def wait_for_the_log(run, where):
        if where == "after":
            wait_for(lambda: 15 in stored_steps(s3_url))

    proxy.rule = refuse_weights
    jobs.train(s3_url, plugins=EACH_EPOCH, during=wait_for_the_log, deadline=1.5)
    assert tracker.load(s3_url).status == "killed"
    proxy.rule = None
    with pytest.raises(ResumeError, match=f"{s3_url} is finished"):
        tracker.start(s3_url)  # which sends the rest first
    assert tracker.load(s3_url).status == "finished"
    assert tracker.checkpoints.read(s3_url, "final")


@pytest.mark.parametrize("fault", ["no bucket", "wrong key", "down"])
def test_a_store_that_cannot_be_used_fails_at_start_and_is_not_taken_for_empty(
    s3_url, proxy, fault, monkeypatch
):
    monkeypatch.setitem(fsspec.config.conf, "s3", s3.NO_RETRIES)
    proxy.always = {"wrong key": _REFUSAL, "down": "down"}.get(fault)
    target = s3_url.replace("s3://", "s3://no-") if fault == "no bucket" else s3_url
    with pytest.raises(TrackerError, match="check the bucket's name, the endpoint and your cred"):
        tracker.start(target, plugins=[])
    with pytest.raises(TrackerError) as caught:
        tracker.load(target)
    assert isinstance(caught.value, LogError) == (fault == "no bucket")


def test_credentials_in_a_url_are_used_and_reach_no_file_or_message(s3_url, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with_login = s3_url.replace("://", f"://{s3.KEY}:{s3.SECRET}@")
    code = "import sys, tracker\nfor _ in 'ab':\n  tracker.start(sys.argv[1], plugins=[]).finish()"
    done = python(code, with_login)
    assert f"the run in {s3_url} is finished" in done.stderr
    assert tracker.load(with_login).status == "finished"
    paths = list(tmp_path.rglob("*"))
    written = [str(path).encode() for path in paths] + [
        p.read_bytes() for p in paths if p.is_file()
    ]
    assert b"sesame" not in b"".join([*written, done.stderr.encode()])


def test_a_live_run_is_refused_and_an_old_machine_that_wakes_up_damages_nothing(
    url, store, new_machine, tmp_path, monkeypatch
):
    output, go_on = tmp_path / "output", tmp_path / "go on"
    old_machine = new_machine()
    old = launch(s3.on_machine, old_machine, s3.held, url, go_on, host="other", log=output)
    try:
        new_machine()
        wait_for(lambda: 6 in stored_steps(url))
        assert tracker.load(url).status == "running"
        with pytest.raises(ResumeError, match=r"is open in process .* on other"):
            tracker.start(url)

        os.killpg(old.pid, signal.SIGSTOP)
        monkeypatch.setattr("tracker._delivery.takeover._SILENT_SECONDS", 0.3)
        crash(url, 8)
        before = jobs.points(url), {p: p.read_bytes() for p in store.glob("checkpoints/*/*/*")}
    finally:
        go_on.touch()
        os.killpg(old.pid, signal.SIGCONT)
    assert exit_code(old) == 0
    assert output.read_text().count("attempt 2 has taken it over") == 1
    assert "tracker sync" not in output.read_text()
    new_machine()
    assert jobs.points(url) == before[0]
    assert all(path.read_bytes() == data for path, data in before[1].items())

    # Back on the old machine, whose folder says that the run is finished, the URL wins.
    new_machine(old_machine)
    assert "taken it over" in cli("sync", url).stderr
    assert jobs.train(url) == jobs.train(tmp_path / "whole")
    assert starts(url) == [0, 6, 7]
    (aside,) = Path(old_machine["TRACKER_CACHE"], "replaced").iterdir()
    assert tracker.load(aside).status == "finished"


def test_a_warm_cache_goes_on_whether_it_is_ahead_or_behind(
    url, new_machine, tmp_path, caplog, monkeypatch
):
    first = new_machine()
    with monkeypatch.context() as nothing_is_sent:
        nothing_is_sent.setattr(Follower, "revive", lambda self: None)
        crash(url, 4)
    assert stored_steps(url) == []
    crash(url, 7)
    new_machine()
    crash(url, 10)
    new_machine(first)
    assert jobs.train(url) == jobs.train(tmp_path / "whole")
    assert starts(url) == [0, 3, 6, 9]
    assert jobs.points(url) == jobs.points(tmp_path / "whole")
    assert "the URL wins" not in caplog.text


def test_checkpoints_that_are_only_at_the_url_count_and_a_damaged_one_is_passed_over(
    url, store, new_machine, caplog
):
    plugins = [{"checkpoint": {"every_steps": 2, "keep_periodic": 3, "watch": "lr", "mode": "max"}}]
    crash(url, 13, plugins=plugins)
    best = tracker.checkpoints.find(url, "best")
    assert set(stored_steps(url)) == {best.step, 8, 10, 12}
    next(store.glob("checkpoints/*/*/*step=00000012*")).write_bytes(b"damaged")

    def during(run, where):
        if where == "after":
            assert not (run.dir / best.path).exists()
            assert tracker.load(run.dir).best.step == best.step
            run.load_best()
            assert (run.dir / best.path).exists()

    new_machine()
    jobs.train(url, plugins=plugins, during=during)
    assert "looking for an earlier checkpoint" in caplog.text
    assert starts(url) == [0, 10]
    assert 8 not in stored_steps(url)
    assert not list(store.glob("checkpoints/*/*/*step=00000008*"))


def test_a_cache_that_is_deleted_under_a_live_run_deletes_nothing_at_the_url(url):
    def during(run, where):
        if (run.step, where) == (7, "step"):
            wait_for(lambda: 5 in stored_steps(url))
            shutil.rmtree(run.dir / "checkpoints")
            raise jobs.Crash

    with pytest.raises(jobs.Crash):
        jobs.train(url, plugins=EACH_EPOCH, during=during)
    assert tracker.checkpoints.read(url)["model"]


def test_mlflow_keeps_one_run_although_it_got_points_that_the_url_never_did(
    url, mlflow_uri, new_machine, monkeypatch
):
    def sinks():
        return [*jobs.EVERY_STEP, MlflowSink(MlflowSink.Options(uri=mlflow_uri))]

    crash(url, 4, plugins=sinks(), deadline=120)
    with monkeypatch.context() as machine_vanishes:
        machine_vanishes.setattr(Follower, "revive", lambda self: None)
        crash(url, 9, plugins=sinks(), deadline=120)
    new_machine()
    assert tracker.load(url).step == 4
    monkeypatch.setattr("tracker._delivery.takeover._SILENT_SECONDS", 0)
    jobs.train(url, plugins=sinks(), deadline=120)
    assert len(mlflow_runs(mlflow_uri, tracker.load(url).dir)) == 1
    assert mlflow_points(mlflow_uri, tracker.load(url).dir) == jobs.points(url)


def test_a_plain_folder_that_turns_slow_gets_one_warning(run_dir, url, monkeypatch, caplog):
    writes, write = [], liveness.write_atomically

    def slow_write(path, data):
        threading.Event().wait(0.02)
        writes.append(path.parent)
        write(path, data)

    monkeypatch.setattr(liveness, "write_atomically", slow_write)
    monkeypatch.setattr(resources, "HEARTBEAT_SECONDS", 0)
    monkeypatch.setattr(resources, "_TICK_SECONDS", 0.001)
    monkeypatch.setattr(slow_disk, "_SLOW_SECONDS", 0.01)
    for where in (run_dir, url):
        with tracker.start(where, plugins=[]) as run:
            wait_for(lambda: writes.count(run.dir) > 8)
    (warning,) = caplog.messages
    assert f"writes to {run_dir} have turned slow" in warning
    assert "file://" in warning


def test_a_write_that_hangs_is_reported_before_it_returns(run_dir, monkeypatch, caplog):
    monkeypatch.setattr(slow_disk, "_HUNG_SECONDS", 0.01)
    slow_disk.SlowDiskWatch(run_dir).time(lambda: wait_for(lambda: caplog.messages))
    assert len(caplog.messages) == 1


def test_urls_that_cannot_hold_a_run_are_explained(store, url, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    for given, advice in {
        Path("gs://bucket/a"): r"pip install 'tracker-bus\[gcs\]'",
        "nope://bucket/a": "knows no nope://",
        "memory://a": "cannot hold a run",
        "simplecache::s3://bucket/a": "cannot hold a run",
        "s3://": "names no place",
        "s3://bucket/../a": r"has '\.\.' in it",
    }.items():
        with pytest.raises(UsageError, match=advice):
            tracker.start(given)
    tracker.start(store, plugins=[]).finish()
    for call in (tracker.start, tracker.load):
        with pytest.raises(TrackerError, match="holds a plain run folder"):
            call(url)
    tracker.start(f"{url} 2", plugins=[], deadline=0).finish()
    with pytest.raises(UsageError, match="give file://"):
        tracker.start(f"{store} 2")


def test_a_plain_folder_needs_no_fsspec(run_dir):
    code = (
        "import sys, tracker\ntracker.start(sys.argv[1], plugins=[]).finish()\n"
        "tracker.load(sys.argv[1]).names\nprint('fsspec' in sys.modules)"
    )
    assert python(code, run_dir).stdout == "False\n"


def test_the_manuals_example_runs(endpoint, capsys):
    (example,) = blocks("docs/storage.md", "python")
    exec(example.replace("s3://bucket/", f"s3://{s3.new_bucket(endpoint)}/"), {})
    assert capsys.readouterr().out.endswith("finished\n")
