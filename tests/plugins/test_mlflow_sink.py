"""The MLflow sink's hooks, called by hand, against a real server."""

import json
import math
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from support.handmade import EPOCH, HandmadeRun, insist
from support.mlflow_server import client, mlflow_points, mlflow_runs
from support.ports import free_port
from support.proxy import FaultProxy
from tracker import events
from tracker.errors import TrackerError, UsageError
from tracker.plugin import Retry
from tracker_plugins.mlflow import MlflowSink, _names

NOTE = "mlflow.note.content"


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):  # the sink configures MLflow through it
        yield


@pytest.fixture
def run(run_dir):
    return HandmadeRun(run_dir)


@pytest.fixture
def proxy(mlflow_uri):
    with FaultProxy(mlflow_uri) as proxy:
        yield proxy


def opened(run, uri, state=None, **options):
    sink = MlflowSink(MlflowSink.Options(uri=uri, **options))
    if state is not None:
        sink.load_state_dict(json.loads(json.dumps(state)))
    sink.on_open(run.context(from_start=state is None))
    return sink


def feed(sink, batch):
    insist(sink.on_events, batch)
    insist(sink.on_flush)
    return sink


def replay(run, uri, **options):
    return feed(opened(run, uri, **options), run.events())


def only(uri, run):
    (found,) = mlflow_runs(uri, run.dir)
    return found


def line(steps, base):
    return [(step, float(base + step)) for step in steps]


def files(uri, run, tmp_path):
    (folder := tmp_path / "downloaded").mkdir()
    client(uri).download_artifacts(only(uri, run).info.run_id, "", str(folder))
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def with_media(run):
    (run.dir / "media").mkdir()
    Image.new("RGB", (3, 2), "red").save(run.dir / "media/abc.png")
    (run.dir / "media/def").write_bytes(b"a,b\n")
    return run.add(
        events.Image(step=2, name="input/first", path="media/abc.png", width=3, height=2),
        events.Text(step=3, name="sample", text="é <b>"),
        events.Artifact(name="tables/final scores.csv", path="media/def", size=4),
    )


def test_a_whole_run_arrives_once_with_its_own_times(run, mlflow_uri, tmp_path, capsys):
    with_media(run).add(
        events.Config(values={"lr": 0.001, "model": {"depth": 3, "act": "relu"}, "seed": None}),
        events.Tags(tags={"baseline": "", "team": "vision"}),
        events.Note(text="first"),
        events.Note(text="second"),
        events.SystemSample(step=1, values={"cpu": 50.0}),
        events.Metrics(step=-1, values={"zero": 0.0, "nan": math.nan, "inf": -math.inf}),
        events.Unknown(type="acme.confusion"),
    )
    run.log(range(1, 601), loss=10, rate=20).end("failed", reason="oops", traceback="Traceback")
    for _ in range(2):
        replay(run, mlflow_uri, experiment="whole runs")

    held, points = only(mlflow_uri, run), mlflow_points(mlflow_uri, run.dir, system=True)
    ((_, nan),) = points.pop("nan")
    assert math.isnan(nan)
    assert points == {
        "loss": line(range(1, 601), 10),
        "rate": line(range(1, 601), 20),
        "system/cpu": [(1, 50.0)],
        "zero": [(-1, 0.0)],
        "inf": [(-1, -sys.float_info.max)],
    }
    store = client(mlflow_uri)
    assert store.get_metric_history(held.info.run_id, "loss")[0].timestamp == (EPOCH + 11) * 1000
    assert store.get_experiment(held.info.experiment_id).name == "whole runs"
    assert (held.info.run_name, held.info.status) == ("première run", "FAILED")
    assert (held.info.start_time, held.info.end_time) == (EPOCH * 1000, (EPOCH + 611) * 1000)
    assert held.data.params == {
        "lr": "0.001",
        "model.depth": "3",
        "model.act": "relu",
        "seed": "None",
    }
    tags = {"baseline": "", "team": "vision", NOTE: "first\n\nsecond", "tracker.reason": "oops"}
    assert tags.items() <= held.data.tags.items()
    stored, picture = files(mlflow_uri, run, tmp_path), "images/input~first+step+2+timestamp+"
    assert stored.pop(f"{picture}1700000001000+abc+compressed.webp").startswith(b"RIFF")
    assert stored == {
        f"{picture}1700000001000+abc.png": (run.dir / "media/abc.png").read_bytes(),
        "text/sample/3.txt": "é <b>".encode(),
        "tables/final scores.csv": b"a,b\n",
        "tracker/traceback.txt": b"Traceback",
    }
    assert capsys.readouterr().out == ""


