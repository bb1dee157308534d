"""``tracker import``, on files from the real writers and from a real MLflow server."""

import hashlib
import math
import os
import shlex
import shutil
import sqlite3
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import tracker
from support import tensorboard
from support.handmade import EPOCH, HandmadeRun
from support.manual import blocks
from support.mlflow_server import client
from support.postgres import postgres_server
from support.proxy import FaultProxy
from tracker import events
from tracker._cli.import_ import command
from tracker._record.summary import summarise
from tracker.errors import TrackerError
from tracker_plugins.mlflow import MlflowSink


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):  # MLflow is configured through it
        yield


@pytest.fixture
def into(tmp_path):
    return tmp_path / "runs importés"


@pytest.fixture
def bring(into):
    def bring(*arguments, status=0):
        arguments = [*map(str, arguments), "--into", str(into)]
        result = CliRunner().invoke(command, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return bring


@pytest.fixture(params=["torch.utils.tensorboard", "tensorboardX"])
def writer(request):
    return pytest.importorskip(request.param).SummaryWriter


def points(folder):
    record = tracker.load(folder)
    series = (record.metric(name) for name in record.names)
    return {one.name: list(zip(one.steps, one.values, strict=True)) for one in series}


def of_type(folder, kind):
    return [event for event in tracker.load(folder).events() if event.type == kind]


def contents(folder):
    return {p: hashlib.sha256(p.read_bytes()).digest() for p in folder.rglob("*") if p.is_file()}


def write_curve(writer, folder, steps, base=0, tag="loss", **options):
    with writer(str(folder), **options) as out:
        for step in steps:
            out.add_scalar(tag, base + step, step, walltime=EPOCH + step)


def test_every_kind_of_summary_comes_over(writer, tmp_path, into, bring, caplog):
    logs = tmp_path / "logs"
    with writer(str(logs)) as out:
        for step, value in enumerate([0.5, 0.0, math.inf]):
            out.add_scalar("train/loss", value, step, walltime=EPOCH + step)
        out.add_text("sample", "é <b>", 1)
        out.add_image("input", np.full((3, 2, 4), 255, np.uint8), 2)
        out.add_histogram("weights", np.array([1.0, 1.0, 2.0, 4.0]), 2, bins=3)
        out.add_pr_curve("curve", np.array([0, 1]), np.array([0.2, 0.8]), 2)
        config = {"lr": 0.25, "depth": 3, "act": "relu", "api_key": "hunter2"}
        out.add_hparams(config, {"score": 0.75, "train/loss": 9})
    assert "imported" in bring("tensorboard", logs)

    assert os.listdir(into) == ["logs"]
    run = tracker.load(into / "logs")
    assert (run.status, run.config) == ("finished", config | {"api_key": "***"})
    assert type(run.config["depth"]) is int
    assert points(run.dir) == {
        "train/loss": [(0, 0.5), (1, 0.0), (2, math.inf)],
        "score": [(0, 0.75)],
    }
    assert run.metric("train/loss").times == [EPOCH, EPOCH + 1, EPOCH + 2]
    (text,), (image,), (histogram,) = (of_type(run.dir, k) for k in ("text", "image", "histogram"))
    assert (text.name, text.step, text.text) == ("sample", 1, "é <b>")
    with Image.open(run.dir / image.path) as picture:
        assert picture.size == (image.width, image.height) == (4, 2)
    assert (histogram.edges, histogram.counts) == ([1, 2, 3, 4], [2, 1, 1])
    assert (histogram.sum, histogram.sum_squares) == (8, 22)
    assert "'curve' (pr_curves)" in caplog.text


def test_renamed_metrics_rank_and_never_merge(tmp_path, into, bring):
    from torch.utils.tensorboard import SummaryWriter

    logs = tmp_path / "logs"
    for name, tags in {"a": ["Loss/test"], "b": ["k=1"], "c": ["k=1", "valid/loss"]}.items():
        with SummaryWriter(logs / name) as out:
            for step, tag in enumerate(tags):
                out.add_scalar(tag, 0.5 + step, step)
    flags = "--rename", "Loss/test=valid/loss", "--rename", "k=1 = valid/loss"
    for outcome in "imported", "already there":
        output = bring("tensorboard", logs, *flags, status=1)
        assert output.count(f": {outcome}") == 2
        assert "'k=1' and 'valid/loss' would both be 'valid/loss'" in output
        assert sorted(os.listdir(into)) == ["logs-a", "logs-b"]
    assert points(into / "logs-a") == points(into / "logs-b") == {"valid/loss": [(0, 0.5)]}
    summary = summarise(into / "logs-a")
    assert (summary.best.value, summary.tags["imported.renamed.valid/loss"]) == (0.5, "Loss/test")

    bring("tensorboard", logs)
    before = contents(into / "logs-a" / "log")
    assert "delete that folder" in bring("tensorboard", logs, "--rename=Loss/test=x", status=1)
    assert "delete that folder" in bring("tensorboard", logs, "--rename=valid/loss=x", status=1)
    assert "did you mean 'Loss/test'" in bring("tensorboard", logs, "--rename=Loss/tset=x")
    assert contents(into / "logs-a" / "log") == before


@pytest.mark.parametrize("flags", [["a"], ["=b"], ["a="], ["a=b", "a=c"]])
def test_a_bad_rename_is_refused_before_any_work(bring, flags):
    with pytest.raises(TrackerError, match="--rename"):
        bring("tensorboard", "nowhere", *(f"--rename={flag}" for flag in flags))


def test_one_event_file_is_imported_without_a_warning(writer, tmp_path, into, bring, caplog):
    with writer(str(tmp_path / "logs")) as one:
        one.add_scalar("loss", 1, 3)
    (file,) = tmp_path.rglob("*tfevents*")
    bring("tensorboard", file)
    assert [tracker.load(run).metric("loss").steps for run in into.glob("[!.]*")] == [[3]]
    assert not caplog.text


def test_scalars_stored_as_tensors_come_over(tmp_path, into, bring):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "new") as out:
        out.add_scalar("single", 0.5, 1, new_style=True)
        out.add_scalar("double", 0.1, 1, new_style=True, double_precision=True)
    bring("tensorboard", tmp_path / "new")
    assert points(into / "new") == {"single": [(1, 0.5)], "double": [(1, 0.1)]}


