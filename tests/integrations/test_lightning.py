import argparse
import csv
import math
import os
import pickle
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.multiprocessing import ProcessRaisedException

import tracker
from support import lightning_job
from support.commands import invoke
from support.lightning_job import Model, loader, trainer
from support.tensorboard import logged_scalars, scalars
from support.trainers import all_bytes, curves, of_type, steps
from tracker.errors import ResumeError
from tracker_integrations._trainer_run import TrainerRun
from tracker_integrations.lightning import TrackerLogger

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
    pytest.mark.preload("lightning", "tracker_integrations.lightning"),
]


def logger(run_dir, **options):
    return TrackerLogger(run_dir, **({"plugins": []} | options))


def fit(log, model=None, checkpoint=None, **options):
    job = trainer(log, **options)
    job.fit(model or Model(), loader(), loader(), ckpt_path=checkpoint)
    return job


def crash(log, model=None, **options):
    with pytest.raises(RuntimeError, match="out of memory"):
        fit(log, model or Model(crash_at=10), **options)


def keeper(**options):
    return [ModelCheckpoint(filename="{step}", save_top_k=-1, **options)]


def saved(run_dir, step):
    return run_dir / "lightning" / "checkpoints" / f"step={step}.ckpt"


def test_a_run_at_a_url_goes_on_from_another_machine(tmp_path, monkeypatch):
    url, checkpoint = f"file://{tmp_path}/run", saved(tmp_path / "run", 8)
    monkeypatch.setenv("TRACKER_CACHE", str(tmp_path / "first"))
    crash(logger(url), callbacks=keeper())
    monkeypatch.setenv("TRACKER_CACHE", str(tmp_path / "second"))
    fit(logger(url), checkpoint=checkpoint, callbacks=keeper())
    assert tracker.load(url).status == "finished"
    assert steps(url, "loss") == list(range(12))