def test_requests_are_full_and_a_second_replay_sends_no_point(run, proxy):
    sizes = []
    proxy.rule = lambda request: sizes.append(request.body.count(b'"timestamp"'))
    history = run.log(range(2100), loss=0).end().events()
    for expected in ([1000, 1000, 100], []):
        sizes.clear()
        sink = opened(run, proxy.uri)
        for first in range(0, len(history), 700):
            sink.on_events(history[first : first + 700])
        sink.on_flush()
        assert [size for size in sizes if size] == expected


def test_a_request_holds_as_few_names_as_it_can(run, proxy):
    bodies = []
    proxy.rule = lambda request: bodies.append(request.body)
    replay(run.log(range(600), a=0, b=0), proxy.uri)
    batches = [json.loads(body)["metrics"] for body in bodies if b'"timestamp"' in body]
    assert [[point["key"] for point in batch] for batch in batches] == [
        ["a"] * 600 + ["b"] * 400,
        ["b"] * 200,
    ]


def test_any_name_and_any_length_is_taken(run, mlflow_uri, tmp_path, caplog):
    odd = ["acc@1", "acc#1", "acc_1", "a//b", "a/", "/a", "..a", "", "a\nb", "x" * 300, "x" * 301]
    config = {**dict.fromkeys(odd, 1), "a": "v" * 7000 + "1", "b": "v" * 7000 + "2"}
    run.add(
        events.Config(values=config | {f"key{n}": n for n in range(250)}),
        events.Tags(tags=dict.fromkeys([*odd, "tracker.run_id"], "t" * 9000)),
        events.Metrics(step=1, values={name: float(n) for n, name in enumerate(odd)}),
        *(events.Text(name=name, text=name) for name in [*odd, "../up", "50%20?#", "é" * 200]),
    )
    replay(run, mlflow_uri)
    held = only(mlflow_uri, run).data
    assert {_names.name_for(key, held.tags): value for key, value in held.metrics.items()} == {
        name: n for n, name in enumerate(odd)
    }
    assert held.metrics["acc_1"] == 2
    assert len(held.params) == len(odd) + 252
    assert held.params["a"] != held.params["b"]
    stored = files(mlflow_uri, run, tmp_path)
    assert json.loads(stored.pop("tracker/config.json"))["b"] == config["b"]
    assert len(set(stored.values())) == len(odd) + 3
    assert "tracker:" not in caplog.text


@given(st.text() | st.text("a./_ @", max_size=6))
@example("é" * 251)
def test_mlflows_own_check_takes_every_key(name):
    from mlflow.utils.validation import _validate_metric, _validate_param

    key = _names.key_for(name)
    _validate_metric(key, 1.0, 1, 1)
    _validate_param(key, "")
    assert key == name or _names.key_for(key) != key, "a name that looks mapped must not collide"


def test_a_resume_reopens_the_run_and_may_change_the_config(run, mlflow_uri, caplog):
    run.add(events.Config(values={"lr": 1, "same": 2})).end("killed", reason="SIGTERM")
    state, seen = replay(run, mlflow_uri).state_dict(), len(run.events())
    first = only(mlflow_uri, run).info
    assert first.status == "KILLED"

    run.start().add(events.Config(values={"lr": 1.0, "same": 2, "new": 3})).log([1], loss=0)
    sink = feed(opened(run, mlflow_uri, state), run.events()[seen:])
    held = only(mlflow_uri, run)
    assert (held.info.run_id, held.info.status) == (first.run_id, "RUNNING")
    assert held.data.params == {"lr": "1", "same": "2", "new": "3"}
    assert (held.data.tags["tracker.config.lr"], held.data.tags["tracker.reason"]) == ("1.0", "")

    feed(sink, run.add(events.Config(values={"lr": 1})).end().events()[-2:])
    held = only(mlflow_uri, run)
    assert (held.info.status, held.info.end_time) == ("FINISHED", run.time * 1000)
    assert held.data.tags["tracker.config.lr"] == "1"
    assert "tracker:" not in caplog.text