def test_restarts_give_what_tensorboard_shows(tmp_path, into, bring):
    from tensorboardX import SummaryWriter

    logs = tmp_path / "logs"
    for name, purge in [("plain", None), ("nested/purged", 4)]:
        write_curve(SummaryWriter, logs / name, range(8), filename_suffix=".1")
        write_curve(SummaryWriter, logs / name, [100, 200], tag="seen", filename_suffix=".2")
        write_curve(SummaryWriter, logs / name, [4, 5], 10, filename_suffix=".3", purge_step=purge)
    bring("tensorboard", logs)
    expected = {
        "loss": [(0, 0), (1, 1), (2, 2), (3, 3), (4, 14), (5, 15)],
        "seen": [(100, 100), (200, 200)],
    }
    assert points(into / "logs-plain") == points(into / "logs-nested-purged") == expected
    with tensorboard.serve(logs) as server:
        for name in ("plain", "nested/purged"):
            assert server.settled_scalars(expected, name) == expected


def test_a_repeated_step_is_kept_and_a_restart_is_counted(writer, tmp_path, into, bring, caplog):
    with writer(str(tmp_path / "logs")) as out:
        for value in range(5):
            out.add_scalar("unstepped", value)
        for value in range(12):
            out.add_scalar("by_epoch", value, value % 4)
    bring("tensorboard", tmp_path / "logs")
    assert points(into / "logs") == {
        "unstepped": [(0, value) for value in range(5)],
        "by_epoch": [(0, 8), (1, 9), (2, 10), (3, 11)],
    }
    (alert,) = of_type(into / "logs", "alert")
    assert "dropped 8 points (8 of 'by_epoch')" in alert.message
    assert alert.message in caplog.text


@pytest.mark.parametrize("run_name", [".", None])
@pytest.mark.parametrize("step", [None, 2])
def test_a_score_never_wipes_a_curve(tmp_path, into, bring, caplog, run_name, step):
    from torch.utils.tensorboard import SummaryWriter

    write_curve(SummaryWriter, tmp_path / "logs", range(5))
    with SummaryWriter(tmp_path / "logs") as out:
        out.add_hparams({"lr": 0.5}, {"loss": 9, "top": 1}, run_name=run_name, global_step=step)
    bring("tensorboard", tmp_path / "logs")
    assert points(into / "logs") == {"loss": [(s, s) for s in range(5)], "top": [(step or 0, 1)]}
    assert tracker.load(into / "logs").config == {"lr": 0.5}
    assert "1 add_hparams score (1 of 'loss')" in caplog.text


