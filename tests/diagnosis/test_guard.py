"""The guard, in one process and across ranks."""

import math
import os
import random
import runpy
import signal
from contextlib import nullcontext

import pytest
import torch

import tracker
from benchmarks.guard import spikes_found
from support import diagnosis
from support.diagnosis import SAVING, crash, poison, train
from support.fitting import Crash, CrashAt, assert_identical, blobs, events, mlp, points, trained
from support.manual import ROOT
from support.processes import cli
from support.torchrun import torchrun
from tracker.errors import UsageError
from tracker_plugins.guard._detector import SpikeDetector


def test_any_plugin_can_keep_checkpoints_under_its_own_role(run_dir):
    class Saver:
        @tracker.hookimpl
        def on_boundary(self, boundary):
            with pytest.raises(UsageError, match="cannot be a role"):
                boundary.save("=Mine")
            if boundary.kind == "epoch":
                boundary.save("mine", keep=2)

    with tracker.start(run_dir, plugins=[Saver()]) as run:
        run.attach(model=mlp())
        for _ in run.epochs(4):
            list(run.steps(range(1)))
    kept = tracker.checkpoints.kept(run_dir)
    assert [(each.step, each.roles) for each in kept] == [(3, ["mine"]), (4, ["mine"])]


def not_a_number(model, x):
    return x * math.nan


@pytest.mark.parametrize("fault", [poison, not_a_number])
def test_a_spike_is_undone_and_stays_in_the_log(run_dir, fault):
    every_step = {"checkpoint": {"every_steps": 1, "keep_periodic": None}}
    weights = train(run_dir, "guard", every_step, at={33: fault})
    (recovery,) = events(run_dir, "recovery")
    assert (recovery.restored_step, recovery.spike_step, recovery.step) == (30, 33, 40)
    assert (recovery.skipped_after, recovery.skipped_through) == ((2, 9), (2, 19))
    assert_identical(*(tracker.checkpoints.read(run_dir, step)["model"] for step in (30, 40)))
    losses = dict(points(run_dir)["loss"])
    assert list(losses) == list(range(1, 61)) and not losses[33] < 100 and losses[60] < 0.1
    assert all(each.isfinite().all() for each in weights.values())


def test_a_checkpoint_from_after_the_spike_is_never_the_best_or_the_way_back(run_dir):
    model = torch.nn.Linear(1, 1)
    with tracker.start(run_dir, plugins=["checkpoint", "guard"]) as run:
        run.attach(model=model)
        for _ in run.steps(range(40)):
            model.bias.data.fill_(run.step)
            run.log(loss=math.inf if run.step == 21 else 1.0)  # the update of step 20 did this
            if run.step in (15, 25):
                run.log({"valid/loss": 1 / run.step})
            if run.step == 31:
                assert tracker.load(run_dir).best.step == 15
    assert events(run_dir, "recovery")[0].restored_step == 10


def signalled(*_):
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(
    "stop", [{31: crash}, {36: crash}, {35: signalled}, {41: crash}, {49: crash}]
)
def test_an_interrupted_guarded_run_equals_an_uninterrupted_one(tmp_path, stop):
    bad = {33: poison, 47: not_a_number}
    whole = train(tmp_path / "whole", "guard", SAVING, at=bad)
    with pytest.raises(SystemExit) if signalled in stop.values() else nullcontext():
        train(tmp_path / "cut", "guard", SAVING, at=bad | stop)
    assert_identical(train(tmp_path / "cut", "guard", SAVING, at=bad), whole)
    found = [
        [(e.step, e.restored_step) for e in events(tmp_path / k, "recovery")]
        for k in ("whole", "cut")
    ]
    assert found == 2 * [[(40, 30), (50, 40)]]


def test_fit_is_guarded_and_resumes_from_the_first_good_checkpoint(tmp_path):
    def step(model, batch):
        calls.append(None)
        loss = torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
        return loss * (math.nan if len(calls) == 14 else 1)

    recipe = {"step": step, "epochs": 3, "batch_size": 4, "ema": 0.9}
    calls, plugins = [], ["guard", "fingerprint", "checkpoint"]
    whole = trained(tmp_path / "whole", mlp(), blobs(32), plugins=plugins, **recipe)
    with pytest.raises(Crash):
        trained(tmp_path / "cut", mlp(), blobs(32), plugins=[*plugins, CrashAt(3)], **recipe)
    calls.clear()
    assert_identical(trained(tmp_path / "cut", mlp(), blobs(32), plugins=plugins, **recipe), whole)
    assert [(e.restored_step, e.step) for e in events(tmp_path / "cut", "recovery")] == [(10, 16)]
    assert [e.kind for e in events(tmp_path / "cut", "alert")] == ["recovery"]