def rewound(run):
    return run.start(step=3, from_step=3).log([4, 5], loss=100).end()


AFTER_REWIND = {"loss": line([1, 2, 3], 0) + line([4, 5], 100)}


@pytest.mark.parametrize("has_cursor", [True, False])
def test_a_rewind_replaces_the_run_and_keeps_what_users_wrote(run, mlflow_uri, has_cursor):
    run.add(events.Tags(tags={"stage": "draft"}), events.Note(text="logged"))
    sink = replay(run.log(range(1, 7), loss=0), mlflow_uri)
    old, store = only(mlflow_uri, run).info.run_id, client(mlflow_uri)
    edits = {"stage": "edited", "added": "in the UI", NOTE: "logged, and edited"}
    for key, value in edits.items():
        store.set_tag(old, key, value)
    store.update_run(old, name="renamed")

    rewound(run).add(events.Note(text="later"))
    if has_cursor:
        assert sink.on_reset() and sink.on_reset()
        feed(sink, run.events())
    replay(run, mlflow_uri)

    new, (gone,) = only(mlflow_uri, run), mlflow_runs(mlflow_uri, run.dir, deleted=True)
    assert mlflow_points(mlflow_uri, run.dir) == AFTER_REWIND
    assert (edits | {NOTE: "logged, and edited\n\nlater"}).items() <= new.data.tags.items()
    assert (new.info.run_name, new.info.start_time) == ("renamed", EPOCH * 1000)
    assert (gone.info.run_id, gone.data.tags["tracker.replaced_by"]) == (old, new.info.run_id)

    store.restore_run(old)
    replay(run, mlflow_uri)
    assert len(mlflow_runs(mlflow_uri, run.dir)) == 2


def test_a_name_that_is_superseded_within_an_attempt_is_noticed_without_a_cursor(run, mlflow_uri):
    replay(run.log([1, 2], a=0, b=0).start(supersedes=True), mlflow_uri)
    run.add(events.Supersede(step=2, of="metrics", names=["b"])).log([2], b=100)
    replay(run, mlflow_uri)
    assert mlflow_points(mlflow_uri, run.dir) == {"a": line([1, 2], 0), "b": [(1, 1), (2, 102)]}


def test_the_run_goes_on_if_the_abandoned_points_never_arrived(run, proxy, mlflow_uri):
    sink = replay(run.log([1, 2, 3], loss=0), proxy.uri)
    first, proxy.always = only(mlflow_uri, run).info.run_id, "down"
    sink.on_events(run.log([4, 5, 6], loss=0).events()[-3:])
    with pytest.raises(Retry):
        sink.on_flush()
    proxy.always = None
    sink.on_reset()
    feed(sink, rewound(run).events())
    assert only(mlflow_uri, run).info.run_id == first
    assert mlflow_points(mlflow_uri, run.dir) == AFTER_REWIND


@pytest.mark.parametrize("has_cursor", [True, False])
def test_keep_holds_on_to_the_id_and_both_values(run, mlflow_uri, has_cursor):
    sink = replay(run.log(range(1, 5), loss=0), mlflow_uri, on_rewind="keep")
    first = only(mlflow_uri, run).info.run_id
    if has_cursor:
        assert sink.on_reset() is False
        feed(sink, rewound(run).events()[-4:])
    else:
        replay(rewound(run), mlflow_uri, on_rewind="keep")
    assert only(mlflow_uri, run).info.run_id == first
    assert mlflow_points(mlflow_uri, run.dir) == {"loss": sorted([*AFTER_REWIND["loss"], (4, 4)])}
    replay(run, mlflow_uri)
    assert mlflow_points(mlflow_uri, run.dir) == AFTER_REWIND


@pytest.mark.parametrize("fatal_write", range(6))
def test_a_crash_after_any_write_of_a_replacement_is_made_good(run, proxy, mlflow_uri, fatal_write):
    replay(run.add(events.Note(text="one")).log(range(1, 7), loss=0), mlflow_uri)
    writes = iter([None] * fatal_write + ["drop"])
    proxy.rule = lambda r: None if r.method == "GET" or "search" in r.path else next(writes)
    sink = opened(rewound(run), proxy.uri)
    sink.on_events(run.events())
    with pytest.raises(Retry):
        sink.on_flush()
    replay(run, mlflow_uri)
    assert mlflow_points(mlflow_uri, run.dir) == AFTER_REWIND
    assert len(mlflow_runs(mlflow_uri, run.dir, deleted=True)) == 1
    assert only(mlflow_uri, run).data.tags[NOTE] == "one"