def test_it_records_what_lightnings_own_logger_does(run_dir, tmp_path):
    peer = CSVLogger(tmp_path)
    callbacks = [LearningRateMonitor("step"), ModelCheckpoint(monitor="val_loss")]
    fit([TrackerLogger(run_dir), peer], callbacks=callbacks)

    with Path(peer.log_dir, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    found = curves(run_dir)
    for name in ("loss", "val_loss", "epoch_mark", "lr-SGD"):
        assert found[name] == [(int(row["step"]), float(row[name])) for row in rows if row[name]]
    assert found["epoch"] == [(step, step // 4) for step in range(12)]
    assert found["val_input"] == [(3, 1.5), (7, 1.5), (11, 1.5)]
    assert scalars(run_dir) == logged_scalars(run_dir)
    record = tracker.load(run_dir)
    assert (record.status, record.config) == ("finished", {"lr": 0.01})
    assert [(goal.name, goal.mode) for goal in of_type(run_dir, "goal")] == [("val_loss", "min")]
    assert len(of_type(run_dir, "start")) == 1
    assert of_type(run_dir, "horizon")[0].last_step == 11


@pytest.mark.parametrize(
    ("saving", "options", "step", "expected"),
    [
        ({}, {}, 8, range(12)),
        ({}, {"log_every_n_steps": 3}, 4, [2, 5, 8, 11]),
        ({}, {"enable_autolog_hparams": False}, 4, range(12)),
        ({"save_on_train_epoch_end": False}, {}, 4, range(12)),
        ({"every_n_train_steps": 3}, {}, 6, range(12)),
    ],
)
def test_a_resume_leaves_one_value_per_step(run_dir, saving, options, step, expected):
    crash(logger(run_dir, plugins=["tensorboard"]), callbacks=keeper(**saving), **options)
    assert tracker.load(run_dir).status == "failed"
    assert "out of memory" in of_type(run_dir, "end")[0].traceback

    again = logger(run_dir, plugins=["tensorboard"])
    fit(again, Model(mark=2.0), saved(run_dir, step), callbacks=keeper(**saving), **options)
    found = curves(run_dir)
    assert found["mark"] == [(s, 1.0 if s < step else 2.0) for s in expected]
    assert steps(run_dir, "val_loss") == steps(run_dir, "val_input") == [3, 7, 11]
    for name in found:
        assert steps(run_dir, name) == sorted(set(steps(run_dir, name)))
    assert scalars(run_dir) == logged_scalars(run_dir)
    assert tracker.load(run_dir).status == "finished"


@pytest.mark.parametrize(
    ("step", "whole", "partial"), [(6, [3, 11], [(7, 6.5)]), (4, [3, 7, 11], None)]
)
def test_a_mean_over_part_of_an_epoch_does_not_pass_for_the_epochs(run_dir, step, whole, partial):
    class Counting(Model):
        def on_train_batch_start(self, batch, batch_idx):
            self.log("count", float(self.global_step), on_step=True, on_epoch=True, batch_size=1)

        def on_train_epoch_end(self):
            self.log("own", 1.0)

    crash(logger(run_dir), Counting(crash_at=10), callbacks=keeper(every_n_train_steps=2))
    fit(logger(run_dir), Counting(), saved(run_dir, step), callbacks=keeper(every_n_train_steps=2))
    found = curves(run_dir)
    assert found["count_epoch"] == [(last, last - 1.5) for last in whole]
    assert found.get("attempt/count_epoch") == partial
    assert steps(run_dir, "count_step") == list(range(12))
    assert steps(run_dir, "own") == steps(run_dir, "val_loss") == [3, 7, 11]


@pytest.mark.parametrize("has_origin", [True, False])
def test_a_resume_restores_the_history_that_led_to_its_checkpoint(run_dir, has_origin):
    crash(logger(run_dir, plugins=["tensorboard"]), callbacks=keeper())
    checkpoint = saved(run_dir, 8)
    if not has_origin:
        contents = torch.load(checkpoint)
        del contents["tracker_origin"]
        torch.save(contents, checkpoint)
    # Only the checkpoint can tell apart two launches that both got past its step.
    mistake = Model(mark=2.0, crash_at=10 if has_origin else 3)
    crash(logger(run_dir, plugins=["tensorboard"]), mistake, enable_checkpointing=False)
    fit(logger(run_dir, plugins=["tensorboard"]), Model(mark=3.0), checkpoint)
    found = curves(run_dir)
    assert found["mark"] == [(step, 1.0 if step < 8 else 3.0) for step in range(12)]
    assert found["epoch_mark"] == [(3, 1.0), (7, 1.0), (11, 3.0)]
    assert scalars(run_dir) == logged_scalars(run_dir)


def test_a_test_under_a_name_of_the_training_stays_off_its_curve(run_dir):
    class Sharing(Model):
        def test_step(self, batch):
            self.log_dict({"mark": 0.0, "bleu": 0.5}, batch_size=1)

    fit(logger(run_dir), model := Sharing()).test(model, loader(), verbose=False)
    found = curves(run_dir)
    assert found["mark"] == [(step, 1.0) for step in range(12)]
    assert (found["evaluation/mark"], found["bleu"]) == ([(12, 0.0)], [(12, 0.5)])


def test_steps_that_a_resume_never_reaches_again_are_gone(run_dir):
    crash(logger(run_dir), callbacks=keeper())
    fit(logger(run_dir), Model(), saved(run_dir, 4), max_steps=6, log_every_n_steps=50)
    assert max(steps(run_dir, "mark")) <= 4
    assert 7 not in steps(run_dir, "val_loss")


def test_a_resume_keeps_values_logged_against_a_count_of_the_users_own(run_dir):
    def by_samples(model):
        model.logger.log_metrics({"seen": model.mark}, step=100 * model.global_step)

    crash(logger(run_dir), Model(crash_at=10, hook=by_samples), callbacks=keeper())
    crash(logger(run_dir), Model(mark=3.0, crash_at=2))
    fit(logger(run_dir), Model(mark=2.0, hook=by_samples), saved(run_dir, 4))
    assert curves(run_dir)["seen"] == [(100 * s, 1.0 if s < 4 else 2.0) for s in range(12)]
    assert steps(run_dir, "loss") == list(range(12))


def test_later_stages_add_to_the_run_and_replace_nothing(run_dir):
    model = Model()
    job = fit(logger(run_dir), model)
    trained = curves(run_dir)
    [score] = job.validate(model, loader(), verbose=False)
    job.test(model, loader(), verbose=False)
    attempts = len(of_type(run_dir, "start"))
    job.predict(model, loader())
    assert len(of_type(run_dir, "start")) == attempts
    # A new trainer, as in a separate script, counts from 0.
    trainer(logger(run_dir)).validate(Model(lr=5), loader(), verbose=False)

    found = curves(run_dir)
    assert found["val_loss"] == trained["val_loss"]
    assert found["evaluation/val_loss"] == [(12, score["val_loss"]), (13, 3.5)]
    assert found["test_loss"] == [(12, score["val_loss"])]
    assert (found["loss"], found["epoch"]) == (trained["loss"], trained["epoch"])
    record = tracker.load(run_dir)
    assert (record.status, record.config) == ("finished", {"lr": 0.01})


def test_validating_first_does_not_stand_in_the_way_of_training(run_dir):
    trainer(logger(run_dir)).validate(Model(), loader(), verbose=False)
    crash(logger(run_dir, resume=False))
    trainer(logger(run_dir)).validate(Model(), loader(), verbose=False)
    assert tracker.load(run_dir).tags == {"training": "unfinished"}
    fit(logger(run_dir), Model(mark=2.0))
    assert curves(run_dir)["mark"] == [(step, 2.0) for step in range(12)]
    assert steps(run_dir, "val_loss") == [0, 3, 7, 11]


def test_a_fresh_training_replaces_a_finished_one_only_when_told_to(run_dir, caplog):
    fit(logger(run_dir))
    log_files = {path: path.read_bytes() for path in run_dir.glob("log/*")}
    with pytest.raises(ResumeError, match=r"is finished.*another folder"):
        fit(logger(run_dir), Model(mark=2.0))
    assert {path: path.read_bytes() for path in run_dir.glob("log/*")} == log_files

    fit(logger(run_dir, resume=True), Model(mark=2.0), max_epochs=1)
    assert curves(run_dir)["mark"] == [(step, 2.0) for step in range(4)]
    assert "replaces its 11 steps after step 0" in caplog.text


def test_a_finished_run_of_any_other_loop_is_safe_too(run_dir):
    with tracker.start(run_dir, plugins=[]) as run:
        run.log(loss=7.0)
    with pytest.raises(ResumeError, match="is finished"):
        fit(logger(run_dir))
    assert curves(run_dir) == {"loss": [(1, 7.0)]}


def test_the_same_trainer_can_train_on(run_dir):
    model = Model()
    job = fit(logger(run_dir), model, max_epochs=1)
    job.fit_loop.max_epochs = 2
    job.fit(model, loader(), loader())
    assert steps(run_dir, "loss") == list(range(8))


def test_a_changed_config_is_refused_unless_resume_is_true(run_dir, caplog):
    crash(logger(run_dir), Model(crash_at=10, launched="monday"), callbacks=keeper())
    with pytest.raises(ResumeError, match=r"lr: 0.01 -> 0.02"):
        fit(logger(run_dir), Model(lr=0.02, launched="monday"))
    with pytest.raises(ResumeError, match="resume=False") as refusal:
        fit(logger(run_dir, resume=False), Model(), saved(run_dir, 8))
    assert refusal.value.reason == "exists"
    with pytest.raises(ResumeError, match="launched: 'monday' -> 'tuesday'"):
        fit(logger(run_dir), Model(launched="tuesday"), saved(run_dir, 8))
    fit(logger(run_dir, resume=True), Model(launched="tuesday"), saved(run_dir, 8))
    assert tracker.load(run_dir).config["launched"] == "tuesday"
    assert "changed config: launched" in caplog.text


def test_a_finished_run_goes_on_only_as_the_same_experiment(run_dir, caplog):
    def log(key, decay=1):
        odd = {"clip": math.inf, "uri": f"s3://u:{key}@b", "act": torch.nn.ReLU, "api_key": key}
        return logger(run_dir, config=odd | {"opt": argparse.Namespace(decay=decay)})

    fit(log("a"), Model(max_epochs=3, sizes=(1, 2), cap=1), callbacks=keeper())
    before = all_bytes(run_dir)
    with pytest.raises(ResumeError) as refusal:
        fit(log("b", decay=2), Model(lr=0.5, sizes=(1, 3), cap=math.inf), saved(run_dir, 12))
    listed = str(refusal.value).rpartition("(")[2].partition(")")[0]
    changed = {"lr: 0.01 -> 0.5", "sizes[1]: 2 -> 3", "opt.decay: 1 -> 2", "cap: 1 -> 'Infinity'"}
    assert set(listed.split("; ")) == changed
    assert (refusal.value.reason, refusal.value.changes["lr"]) == ("config_changed", "0.01 -> 0.5")
    assert all_bytes(run_dir) == before

    fit(log("b"), Model(max_epochs=4, sizes=(1, 2)), saved(run_dir, 12), max_epochs=4)
    assert steps(run_dir, "loss") == list(range(16))
    assert "replaces" not in caplog.text


def test_experiment_logs_at_the_trainers_step(run_dir):
    def mine(model):
        model.logger.experiment.log({"mine": model.global_step})
        model.logger.experiment.log_text("said", "hi")

    log = logger(run_dir)
    log.experiment.log({"x": 1})
    log.experiment.log_text("before", "hi")
    fit(log, Model(hook=mine), max_steps=6, log_every_n_steps=4)
    log.experiment.log(mine=-1)
    assert curves(run_dir)["x"] == [(0, 1)]
    assert curves(run_dir)["mine"] == [*((step, step) for step in range(6)), (6, -1)]
    assert [text.step for text in of_type(run_dir, "text")] == [0, *range(6)]


def test_a_non_finite_loss_stops_the_trainer(run_dir):
    log = logger(run_dir, plugins=[{"alerts": {"stop_on_non_finite": True}}])
    job = fit(log, Model(lr=1e30))
    # The first input is 0, the second step blows the weight up, and the third squares it.
    assert job.global_step == 3
    assert of_type(run_dir, "alert")[0].message == "loss was inf"


def test_one_rank_of_several_does_not_stop_alone(run_dir, caplog):
    holder = TrainerRun(run_dir, None, [], "auto", ())
    holder.begin_training(0, None).request_stop()
    assert [holder.must_stop(size) for size in (2, 2, 1)] == [False, False, True]
    holder.end()
    assert caplog.text.count("on several ranks") == 1


def test_hyperparameters_are_masked_and_bulk_is_left_out(run_dir):
    log = logger(run_dir, config={"seed": 3}, secret_keys=["pin"])
    log.log_hyperparams(argparse.Namespace(before=1))
    model = Model(api_key="hunter2", pin="hunter2", table=np.zeros((1000, 1000)))
    model.hook = lambda model: model.logger.log_hyperparams({"during": 2})
    fit(log, model, max_epochs=1, enable_checkpointing=False)
    log.log_hyperparams({"after": 3})
    assert tracker.load(run_dir).config == {
        "lr": 0.01,
        "seed": 3,
        "before": 1,
        "during": 2,
        "after": 3,
        "api_key": "***",
        "pin": "***",
        "table": "ndarray of shape (1000, 1000)",
    }
    assert b"hunter2" not in all_bytes(run_dir)


def test_values_that_are_not_numbers_become_text(run_dir):
    def odd(model):
        values = {"word": "hi", "none": None, "row": [1, 2], "deep": {"x": torch.tensor(2)}}
        model.logger.log_metrics(values | {"flag": True, "half": np.float32(0.5)})

    fit(logger(run_dir), Model(hook=odd), max_steps=1)
    found = curves(run_dir)
    assert [found[name] for name in ("deep/x", "flag", "half")] == [[(0, 2)], [(0, 1)], [(0, 0.5)]]
    assert {t.name: t.text for t in of_type(run_dir, "text")} == {"word": "hi", "row": "[1, 2]"}
    assert "none" not in found


def test_experiment_is_the_run_before_during_and_after_training(run_dir):
    def draw(model):
        model.logger.experiment.log_image("weight", torch.zeros(4, 4), step=model.global_step)
        pickle.loads(pickle.dumps(model.logger))

    log = logger(run_dir)
    log.experiment.tag("baseline")
    job = fit(log, Model(hook=draw), max_steps=2)
    log.experiment.note("done")
    record = tracker.load(run_dir)
    assert (log.experiment.id, record.notes, record.status) == (record.id, ["done"], "finished")
    assert record.tags == {"baseline": "", "training": "finished"}
    assert [image.step for image in of_type(run_dir, "image")] == [0, 1]
    assert [type(callback) for callback in job.callbacks] == [ModelCheckpoint]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signals_stay_lightnings_and_the_run_is_killed(run_dir, number):
    def handlers():
        return [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGUSR1)]

    def interrupt(model):
        assert handlers() == before
        assert signal.getsignal(signal.SIGTERM).__module__.startswith("lightning")
        if model.global_step == 2:
            model.logger.finalize("finished")  # as its handler for a SLURM requeue does
            os.kill(os.getpid(), number)

    original = signal.signal(signal.SIGINT, signal.default_int_handler)
    before = handlers()
    try:
        with pytest.raises(SystemExit):
            fit(logger(run_dir), Model(hook=interrupt))
    finally:
        signal.signal(signal.SIGINT, original)  # Lightning ignores Ctrl-C after the first
    assert [end.status for end in of_type(run_dir, "end")] == ["killed"]


def test_it_serves_the_pytorch_lightning_package_too(run_dir):
    import pytorch_lightning

    class Plain(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).sum())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer(logger(run_dir), pytorch_lightning, max_epochs=1).fit(Plain(), loader())
    assert steps(run_dir, "loss") == [0, 1, 2, 3]
    assert tracker.load(run_dir).tags == {"training": "finished"}


def assert_failed(run_dir):
    assert tracker.load(run_dir).status == "failed"
    assert "out of memory" in of_type(run_dir, "end")[-1].traceback


def assert_one_resumed_run(run_dir):
    assert curves(run_dir)["mark"] == [(step, 1.0 if step < 2 else 10.0) for step in range(6)]
    assert scalars(run_dir) == logged_scalars(run_dir)
    assert tracker.load(run_dir).status == "finished"
    assert list(run_dir.parent.iterdir()) == [run_dir]
    assert not list(run_dir.glob("log/*rank*"))


def test_ddp_makes_one_run_through_a_crash_and_a_resume(run_dir, tmp_path):
    def launch(*more):
        command = [sys.executable, lightning_job.__file__, str(run_dir), *more]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)

    assert "out of memory" in launch().stderr
    assert_failed(run_dir)
    resumed = launch("resume")
    assert resumed.returncode == 0, resumed.stderr
    assert_one_resumed_run(run_dir)


