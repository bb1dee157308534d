"""A run after it has ended: edits, pruning, its weights, and going on from it."""

import os
import signal
from contextlib import suppress
from unittest import mock

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import tracker
from support import tensorboard
from support.fitting import Crash, assert_identical, blobs, events, mlp, points, trained
from support.mlflow_server import client, mlflow_runs
from tracker._cli import cli
from tracker._record.summary import summarise
from tracker.errors import CheckpointError, LogError, ResumeError, UsageError
from tracker_plugins.mlflow import MlflowSink

ALL = {"checkpoint": {"every_epochs": 1, "keep_periodic": None}}


def command(*arguments, answer=None):
    result = CliRunner().invoke(cli, list(map(str, arguments)), answer, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def train(folder, *plugins, crash_in=None, epochs=4, **options):
    """The validation loss is lowest in the second epoch."""
    model = mlp()
    with suppress(Crash), tracker.start(folder, plugins=[ALL, *plugins], **options) as run:
        run.attach(model=model)
        for epoch in run.epochs(epochs):
            for _ in run.steps(range(2)):
                model[0].bias.data += 1
                run.log(loss=1 / run.step)
                run.log_image("sample", torch.rand(2, 2))
                if epoch == crash_in:
                    raise Crash
            for _ in run.steps(range(1), "valid"):
                run.log(loss=abs(epoch - 2) + 0.5)
    return model


def fixed(folder):
    record, summary = tracker.load(folder), summarise(folder)
    return summary.model_dump(
        include={"status", "reason", "seconds", "best", "attempts", "step"}
    ) | {
        "best checkpoint": record.best,
        "goodput": record.goodput,
        "checkpoints": tracker.checkpoints.kept(folder),
    }


@pytest.mark.parametrize("crash_in", [None, 4])
def test_an_edit_adds_and_changes_nothing(run_dir, crash_in, caplog):
    train(run_dir, "tensorboard", "stats", crash_in=crash_in)
    before, curves, step = fixed(run_dir), points(run_dir), tracker.load(run_dir).step
    with pytest.raises(Crash), tracker.edit(run_dir) as run:
        assert tracker.load(run_dir).status == before["status"]
        run.attach(model=(model := mlp()))
        run.load_best()
        for score, size in run.steps([(1.0, 1), (0.0, 3)], "test"):
            run.log(accuracy=score, n=size)
        run.log({"valid/loss": 0.0}, step=2)
        run.log_image("sample", torch.rand(2, 2), step=1)
        run.tag("paper")
        with pytest.raises(UsageError, match="cannot train"):
            run.epochs(9)
        raise Crash
    best = tracker.load(run_dir).best.step
    added = {"test/accuracy": [(best, 0.25)], "evaluation/valid/loss": [(2, 0.0)]}
    assert (fixed(run_dir), points(run_dir)) == (before, curves | added)
    assert len(events(run_dir, "image")) == step + 1
    assert "evaluation/valid/loss" in caplog.text
    assert_identical(model.state_dict(), tracker.checkpoints.read(run_dir, "best")["model"])
    assert tensorboard.scalars(run_dir)["test/accuracy"] == [(best, 0.25)]
    assert f"Status: {before['status']}" in (run_dir / "Stats").read_text()
    assert_identical(train(run_dir, resume=True), train(run_dir.with_name("unbroken")))


def test_a_killed_edit_leaves_a_finished_run_finished(run_dir):
    train(run_dir)
    if not (child := os.fork()):
        tracker.edit(run_dir).note("half done")
        os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    record = tracker.load(run_dir)
    assert (record.status, record.notes) == ("finished", ["half done"])


def test_sinks_get_a_dead_attempts_end_and_then_only_what_edits_added(run_dir):
    if not (child := os.fork()):
        tracker.start(run_dir, plugins=["stats"]).log(loss=1.0)
        os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    for name in ("first", "second"):
        with tracker.edit(run_dir) as run:
            run.log({name: 0.5})
    kinds = [each.type for each in tracker.load(run_dir).events() if each.type != "config"]
    assert kinds == ["start", "metrics", "end", "metrics", "metrics"]
    assert "Status: killed (the process died)" in (run_dir / "Stats").read_text()


def test_only_an_ended_run_can_be_edited(run_dir):
    with pytest.raises(LogError, match="not a run"):
        tracker.edit(run_dir)
    assert not run_dir.exists()
    with tracker.start(run_dir, plugins=[]) as run:
        with pytest.raises(ResumeError, match="is open"):
            tracker.edit(run_dir)
        run.log(still=1.0)


def test_tags_and_notes_reach_mlflow_and_leave_its_times(run_dir, mlflow_uri, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    train(run_dir, "mlflow", epochs=1)
    (before,) = mlflow_runs(mlflow_uri, run_dir)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    command("note", run_dir, "Used in table 2")
    assert "tracker sync" in caplog.text and not (run_dir.parent / "mlflow.db").exists()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    command("tag", run_dir.parent, "self=v2")
    (after,) = mlflow_runs(mlflow_uri, run_dir)
    assert after.info == before.info
    assert {
        "self": "v2",
        "mlflow.note.content": "Used in table 2",
    }.items() < after.data.tags.items()


@pytest.mark.parametrize("at_url", [False, True])
def test_prune_lists_asks_and_keeps_what_is_needed(run_dir, tmp_path, monkeypatch, at_url):
    monkeypatch.setenv("TRACKER_CACHE", str(tmp_path / "cache"))
    place = f"file://{tmp_path}/store/run" if at_url else run_dir
    train(place)
    train(place, rewind_to=2, crash_in=4)

    def files():
        return sorted((tmp_path / "store" if at_url else run_dir).rglob("*.pt"))

    before, curves = files(), points(place)
    assert "(abandoned)" in command("prune", place, answer="n\n")
    assert files() == before
    assert "Freed" in command("prune", place, answer="y\n")
    assert [each.step for each in tracker.checkpoints.kept(place)] == [4, 6]
    assert (len(files()), points(place), tracker.load(place).status) == (2, curves, "failed")
    assert at_url or len(list((run_dir / "media").iterdir())) == len(events(run_dir, "image"))
    assert "nothing to free" in command("prune", place)
    command("check", place)
    assert_identical(train(place), train(tmp_path / "unbroken"))


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    return model


def test_weights_load_into_the_plain_model(run_dir, tmp_path):
    model, file = tied(), tmp_path / "w.safetensors"
    average = swa_utils.AveragedModel(tied())
    with tracker.start(run_dir, plugins=["checkpoint"]) as run:
        optimizer = torch.optim.Adam(model.parameters())
        run.attach(net=nn.DataParallel(model), swa=average, optimizer=optimizer)
    assert "--averaged" in command("weights", run_dir, "-o", file)
    (loaded := tied()).load_state_dict(load_file(file))
    assert_identical(loaded, model)
    command("weights", run_dir, "--averaged", "--which", "final", "-o", file)
    loaded.load_state_dict(load_file(file))
    assert_identical(loaded, average.module)
    with pytest.raises(CheckpointError, match="no model 'nett'; did you mean 'net'"):
        command("weights", run_dir, "--name", "nett", "-o", file)


@pytest.mark.parametrize("has_server", [True, False])
def test_the_best_weights_are_registered_in_mlflow_once(
    run_dir, mlflow_uri, tmp_path, monkeypatch, has_server
):
    from mlflow.artifacts import download_artifacts

    monkeypatch.chdir(tmp_path)
    mlflow_uri = mlflow_uri if has_server else f"sqlite:///{tmp_path}/own.db"
    name, store = f"net {tmp_path.name}", client(mlflow_uri)
    options = {"uri": mlflow_uri, "models": "best,final", "register_as": name, "alias": "champion"}
    with mock.patch.dict(os.environ):
        train(run_dir, MlflowSink(MlflowSink.Options(**options)))
        flags = [f"-omlflow.{key}={value}" for key, value in options.items()]
        command("replay", run_dir, "--to", "mlflow", *flags)
    assert not (tmp_path / "mlflow.db").exists()
    (run,) = mlflow_runs(mlflow_uri, run_dir)
    found = store.search_logged_models(
        [run.info.experiment_id], f"source_run_id='{run.info.run_id}'"
    )
    losses = {
        m.name: [(p.step, p.value) for p in m.metrics if p.key == "valid/loss"] for m in found
    }
    assert (len(found), losses) == (2, {"best": [(4, 0.5)], "final": [(8, 2.5)]})
    assert len(store.get_metric_history(run.info.run_id, "valid/loss")) == 4
    assert len(store.search_model_versions(f"name='{name}'")) == 1
    with mock.patch.dict(os.environ, MLFLOW_TRACKING_URI=mlflow_uri):
        file = download_artifacts(
            f"models:/{name}@champion/model.safetensors", dst_path=str(tmp_path)
        )
    assert_identical(load_file(file), tracker.checkpoints.read(run_dir, "best")["model"])


def test_must_refuses_to_start_from_nothing(run_dir):
    with pytest.raises(ResumeError, match="nothing to resume") as refused:
        tracker.start(run_dir, resume="must")
    assert refused.value.reason == "missing" and not run_dir.exists()
    train(run_dir, crash_in=1)
    with pytest.raises(ResumeError, match="nothing to resume"):
        tracker.start(run_dir, resume="must")
    train(run_dir, crash_in=3)
    assert_identical(train(run_dir, resume="must"), train(run_dir.with_name("unbroken")))


def test_restart_begins_afresh_whatever_the_folder_holds(run_dir):
    for epochs in (4, 1):
        model = train(run_dir, "tensorboard", epochs=epochs, config={"n": epochs}, resume="restart")
    assert_identical(model, train(fresh := run_dir.with_name("fresh"), epochs=1))
    assert points(run_dir) == points(fresh)
    assert (tracker.load(run_dir).best.step, tracker.load(run_dir).config) == (2, {"n": 1})
    assert tensorboard.scalars(run_dir) == tensorboard.logged_scalars(run_dir)


def rates(folder, lr, *, scheduled, set_to=None, crash_in=None, **options):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr)
    halving = {"halving": lr_scheduler.LambdaLR(optimizer, lambda e: 0.5**e)} if scheduled else {}
    with suppress(Crash), tracker.start(folder, plugins=[ALL], **options) as run:
        run.attach(model=model, optimizer=optimizer, **halving)
        if set_to:
            optimizer.param_groups[0]["lr"] = set_to
        for epoch in run.epochs(4):
            for _ in run.steps(range(1)):
                if epoch == crash_in:
                    raise Crash
                run.log(lr=optimizer.param_groups[0]["lr"])
                optimizer.step()
            for scheduler in halving.values():
                scheduler.step()
    return tracker.load(folder).metric("lr").values


@pytest.mark.parametrize(
    ("scheduled", "change", "expected"),
    [
        (False, {"lr": 1}, [8, 1, 1, 1]),
        (False, {"lr": 8, "set_to": 1}, [8, 1, 1, 1]),
        (True, {"lr": 1}, [8, 0.5, 0.25, 0.125]),
        (True, {"lr": 8, "set_to": 1}, [8, 1, 0.5, 0.25]),
        (True, {"lr": 8}, [8, 4, 2, 1]),
    ],
)
def test_a_fork_takes_a_new_rate_once_however_often_it_is_resumed(
    run_dir, scheduled, change, expected
):
    rates(run_dir, 8, scheduled=scheduled)
    fork = tracker.fork(run_dir, run_dir.with_name("fork"), step=1)
    command("tag", fork, "lower")
    for crash_in, resume in ((2, "auto"), (3, "auto"), (None, True)):
        found = rates(
            fork, scheduled=scheduled, crash_in=crash_in, resume=resume, config=change, **change
        )
    assert found == expected
    assert any(a.kind == "learning_rate" for a in events(fork, "alert")) == (expected[1] != 4)


def test_an_ordinary_resume_takes_the_scripts_new_rate(run_dir):
    rates(run_dir, 8, scheduled=True, crash_in=3)
    assert rates(run_dir, 3, scheduled=True) == [8, 4, 3 / 4, 3 / 8]


def test_fit_scores_the_training_data_and_tests_on_the_way(run_dir):
    import numpy as np

    data, rows = blobs(40), [31, 7, 19, 2]
    valid = torch.utils.data.Subset(data, rows)
    recipe = {"evaluate_train": True, "test_every_epochs": 2, "save_predictions": True}
    recipe |= {"max_predictions": 3, "epochs": 4}
    plugins = ["checkpoint", {"summaries": {"trace": True, "every_steps": 2}}, "tensorboard"]
    plugins += [{"derived": {"perplexity": True}}]
    model = trained(run_dir, mlp(), data, valid, test=blobs(9, 1), plugins=plugins, **recipe)
    found, (x, y) = points(run_dir), data.tensors
    assert found["train_eval/loss"][-1][1] == pytest.approx(
        nn.CrossEntropyLoss()(model(x), y).item()
    )
    assert [step for step, _ in found["periodic_test/loss"]] == [2, 4]
    for prefix in ("", "valid/", "test/"):
        expected = [(step, pytest.approx(np.exp(loss))) for step, loss in found[f"{prefix}loss"]]
        assert found[f"{prefix}perplexity"] == expected
    files = {event.name: run_dir / event.path for event in events(run_dir, "artifact")}
    saved = np.load(files["predictions/valid-step-4.npz"])
    assert (saved["index"].tolist(), saved["target"].tolist()) == (rows[:3], y[rows[:3]].tolist())
    assert "aten::" in files["traces/step-3.json"].read_text()
    nodes = tensorboard.accumulator(run_dir).Graph().node
    assert [node.op for node in nodes] == ["input", "Linear", "Tanh", "Linear", "output"]
    assert list(nodes[2].input) == [nodes[1].name]


def test_a_configs_model_is_rebuilt_without_its_data(tmp_path, monkeypatch):
    import numpy as np

    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(50, 9, (60, 4)).astype(np.float32)
    np.savez("table.npz", x=x, y=x.argmax(1))
    (tmp_path / "a.yaml").write_text(
        "data: {path: table.npz, standardize: true}\nmodel: mlp\nplugins: [checkpoint]\n"
        "recipe: {epochs: 2, ema: 0.5, save_predictions: true}\n"
    )
    command("train", "a.yaml")
    os.remove("table.npz")
    record = tracker.load("runs/a")
    name = f"predictions/valid-step-{record.best.step}.npz"
    saved = np.load(
        next(record.dir / e.path for e in events("runs/a", "artifact") if e.name == name)
    )
    outputs = tracker.training.load_model("runs/a")(torch.tensor(x[saved["index"]]))
    torch.testing.assert_close(outputs, torch.tensor(saved["output"]))


@pytest.mark.parametrize("schedule", ["constant", lambda each: lr_scheduler.StepLR(each, 99)])
def test_fit_goes_on_from_a_fork_at_the_recipes_rate(run_dir, schedule):
    options = {"plugins": ["checkpoint", "summaries"], "schedule": schedule}
    trained(run_dir, mlp(), blobs(9), epochs=1, lr=0.5, **options)
    fork = tracker.fork(run_dir, run_dir.with_name("fork"))
    trained(fork, mlp(), blobs(9), epochs=3, lr=0.125, **options)
    assert tracker.load(fork).metric("summary/lr").values == [0.5, 0.125, 0.125]


def test_a_fork_can_begin_at_the_best_checkpoint(run_dir):
    train(run_dir)
    assert "at step 4" in command("fork", run_dir, run_dir.with_name("fork"), "--at", "best")