@pytest.mark.parametrize("seed", range(2))
def test_lost_replies_and_refusals_to_serve_change_nothing(run, mlflow_uri, seed, tmp_path, caplog):
    with_media(run)
    for first in range(0, 40, 10):
        run.add(events.Note(text=str(first))).log(range(first, first + 10), loss=0)
    history, chances = run.end().events(), {"drop": 0.2, "down": 0.05, 429: 0.05, 503: 0.05}
    with FaultProxy(mlflow_uri, chances=chances, seed=seed) as proxy:
        sink = opened(run, proxy.uri, experiment=f"stormy {seed}")
        for first in range(0, len(history), 9):
            feed(sink, history[first : first + 9])
    assert proxy.counts["drop"] > 3
    assert mlflow_points(mlflow_uri, run.dir) == {"loss": line(range(40), 0)}
    held = only(mlflow_uri, run)
    assert (held.info.status, held.data.tags[NOTE]) == ("FINISHED", "0\n\n10\n\n20\n\n30")
    assert len(files(mlflow_uri, run, tmp_path)) == 4
    assert "tracker:" not in caplog.text


def federated_rounds(run, rounds, base):
    costs = events.Costs(seconds=4, compute_seconds=2, bytes_up=100)
    for step in rounds:
        values = {"loss": base + step}
        run.add(events.ClientResult(step=step, client="a'", examples=5, values=values, costs=costs))
        if step == 2:
            run.add(events.ClientFailure(step=2, client="b", kind="no_answer", message="silent"))
        else:
            run.add(events.ClientResult(step=step, client="b", examples=7))
        run.add(
            events.RoundEnd(step=step, clients=2, failed=0, examples=12, costs=costs, total=costs)
        )
    return run


def test_each_client_has_a_child_run_that_follows_its_parent(run, mlflow_uri):
    store = client(mlflow_uri)

    def children():
        found = store.search_runs([store.get_experiment_by_name("federated").experiment_id])
        found = [one for one in found if "tracker.run_id" not in one.data.tags]
        parent = only(mlflow_uri, run).info.run_id
        assert [one.data.tags["mlflow.parentRunId"] for one in found] == [parent] * 2
        return {one.info.run_name: one for one in found}

    def curve(child, key):
        return [(m.step, m.value) for m in store.get_metric_history(child.info.run_id, key)]

    def lose_every_creation(request):
        return "drop" if "runs/create" in request.path else None

    with FaultProxy(mlflow_uri, rule=lose_every_creation, chances={"drop": 0.15}) as proxy:
        sink = replay(federated_rounds(run, [1, 2, 3], 0), proxy.uri, experiment="federated")
        assert {child.info.status for child in children().values()} == {"RUNNING"}
        sink.on_reset()
        feed(sink, federated_rounds(run.start(from_step=2), [3], 100).events())
    # A later process that sees only the end must still close them.
    feed(opened(run, mlflow_uri, sink.state_dict()), run.end().events()[-1:])
    ends = {(child.info.status, child.info.end_time) for child in children().values()}
    assert ends == {("FINISHED", run.time * 1000)}
    replay(run, mlflow_uri)

    a, b = children()["a'"], children()["b"]
    assert curve(a, "loss") == [(1, 1), (2, 2), (3, 103)]
    assert (a.data.metrics["round/compute_seconds"], a.data.metrics["round/examples"]) == (2, 5)
    assert curve(b, "round/failed") == [(1, 0), (2, 1), (3, 0)]
    assert b.data.tags["tracker.failure"] == "round 2: no_answer: silent"
    assert mlflow_points(mlflow_uri, run.dir)["round/bytes_up"] == [(1, 100), (2, 100), (3, 100)]


def test_an_outage_of_any_length_skips_no_file(run, proxy, mlflow_uri, tmp_path):
    outage = iter(["down", 503] * 10)
    proxy.rule = lambda request: next(outage, None) if "scores" in request.path else None
    replay(with_media(run), proxy.uri)
    assert "tables/final scores.csv" in files(mlflow_uri, run, tmp_path)