def test_it_stops_a_run_that_makes_no_progress(run_dir):
    weights = train(
        run_dir, {"guard": {"max_recoveries": 2}}, at=dict.fromkeys(range(25, 61), poison)
    )
    assert tracker.load(run_dir).step == 40
    assert "2 recoveries in a row brought no progress" in events(run_dir, "alert")[-1].message
    assert all(each.abs().max() < 10 for each in weights.values())


@pytest.mark.parametrize("seed", range(5))
def test_noise_is_no_spike(seed):
    draw = random.Random(seed)
    for noise in (
        lambda: draw.lognormvariate(0, 0.5),
        lambda: sum(draw.gauss(0, 1) ** 2 for _ in range(4)) / 4,
        lambda: draw.expovariate(1),
    ):
        detector = SpikeDetector(4.0)
        assert not any(detector.is_spike((0.1 + 2 * 0.995**step) * noise()) for step in range(2000))
        assert detector.is_spike(100.0)


@pytest.mark.parametrize("early", [2, 12])
def test_an_early_spike_hides_no_later_one(early):
    draw, detector, bad = random.Random(0), SpikeDetector(4.0), [early, 62, 300, 480]
    found = [s for s in range(500) if detector.is_spike(60 if s in bad else draw.uniform(0.1, 0.2))]
    assert found == bad[:3]  # what has come three times is how the data is


@pytest.mark.parametrize("kind", ["language model", "restarts of the rate", "crossing zero"])
def test_spikes_are_found_on_curves_of_several_kinds(kind):
    assert spikes_found(kind, 0) == []
    assert spikes_found(kind, 0, (250, 900)) == [250, 900]


def test_a_rise_that_comes_back_on_fresh_data_is_the_new_level(run_dir):
    with tracker.start(run_dir, plugins=["guard"]) as run:
        run.attach(model=torch.nn.Linear(1, 1))
        for _ in run.steps(range(200)):
            run.log(loss=(0.8**run.step if run.step < 100 else 5) * (1 + run.step % 3 / 10))
    assert ([each.spike_step for each in events(run_dir, "recovery")], run.step) == ([100], 200)


@pytest.mark.parametrize("then", ["prune", "fork"])
def test_it_has_a_way_back_after_a_prune_and_in_a_fork(run_dir, then):
    train(run_dir, "guard", SAVING, at={30: crash})
    if then == "fork":
        run_dir = tracker.fork(run_dir, run_dir.with_name("fork"))
    else:
        assert cli("prune", run_dir, "--yes").returncode == 0
    train(run_dir, "guard", SAVING, at={36: poison})
    assert (len(events(run_dir, "recovery")), tracker.load(run_dir).step) == (1, 60)


def test_a_mean_that_holds_a_spike_ranks_nothing(run_dir):
    with tracker.start(run_dir, plugins=["checkpoint", "guard"]) as run:
        run.attach(model=torch.nn.Linear(1, 1))
        for epoch in run.epochs(2):
            assert tracker.load(run_dir).best is None
            for _ in run.steps(range(35)):
                run.log(loss=1000.0 if run.step == 22 else 1.0 / epoch)
    assert tracker.load(run_dir).best.value == 0.5


def test_the_language_model_is_ruined_without_it_and_saved_by_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = runpy.run_path(str(ROOT / "examples/guarded.py"))["train"]
    clean = example(tmp_path / "clean", 100, plugins=["guard"])
    assert not events(tmp_path / "clean", "recovery")
    assert not example(tmp_path / "ruined", 100, poisoned={55}) < 2 * clean
    assert example(tmp_path / "saved", 100, poisoned={55}, plugins=["guard"]) < 1.05 * clean


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    codes, output = torchrun(diagnosis.__file__, (folder,), ranks=2)
    assert codes == [0], output
    return folder


@pytest.mark.parametrize("name", ["ddp", "sharded"])
def test_all_ranks_recover_together_from_one_ranks_spike(ranks, name):
    (whole, resumed), (other, _) = (torch.load(ranks / f"{name}-{rank}.pt") for rank in (0, 1))
    assert_identical(whole, resumed)
    assert_identical(whole, other)
    assert [(e.spike_step, e.step) for e in events(ranks / name, "recovery")] == [(33, 40)]
    assert [e.kind for e in events(ranks / name, "alert")] == ["recovery"]
    digests = [
        [(e.step, e.batches, e.state) for e in events(ranks / each, "fingerprint")]
        for each in (name, f"{name}-cut")
    ]
    assert digests[0] == digests[1] and len(digests[0]) == 61


def test_sharded_layers_read_as_plain_ones(ranks):
    plain, sharded = (events(ranks / name, "layers")[0] for name in ("ddp", "sharded"))
    assert sharded.blocks == ["0", "2"]
    for reading, values in plain.values.items():
        assert sharded.values[reading] == pytest.approx(values, rel=1e-4)


def test_replicas_that_drift_apart_are_named(ranks):
    (alert,) = events(ranks / "drift", "alert")
    assert (alert.kind, alert.step) == ("replica_drift", 30)
    assert "rank 1 differs in block 2" in alert.message