def test_ddp_spawn_makes_one_run_through_a_crash_and_a_resume(run_dir):
    with mock.patch.dict(os.environ):  # Lightning leaves its port there
        with pytest.raises(ProcessRaisedException):
            lightning_job.on_two_ranks("ddp_spawn", run_dir, resuming=False)
        assert_failed(run_dir)
        lightning_job.on_two_ranks("ddp_spawn", run_dir, resuming=True)
    assert_one_resumed_run(run_dir)


def test_the_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples/with_lightning.py"), None, "__main__")
    record = tracker.load("runs/lightning")
    assert record.status == "finished"
    assert record.metric("valid/accuracy").values[-1] > 0.85


@pytest.mark.parametrize(("mode", "step"), [("min", 11), ("max", 3)])
def test_the_record_names_the_trainers_best_checkpoint_across_a_resume(run_dir, mode, step):
    crash(logger(run_dir), callbacks=keeper(monitor="val_loss", mode=mode))
    savers = keeper(monitor="val_loss", mode=mode)
    fit(logger(run_dir), checkpoint=saved(run_dir, 8), callbacks=savers)
    best = tracker.load(run_dir).best
    assert best.path == Path(savers[0].best_model_path) == saved(run_dir, step + 1)
    assert (best.name, best.step) == ("val_loss", step)
    assert (best.step, best.value) in curves(run_dir)["val_loss"]


def test_must_needs_a_checkpoint_and_restart_replaces_a_finished_run(run_dir):
    with pytest.raises(ResumeError, match="give the trainer a checkpoint"):
        fit(logger(run_dir, resume="must"), Model())
    for mark in (1.0, 2.0):
        fit(logger(run_dir, resume="restart"), Model(mark=mark))
    assert curves(run_dir)["mark"] == [(step, 2.0) for step in range(12)]


def test_the_csv_loggers_files_are_imported_point_for_point(tmp_path):
    class Listening(CSVLogger):
        def log_metrics(self, metrics, step=None):
            for name, value in metrics.items():
                expected.setdefault(name, []).append((step, float(value)))
            super().log_metrics(metrics, step)

    expected = {}
    model = Model(sizes=(1, 2), activation=torch.nn.ReLU)
    trainer(Listening(tmp_path), enable_checkpointing=False).fit(model, loader(), loader())
    invoke("import", "csv", tmp_path / "lightning_logs", "--into", tmp_path)
    folder = tmp_path / "lightning_logs-version_0"
    assert curves(folder) == expected
    activation = "torch.nn.modules.activation.ReLU"
    assert tracker.load(folder).config == {"lr": 0.01, "sizes": [1, 2], "activation": activation}