def test_a_run_whose_creation_was_carried_out_late_is_removed(run, mlflow_uri):
    sink = replay(run.log([1], loss=0), mlflow_uri)
    first = only(mlflow_uri, run).info
    client(mlflow_uri).create_run(first.experiment_id, tags={"tracker.run_id": run.id})
    feed(sink, run.end().events()[-1:])
    assert only(mlflow_uri, run).info.run_id == first.run_id


def test_what_is_refused_for_good_is_reported_and_the_rest_arrives(run, proxy, mlflow_uri, caplog):
    with_media(run).add(
        events.Config(values={"poison": 1, "fine": 2}),
        events.Tags(tags={"poisoned": "", "good": ""}),
        events.Artifact(name="missing", path="media/missing", size=1),
        events.Artifact(name="outside", path="../../secret", size=1),
        events.Metrics(step=-(2**64), values={"loss": 0.0}),
    )
    run.log(range(300), loss=0, poisonous=0).end()

    def rule(request):
        if "scores" in request.path:
            return 500
        refused = b'"key": "poison' in request.body or b'"step": 7\n' in request.body
        return 400 if refused or b'"step": 7}' in request.body else None

    proxy.rule = rule
    replay(run, proxy.uri)
    held = only(mlflow_uri, run)
    assert mlflow_points(mlflow_uri, run.dir) == {"loss": line(sorted({*range(300)} - {7}), 0)}
    assert (held.info.status, held.data.params) == ("FINISHED", {"fine": "2"})
    assert {"good", "tracker.refused"} <= held.data.tags.keys()
    skipped = ["'poison'", "'poisoned'", "'poisonous'", "'loss'", "scores", "missing", "outside"]
    assert caplog.text.count("tracker: mlflow: skipped") == len(skipped) + 1
    assert all(name in caplog.text for name in [*skipped, str(2**64)])
    assert proxy.counts.total() < 100

    replay(run, mlflow_uri)
    assert mlflow_points(mlflow_uri, run.dir)["poisonous"] == line(range(300), 0)


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        (401, TrackerError, "MLFLOW_TRACKING_TOKEN"),
        (403, TrackerError, "denied access"),
        (404, TrackerError, "no MLflow server"),
        (429, Retry, "429"),
        (500, Retry, "500"),
        ((401, b'{"message": "token expired"}'), TrackerError, "token expired.*TRACKING_TOKEN"),
        ((403, b'{"error_code": "Forbidden"}'), TrackerError, "denied access"),
        ((404, b'{"detail": "Not Found"}'), TrackerError, "no MLflow server"),
        ((503, b'{"message": "error code 401"}'), Retry, r"not available \(status 503"),
        ((200, b"<html>Sign in</html>"), TrackerError, "web page.*MLFLOW_TRACKING_TOKEN"),
        ("hang", Retry, "timed out"),
        ("down", Retry, "does not answer"),
    ],
)
def test_errors_are_sorted_and_show_no_credentials(run, proxy, fault, error, words):
    proxy.always = fault
    os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "1"
    sink = opened(run, proxy.uri.replace("//", "//ada:hunter2@"))
    sink.on_events(run.events())
    assert not proxy.counts
    with pytest.raises(error, match=words) as caught:
        sink.on_flush()
    assert proxy.counts.total() == 1
    assert "hunter2" not in str(caught.value)


def test_a_batch_that_is_too_large_for_a_gateway_is_halved(run, proxy, mlflow_uri, caplog):
    too_large = (413, b'{"message": "Request size limit exceeded"}')
    proxy.rule = lambda request: too_large if request.body.count(b'"timestamp"') > 100 else None
    replay(run.log(range(300), loss=0).end(), proxy.uri)
    assert proxy.counts[too_large] == 3
    assert mlflow_points(mlflow_uri, run.dir) == {"loss": line(range(300), 0)}
    assert only(mlflow_uri, run).info.status == "FINISHED"
    assert "tracker:" not in caplog.text


def test_an_outage_just_after_a_refusal_is_not_taken_for_another_refusal(run, proxy):
    def rule(request):
        if b'"timestamp"' in request.body:
            return 400
        return "down" if proxy.counts[400] else None

    proxy.rule = rule
    sink = opened(run.log([1], loss=0), proxy.uri)
    sink.on_events(run.events())
    with pytest.raises(Retry, match="does not answer"):
        sink.on_flush()