@pytest.mark.parametrize(
    ("harm", "lost", "words"),
    [
        (lambda data, size: data[:-5], [10], "cut short"),
        (lambda data, size: data[: 3 - size], [10], "cut short"),
        (lambda data, size: data[: -size - 6] + b"?" + data[-size - 5 :], [9], "damaged"),
        (lambda data, size: data[: -3 * size] + bytes(9999) + data[9 - 2 * size :], [8, 9], "dam"),
    ],
)
def test_harmed_files_are_named_and_the_rest_is_read(
    tmp_path, into, bring, caplog, harm, lost, words
):
    from tensorboardX import SummaryWriter

    logs = tmp_path / "logs"
    write_curve(SummaryWriter, logs, range(1, 11))
    (file,) = logs.iterdir()
    data = file.read_bytes()
    file.write_bytes(harm(data, data.rindex(b"loss") - data.rindex(b"loss", 0, -30)))
    (logs / "other").mkdir()
    (logs / "other/events.out.tfevents.1.junk").write_bytes(b"not an event file" * 9)
    bring("tensorboard", logs)
    assert points(into / "logs") == {"loss": [(s, s) for s in range(1, 11) if s not in lost]}
    assert f"{file} is {words}" in caplog.text and "1.junk is damaged" in caplog.text
    assert str(file) in of_type(into / "logs", "alert")[0].message


def test_a_repeat_changes_nothing_and_no_run_is_overwritten(writer, tmp_path, into, bring):
    write_curve(writer, tmp_path / "a/logs", [1])
    write_curve(writer, tmp_path / "b/logs", [1], 10)
    bring("tensorboard", tmp_path / "a/logs")
    first = contents(into)
    bring("tensorboard", tmp_path / "b/logs")
    both = contents(into)
    assert first.items() < both.items()
    assert [points(run)["loss"] for run in sorted(into.iterdir())] == [[(1, 1)], [(1, 11)]]
    shutil.move(tmp_path / "a", tmp_path / "moved")
    for source in ("moved/logs", "b/logs"):
        assert "already" in bring("tensorboard", tmp_path / source)
    assert contents(into) == both


@pytest.mark.parametrize(
    ("kind", "source", "words"),
    [
        ("tensorboard", "missing", "does not exist"),
        ("tensorboard", ".", "no runs"),
        ("mlflow", "missing.db", "not an MLflow store"),
        ("mlflow", ".", r"^\. holds no MLflow runs.*give its tracking URI"),
        ("mlflow", "other.db", "not an MLflow store"),
        ("mlflow", "localhost:5000", "not an MLflow tracking URI"),
    ],
)
def test_a_wrong_source_is_named_and_nothing_is_made(
    tmp_path, bring, monkeypatch, kind, source, words
):
    monkeypatch.chdir(tmp_path)
    sqlite3.connect("other.db").executescript("CREATE TABLE mine (x)").connection.close()
    before = contents(tmp_path)
    with pytest.raises(TrackerError, match=words):
        bring(kind, source)
    assert contents(tmp_path) == before and os.listdir() == ["other.db"]


def test_mlflow_runs_come_over_with_paged_history(mlflow_uri, tmp_path, into, bring, monkeypatch):
    from mlflow.entities import Metric, Param

    store = client(mlflow_uri)
    experiment = store.create_experiment("old work")
    tags = {"team": "vision", "mlflow.note.content": "a note"}
    old = store.create_run(experiment, 1000, tags, "../first: try").info.run_id
    params = {"lr": "0.001", "version": "1.10", "sizes": "[1, 2]", "password": "hunter2"}
    curve = [Metric("loss", step / 4, 2000 + step, step) for step in range(250)]
    odd = [Metric("unstepped", value, 3000 + at, 0) for at, value in enumerate([2.0, math.inf])]
    store.log_batch(old, curve + odd, [Param(*item) for item in params.items()])
    store.log_text(old, "a,b", "tables/scores.csv")
    store.log_image(old, Image.new("RGB", (3, 2)), key="in/put", step=7, synchronous=True)
    store.set_terminated(old, "FAILED", 9000)
    for _ in range(2):
        store.create_run(experiment, run_name="twin")
    store.delete_run(store.create_run(experiment, run_name="deleted").info.run_id)

    # Pages of 100 points, where the client would ask for 25,000.
    paging = "mlflow.tracking._tracking_service.client.GET_METRIC_HISTORY_MAX_RESULTS"
    monkeypatch.setattr(paging, 100)
    paths = []
    with FaultProxy(mlflow_uri, rule=lambda request: paths.append(request.path)) as proxy:
        uri = proxy.uri.replace("//", "//ada:hunter2@")
        bring("mlflow", uri, "--experiment", "old work", "--artifacts")
    assert sum("metric_key=loss" in path for path in paths) == 3

    assert len(os.listdir(into)) == 3
    run = tracker.load(into / "first-try")
    assert run.config == {"lr": 0.001, "version": "1.10", "sizes": [1, 2], "password": "***"}
    assert points(run.dir) == {
        "loss": [(step, step / 4) for step in range(250)],
        "unstepped": [(0, 2.0), (0, math.inf)],
    }
    assert run.metric("loss").times[:2] == [2.0, 2.001]
    (start,), (end,) = of_type(run.dir, "start"), of_type(run.dir, "end")
    assert (start.name, start.time, end.time, run.status) == ("../first: try", 1, 9, "failed")
    assert (run.tags["team"], run.notes) == ("vision", ["a note"])
    (table,), (image,) = of_type(run.dir, "artifact"), of_type(run.dir, "image")
    assert (table.name, (run.dir / table.path).read_text()) == ("tables/scores.csv", "a,b")
    assert (image.name, image.step, image.width) == ("in/put", 7, 3)
    assert tracker.load(into / "twin").status == "killed"
    assert not any(b"hunter2" in path.read_bytes() for path in contents(into))

    before = contents(into)
    assert bring("mlflow", mlflow_uri, "--experiment", "old work").count("already") == 3
    failed = ["--filter", "attributes.status = 'FAILED'"]
    assert bring("mlflow", mlflow_uri, "--experiment", "old work", *failed).count("already") == 1
    assert contents(into) == before
    with pytest.raises(TrackerError, match="no experiment 'old werk'"):
        bring("mlflow", mlflow_uri, "--experiment", "old werk")


