import json
import os
import pickle
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

import tracker
from benchmarks._loggers import _leveldb_records
from support.trainers import all_bytes, curves, of_type
from support.unedited import real_wandb, wandb_steps
from tracker.errors import UsageError
from tracker_integrations import wandb
from tracker_integrations._adapters import unsupported


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRACKER_PLUGINS", "-tensorboard,-stats")
    monkeypatch.setattr(unsupported, "_named", set())
    unsupported.take_report()
    yield tmp_path / "runs" / "a"
    wandb.finish()


def real_points(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    points = defaultdict(list)
    for data in _leveldb_records(path.read_bytes()):
        items = Record.FromString(data).history.item
        row = {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}
        for name, value in row.items():
            if not name.startswith("_"):
                points[name].append((row["_step"], value))
    return points


def test_the_same_script_gives_wandbs_own_points(folder, tmp_path):
    defaults = "wandb_version: 1\nlr: {value: 9}\nwarm: {desc: Warm up, value: no}"
    Path("config-defaults.yaml").write_text(defaults)

    with real_wandb(tmp_path) as (real, options):
        expected = wandb_steps(real, **options)

    assert wandb_steps(wandb, name="a") == expected
    assert curves(folder) == real_points(tmp_path)
    assert len(curves(folder)["a"]) == 6
    record = tracker.load(folder)
    assert record.config == {"lr": 0.1, "net": {"depth": 2}, "batch": 4, "warm": False}
    assert (record.status, record.tags["wandb.project"]) == ("finished", "rules")


def test_media_files_and_labels(folder):
    import matplotlib.figure

    Path("weights.pt").write_text("old")
    wandb.config = {"stale": True}
    with wandb.init(name="a", tags=["base"], notes="why", config={"api_key": "s3cr3t"}) as run:
        assert wandb.config.api_key == "s3cr3t"
        assert isinstance(run, wandb.sdk.wandb_run.Run)
        wandb.define_metric("score", summary="max")
        wandb.save("*.pt")
        picture = np.full((4, 5, 3), 200, np.uint8)
        table = wandb.Table(columns=["x", "picture"])
        table.add_data(1, wandb.Image(picture))
        logged = {
            "score": 3,
            "image": wandb.Image(picture, caption="grey"),
            "several": [wandb.Image(torch.rand(3, 4, 4)), wandb.Image(matplotlib.figure.Figure())],
            "histogram": wandb.Histogram([1, 2, 2, np.nan], num_bins=2),
            "table": table,
            "audio": wandb.Audio(np.zeros(80), sample_rate=8000),
            "video": wandb.Video(np.arange(120, dtype=np.uint8).reshape(2, 3, 4, 5), fps=2),
            "matrix": wandb.plot.confusion_matrix(y_true=[0, 1], preds=[1, 1]),
        }
        wandb.log(logged, step=7)
        picture[:], table.data[:] = 0, []  # what was logged stays as it was
        wandb.log({"score": 2}, step=8, commit=True)
        assert run.summary["score"] == {"max": 3}
        run.summary["score"], run.summary["verdict"] = 9, "good"
        artifact = wandb.Artifact("model", "model", metadata={"epoch": 1})
        artifact.add_file("weights.pt")
        Path("weights.pt").write_text("newer")
        run.log_artifact(artifact).wait()
        Path(run.dir, "log.txt").write_text("kept")
        wandb.alert("Odd", "look", level=wandb.AlertLevel.WARN)
        assert pickle.loads(pickle.dumps(run.config)) == {"api_key": "s3cr3t"}

    record = tracker.load(folder)
    assert curves(folder) == {"score": [(7, 3), (8, 2)], "summary/score": [(8, 9)]}
    images = {event.name: event for event in of_type(folder, "image")}
    assert list(images) == ["image", "several/0", "several/1"]
    assert PIL.Image.open(folder / images["image"].path).getpixel((0, 0)) == (200, 200, 200)
    assert [(e.step, e.counts, e.non_finite) for e in of_type(folder, "histogram")] == [
        (7, [1, 2], 1)
    ]
    assert [(e.name, e.rows) for e in of_type(folder, "table")] == [("table", 1), ("matrix", 4)]
    assert [(e.rate, e.frames) for e in of_type(folder, "audio")] == [(8000, 80)]
    assert [(e.width, e.height, e.frames) for e in of_type(folder, "video")] == [(5, 4, 2)]
    files = {e.name: (folder / e.path).read_text() for e in of_type(folder, "artifact")}
    assert files == {"weights.pt": "newer", "model/weights.pt": "old", "log.txt": "kept"}
    assert [(e.level, e.message) for e in of_type(folder, "alert")] == [("warning", "Odd: look")]
    assert [(e.name, e.mode) for e in of_type(folder, "goal")] == [("score", "max")]
    assert (record.tags["base"], record.tags["summary/verdict"]) == ("", "good")
    assert record.notes == ["why"]
    assert b"s3cr3t" not in all_bytes(folder)


def test_watch_records_histograms_and_leaves_the_model_saveable(folder):
    model = torch.nn.Linear(2, 1, bias=False)
    with wandb.init(name="a"):
        wandb.watch(model, log="all", log_freq=2)
        for _ in range(4):
            model(torch.ones(2)).backward()
            wandb.log({"loss": 1})
        pickle.dumps(model)
    model(torch.ones(2)).backward()
    found = [(e.name, e.step) for e in of_type(folder, "histogram")]
    assert found == [(f"{k}/weight", s) for s in (1, 3) for k in ("gradients", "parameters")]


def test_resuming_by_id_and_several_runs(folder):
    import ipykernel.kernelapp  # noqa: F401 (importing a kernel does not make this a notebook)

    with pytest.raises(UsageError, match="no run with the id 'x1'"):
        wandb.init(id="x1", resume="must")
    wandb.init(name="a", id="x1", config={"lr": 1})
    wandb.log({"loss": 1})
    assert wandb.init().id == "x1"
    other = wandb.init(name="a", reinit=True, resume=True)
    other.log({"loss": 5})
    other.finish(exit_code=1)
    with pytest.raises(ZeroDivisionError), wandb.init(resume=True) as again:
        again.log({"loss": 6})
        again.log({"loss": 1 / 0})
    assert curves(folder.with_name("a-2")) == {"loss": [(0, 5), (1, 6)]}
    with wandb.init(id="x1", resume="must") as run:
        assert (run.resumed, run.step, run.name, run.config.lr) == (True, 1, "a", 1)
        assert run.summary["loss"] == 1
        run.log({"loss": 9}, step=0)  # a finished curve is not replaced
        run.log({"loss": 2})
    with wandb.init(mode="disabled") as quiet:
        quiet.log({"loss": 0})
    assert curves(folder) == {"loss": [(0, 1), (1, 2)]}
    assert sorted(path.name for path in folder.parent.glob("a*")) == ["a", "a-2"]
    assert tracker.load(folder.with_name("a-2")).status == "failed"


def test_a_resumed_run_has_its_files_and_a_summary_of_values_on_any_device(folder):
    class OnDevice(torch.Tensor):
        is_cpu = False

    with wandb.init(id="a") as run:
        run.define_metric("loss", summary="min,mean")
        for epoch, loss in enumerate([2.0, 1.0]):
            run.log({"epoch": epoch, "loss": loss})
        run.summary["verdict"] = "good"
        Path("state.txt").write_text("kept")
        run.save("state.txt")
    with wandb.init(id="a", resume="must") as run:
        with wandb.restore("state.txt") as file:
            assert file.read() == "kept"
        assert range(run.summary["epoch"]) == range(1)
        assert run.summary["loss"] == {"min": 1, "mean": 1.5}
        run.log(dict.fromkeys(["loss", "last"], torch.tensor(4.5).as_subclass(OnDevice)))
        found = json.loads(json.dumps(dict(run.summary)))
    loss = {"min": 1, "mean": 2.5}
    assert found == {"epoch": 1, "loss": loss, "last": 4.5, "verdict": "good", "_step": 2}


def test_one_run_uses_the_artifacts_and_files_of_another(folder, monkeypatch):
    monkeypatch.setenv("TRACKER_CACHE", "cache")
    with wandb.init(id="maker") as run:
        for text, aliases in ("old", ["paper"]), ("new", []), ("new", ["again"]):
            Path("rows.txt").write_text(text)
            artifact = wandb.Artifact("data", "dataset", metadata={"text": text})
            artifact.add_file("rows.txt", f"{text}/rows.txt")
            run.log_artifact(artifact, aliases=aliases)
        run.save("rows.txt")
    with wandb.init(name="a") as run:
        latest = run.use_artifact("team/project/data:latest", type="dataset")
        assert (latest.name, latest.aliases) == ("data:v1", ["latest", "again"])
        assert os.listdir(latest.download()) == ["new"]
        paper = wandb.use_artifact("data:paper")
        assert (Path(paper.file("here")).read_text(), paper.metadata) == ("old", {"text": "old"})
        with pytest.raises(wandb.CommError, match="data:latest, data:paper, data:v0, data:v1"):
            run.use_artifact("data:v2")
        with wandb.restore("rows.txt", run_path="team/project/maker", root="there") as file:
            assert file.read() == "new"
    used = [(each.run_name, each.name) for each in of_type(folder, "input")]
    assert used == [("maker", "data"), ("maker", "data"), ("maker", "rows.txt")]
    with wandb.restore("rows.txt", "maker", root="outside") as file:
        assert file.read() == "new"
    with pytest.raises(ValueError, match="no artifact 'other'"):
        wandb.restore("other", "maker")


def test_a_stand_in_never_steers_the_script():
    class Callback(wandb.EvalCallback):
        pass

    uses = {
        "wandb.Api().runs()": lambda: list(wandb.Api().runs("project")),
        "wandb.Api().run().state": lambda: bool(wandb.Api().run("a").state),
        "wandb.agent": lambda: wandb.agent("sweep", print),
        "wandb.integration.keras.Logger": lambda: wandb.integration.keras.Logger(),
        "wandb.EvalCallback": Callback,
    }
    for name, use in uses.items():
        with pytest.raises(UsageError, match=re.escape(f"depends on {name},")):
            use()


def test_what_is_not_supported_is_named_once_and_counted(folder, caplog):
    with wandb.init(name="a") as run:
        for step in range(3):
            cloud = wandb.Object3D(np.zeros((2, 3)))
            wandb.log({"loss": step, "cloud": cloud, "odd": object(), "bad": wandb.Image("no.png")})
        run.link_model("model.pt").wait()
    assert curves(folder) == {"loss": [(0, 0), (1, 1), (2, 2)]}
    assert caplog.text.count("wandb.Object3D is not recorded") == 1
    (alert,) = of_type(folder, "alert")
    for count in ("3 of wandb.Object3D", "3 of wandb.Image", "as 'odd'", "wandb.run.link_model"):
        assert count in alert.message
    assert alert.message in caplog.text