def test_a_database_that_is_down_is_tried_again_and_an_older_one_is_left_alone(run, tmp_path):
    # With a query, the URI is opened like that of a database server.
    (database := tmp_path / "team.db").mkdir()
    sink = opened(run, f"sqlite:///{database}?timeout=5")
    sink.on_events(run.events())
    with pytest.raises(Retry, match="does not answer: unable to open"):
        sink.on_flush()

    database.rmdir()
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript(
            "CREATE TABLE alembic_version AS SELECT '451aebb31d03' AS version_num"
        )
    before = database.read_bytes()
    with pytest.raises(TrackerError, match="another version of MLflow"):
        sink.on_flush()
    assert database.read_bytes() == before

    database.unlink()
    sink.on_flush()
    replay(run.log([1], loss=0), f"sqlite:///{database}?timeout=5")
    assert mlflow_points(database, run.dir) == {"loss": [(1, 1.0)]}


def test_a_retry_says_whether_the_call_got_anywhere(run, proxy):
    proxy.rule = lambda request: 503 if b'"step": 1500' in request.body else None
    sink = opened(run.log(range(2000), loss=0), proxy.uri)
    sink.on_events(run.events())
    for progressed in (True, False):
        with pytest.raises(Retry) as caught:
            sink.on_flush()
        assert caught.value.progressed is progressed


def test_a_closed_port_is_tried_again_later(run):
    sink = opened(run, f"http://127.0.0.1:{free_port()}")
    sink.on_events(run.events())
    with pytest.raises(Retry, match="Connection refused"):
        sink.on_flush()


def test_a_deleted_run_stays_deleted_until_it_is_replayed(run, mlflow_uri):
    sink = replay(run.log([1], loss=0), mlflow_uri)
    state = sink.state_dict()
    client(mlflow_uri).delete_run(only(mlflow_uri, run).info.run_id)
    for same_or_next in (sink, opened(run.log([2], loss=0), mlflow_uri, state)):
        with pytest.raises(TrackerError, match=r"was deleted .* 'tracker replay'"):
            feed(same_or_next, run.events()[-1:])
    replay(run, mlflow_uri)
    assert mlflow_points(mlflow_uri, run.dir) == {"loss": line([1, 2], 0)}


def test_a_deleted_experiment_is_named(run, mlflow_uri):
    client(mlflow_uri).delete_experiment(client(mlflow_uri).create_experiment("thrown away"))
    with pytest.raises(TrackerError, match="'thrown away' is deleted"):
        replay(run, mlflow_uri, experiment="thrown away")


def test_a_run_is_found_in_its_experiment_without_being_told(run, mlflow_uri):
    os.environ["MLFLOW_EXPERIMENT_NAME"] = "from the environment"
    replay(run, mlflow_uri, run_name="chosen")
    del os.environ["MLFLOW_EXPERIMENT_NAME"]
    replay(run, mlflow_uri)
    held = only(mlflow_uri, run).info
    assert client(mlflow_uri).get_experiment(held.experiment_id).name == "from the environment"
    assert held.run_name == "chosen"


def test_an_outdated_copy_of_the_folder_changes_nothing(run, mlflow_uri, tmp_path):
    shutil.copytree(run.log(range(1, 7), loss=0).dir, tmp_path / "copy")
    replay(rewound(run), mlflow_uri)
    run.dir = tmp_path / "copy"
    with pytest.raises(TrackerError, match="later history"):
        replay(run, mlflow_uri)
    assert mlflow_points(mlflow_uri, run.dir) == AFTER_REWIND


@pytest.mark.parametrize("damage", [{"tally": "x"}, {"mlflow_id": "0" * 32}, "another's id"])
def test_the_state_in_the_folder_is_not_trusted(run, mlflow_uri, damage):
    store = client(mlflow_uri)
    other = store.create_run("0").info.run_id
    state = replay(run.log([1, 2], loss=0), mlflow_uri).state_dict()
    state |= damage if isinstance(damage, dict) else {"mlflow_id": other}
    feed(opened(run, mlflow_uri, state), run.log([3], loss=0).events()[-1:])
    replay(run, mlflow_uri)
    assert mlflow_points(mlflow_uri, run.dir) == {"loss": line([1, 2, 3], 0)}
    assert not mlflow_runs(mlflow_uri, run.dir, deleted=True)
    assert store.get_run(other).data.metrics == {}