def test_a_run_that_fails_leaves_nothing_and_the_others_come(mlflow_uri, into, bring):
    store = client(mlflow_uri)
    experiment = store.create_experiment("half broken")
    for name in ("bad", "good"):
        store.log_metric(store.create_run(experiment, run_name=name).info.run_id, name, 1)
    with FaultProxy(mlflow_uri, rule=lambda r: 400 if "key=bad" in r.path else None) as proxy:
        assert "bad" in bring("mlflow", proxy.uri, "--experiment", "half broken", status=1)
    assert os.listdir(into) == ["good"]
    bring("mlflow", mlflow_uri, "--experiment", "half broken")
    assert points(into / "bad") == {"bad": [(0, 1)]}


def test_a_run_from_tracker_gets_its_names_back(run_dir, into, bring):
    config = {"lr": 0.5, "top@k": [1, 5]}
    tags = {"what?": "this", "tracker.mine": ""}
    source = HandmadeRun(run_dir, name="trip").add(
        events.Config(values=config | {"top@k": [1]}),
        events.Config(values=config),
        events.Tags(tags=tags),
        events.Goal(name="acc@1", mode="max"),
        events.Alert(kind="odd?", message="not a tag of the user's"),
        events.Text(step=2, name="what is (this)?", text="text"),
        events.SystemSample(values={"cpu %": 5.0}),
    )
    source.log([1, 2], **{"acc@1": 0, "acc#1": 10, "x" * 300: 20}).end()
    sink = MlflowSink(MlflowSink.Options())
    sink.on_open(source.context())
    sink.on_events(source.events())
    sink.on_flush()

    before = contents(run_dir.parent)
    bring("mlflow", run_dir.parent / "mlflow.db", "--artifacts")
    assert contents(run_dir.parent) == before
    run = tracker.load(into / "trip")
    assert (points(run.dir), run.config, run.status) == (points(run_dir), config, "finished")
    assert {k: v for k, v in run.tags.items() if not k.startswith(("imported.", "mlflow."))} == tags
    (text,), (goal,), (sample,) = (of_type(run.dir, kind) for kind in ("text", "goal", "system"))
    assert (text.name, text.step, text.text) == ("what is (this)?", 2, "text")
    assert (goal.name, goal.mode, sample.values) == ("acc@1", "max", {"cpu %": 5.0})

    shutil.rmtree(run.dir)
    bring("mlflow", run_dir.parent / "mlflow.db", "--rename", "acc@1=valid/accuracy")
    best = summarise(run.dir).best
    assert (best.name, best.mode, best.value) == ("valid/accuracy", "max", 2)


def make_old_store(uri):
    import sqlalchemy
    from alembic.command import upgrade
    from mlflow.store.db.utils import InitialBase, _get_alembic_config

    engine, config = sqlalchemy.create_engine(uri), _get_alembic_config(uri)
    InitialBase.metadata.create_all(engine)
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        upgrade(config, "451aebb31d03")  # the first migration, which gave metrics a step
        for row in (
            "experiments (experiment_id, name, artifact_location, lifecycle_stage) "
            "VALUES (0, 'Default', 'x', 'active')",
            "runs (run_uuid, name, status, start_time, lifecycle_stage, experiment_id, user_id, "
            "artifact_uri) VALUES ('abc', 'ancient', 'FINISHED', 1, 'active', 0, 'ada', 'x')",
            "metrics (key, value, timestamp, run_uuid, step) VALUES ('loss', 0.5, 2, 'abc', 3)",
        ):
            connection.exec_driver_sql(f"INSERT INTO {row}")


def test_a_teams_database_is_never_written_to(run_dir, into, bring):
    import sqlalchemy
    from mlflow.db import commands

    def dump():
        tables = sqlalchemy.inspect(engine).get_table_names()
        with engine.connect() as connection:
            return {t: connection.exec_driver_sql(f"SELECT * FROM {t}").all() for t in tables}

    with postgres_server() as uri:
        engine = sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool)
        with pytest.raises(TrackerError, match="holds no MLflow store"):
            bring("mlflow", uri)
        assert dump() == {}

        make_old_store(uri)
        before, run = dump(), HandmadeRun(run_dir)
        with pytest.raises(TrackerError, match="another version of MLflow"):
            bring("mlflow", uri)
        sink = MlflowSink(MlflowSink.Options(uri=uri))
        sink.on_open(run.context(from_start=True))
        sink.on_events(run.events())
        with pytest.raises(TrackerError, match="another version of MLflow"):
            sink.on_flush()
        assert dump() == before

        commands.main(["upgrade", uri], standalone_mode=False)
        before = dump()
        bring("mlflow", uri)
        assert points(into / "ancient") == {"loss": [(3, 0.5)]}
        assert dump() == before


def test_a_store_of_an_older_mlflow_is_read_and_left_as_it_is(tmp_path, run_dir, into, bring):
    make_old_store(uri := f"sqlite:///{tmp_path}/mlflow.db")
    run = HandmadeRun(run_dir)
    before = contents(tmp_path)
    sink = MlflowSink(MlflowSink.Options(uri=uri))
    sink.on_open(run.context(from_start=True))
    sink.on_events(run.events())
    with pytest.raises(TrackerError, match="mlflow db upgrade"):
        sink.on_flush()
    bring("mlflow", uri)
    assert points(into / "ancient") == {"loss": [(3, 0.5)]}
    assert before.items() < contents(tmp_path).items()


@pytest.mark.parametrize("part", ["", "0"])
def test_an_mlruns_folder_is_imported_however_it_was_copied(tmp_path, into, bring, part):
    with mock.patch.dict(os.environ, MLFLOW_ALLOW_FILE_STORE="true"):
        store = client((tmp_path / "mlruns").as_uri())
        old = store.create_run("0", run_name="old").info.run_id
        store.log_metric(old, "loss", 0.5, step=3)
        store.log_text(old, "a,b", "tables/scores.csv")
        store.log_metric(store.create_run("0", run_name="bare").info.run_id, "loss", 0.25)
    copy = shutil.move(tmp_path / "mlruns", tmp_path / "déplacé 100%")
    for folder in [each for each in copy.rglob("*") if each.is_dir() and not any(each.iterdir())]:
        folder.rmdir()  # git and object stores keep no empty folder
    before = sorted(copy.rglob("*"))
    bring("mlflow", copy / part, "--artifacts")
    assert sorted(copy.rglob("*")) == before
    assert points(into / "bare") == {"loss": [(0, 0.25)]}
    assert points(into / "old") == {"loss": [(3, 0.5)]}
    (table,) = of_type(into / "old", "artifact")
    assert (table.name, (into / "old" / table.path).read_text()) == ("tables/scores.csv", "a,b")


def test_the_commands_in_the_manual_run(mlflow_uri, tmp_path, monkeypatch):
    from tensorboardX import SummaryWriter

    monkeypatch.chdir(tmp_path)
    write_curve(SummaryWriter, "old/logs", [1])
    store = client(mlflow_uri)
    experiment = store.create_experiment("last year")
    store.log_metric(store.create_run(experiment, run_name="first").info.run_id, "loss", 0.5)

    for line in blocks("docs/integrations.md", "sh")[0].splitlines():
        words = shlex.split(line.removeprefix("tracker import"))
        words = [mlflow_uri if word.startswith("http:") else word for word in words]
        assert CliRunner().invoke(command, words, catch_exceptions=False).exit_code == 0
    assert points("runs/logs") == {"loss": [(1, 1)]}
    assert points("runs/first") == {"loss": [(0, 0.5)]}