def test_the_embedded_store_lies_beside_the_runs(tmp_path, monkeypatch, caplog):
    (cwd := tmp_path / "cwd").mkdir()
    monkeypatch.chdir(cwd)
    home = tmp_path / "mes données 100%20 ?#"
    run, other = (with_media(HandmadeRun(home / name)).log([1, 2], loss=0) for name in "ab")
    state = replay(run, None).state_dict()
    replay(other, None, experiment="named")
    for one in (run, other):
        assert mlflow_points(home / "mlflow.db", one.dir) == {"loss": line([1, 2], 0)}
    assert len(list(home.glob("mlflow-artifacts/**/final scores.csv"))) == 2
    assert sorted(os.listdir(home)) == ["a", "b", "mlflow-artifacts", "mlflow.db"]
    assert sorted(os.listdir(tmp_path)) == ["cwd", home.name] and not os.listdir(cwd)
    assert "tracker:" not in caplog.text

    # The store of a moved folder still names the old place for artifacts.
    moved = Path(shutil.move(home, tmp_path / "moved"))
    run.dir = moved / "a"
    replay(run, None)
    assert "outside its own folder" in caplog.text and not home.exists()

    # A run that is moved alone has a cursor, but finds a store that has none of it.
    alone = HandmadeRun(tmp_path / "elsewhere" / "a")
    alone.id, alone.time = run.id, run.time
    shutil.copytree(run.dir, alone.dir, dirs_exist_ok=True)
    feed(opened(alone, None, state), alone.log([3], loss=0).events()[-1:])
    points = mlflow_points(tmp_path / "elsewhere/mlflow.db", alone.dir)
    assert points == {"loss": line([1, 2, 3], 0)}


@pytest.mark.parametrize(
    ("uri", "destination"),
    [
        (None, ""),
        (" https://ada:hunter2@host:8443/mlflow/\n", "https://host:8443/mlflow"),
        ("postgresql+psycopg2://ada:hun/ter2@db/x?password=hunter2", "postgresql+psycopg2://db/x"),
        ("sqlite:///sub/../my.db", "sqlite:///{cwd}/my.db"),
        ("databricks", "databricks"),
    ],
)
def test_the_destination_has_no_credentials(uri, destination):
    os.environ["MLFLOW_EXPERIMENT_NAME"] = "/Shared/project"
    assert MlflowSink(MlflowSink.Options(uri=uri)).destination == destination.format(cwd=Path.cwd())
    os.environ["MLFLOW_TRACKING_URI"] = uri or ""
    assert MlflowSink(MlflowSink.Options()).destination == destination.format(cwd=Path.cwd())


@pytest.mark.parametrize(
    "uri",
    ["localhost:5000", "htp://ada:hunter2@host", "http://", "http://h:x", "mlruns", "file:///x"],
)
def test_a_bad_uri_fails_at_once(uri):
    with pytest.raises(UsageError, match="give http://HOST:PORT") as caught:
        MlflowSink(MlflowSink.Options(uri=uri))
    assert "hunter2" not in str(caught.value)


def test_the_experiment_is_the_runs_folder_or_the_id_in_the_environment(run, mlflow_uri, tmp_path):
    store = client(mlflow_uri)
    replay(run, mlflow_uri)
    assert store.get_experiment(only(mlflow_uri, run).info.experiment_id).name == "runs"

    other = HandmadeRun(tmp_path / "other")
    os.environ["MLFLOW_EXPERIMENT_ID"] = "987654321"
    with pytest.raises(TrackerError, match="no experiment with the id"):
        replay(other, mlflow_uri)
    os.environ["MLFLOW_EXPERIMENT_ID"] = wanted = store.create_experiment(str(tmp_path))
    replay(other, mlflow_uri)
    assert only(mlflow_uri, other).info.experiment_id == wanted


@pytest.mark.parametrize("experiment", [None, "relative"])
def test_databricks_is_refused_at_once_without_an_absolute_experiment(experiment):
    with pytest.raises(UsageError, match="absolute path"):
        MlflowSink(MlflowSink.Options(uri="databricks", experiment=experiment))
