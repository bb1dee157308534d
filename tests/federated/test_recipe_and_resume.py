"""``federate`` has the recipe, the checkpoints and the exact resume that ``fit`` has."""

import math
import os
import signal
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

import tracker
from support.federation import (
    PLAIN_STEP,
    Probe,
    Tapped,
    blobs,
    constant,
    events,
    flat,
    hospitals,
    network,
    train,
)
from tracker import checkpoints
from tracker.events import Artifact, ClientResult, RoundEnd
from tracker.training import Recipe, Transfer, federate
from tracker.training.federated import weighted_mean


def recipe(**settings):
    return Recipe(**dict(PLAIN_STEP) | settings)


def slope(model, batch):
    """A gradient of 1, so the weight falls by the learning rate."""
    return model.weight.sum()


class ServerMomentum:
    accepts_mean = True

    def __init__(self):
        self.velocity = {}

    def __call__(self, current, updates):
        for name, mean in weighted_mean(current, updates).items():
            self.velocity[name] = 0.5 * self.velocity.get(name, 0) + mean - current[name]
        return {name: current[name] + self.velocity[name] for name in current}

    def state_dict(self):
        return dict(self.velocity)

    def load_state_dict(self, state):
        self.velocity = dict(state)


class Interrupt:
    essential = True

    def __init__(self, how):
        self.how = how

    @tracker.hookimpl
    def on_record(self, event):
        if isinstance(event, ClientResult) and event.step == 3 and self.how:
            how, self.how = self.how, None
            if how == "crash":
                raise RuntimeError("crash")
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "secure"])
@pytest.mark.parametrize("how", ["crash", "signal"])
@pytest.mark.parametrize("schedule", ["cosine", partial(StepLR, step_size=2)], ids=["ours", "own"])
def test_resumed_equals_uninterrupted(tmp_path, secure, how, schedule):
    def attempt(name, interruption=None):
        model = network(nn.BatchNorm1d(8), nn.Dropout(0.3))
        settings = Recipe(epochs=5, batch_size=4, schedule=schedule, ema=0.5, mc_dropout=2)
        with tracker.start(tmp_path / name, plugins=["checkpoint", Interrupt(interruption)]) as run:
            options = {"clients_per_round": 3, "proximal": 0.1, "aggregate": ServerMomentum()}
            federate(run, model, hospitals(6), blobs(9), settings, secure=secure, **options)
        return flat(model), tracker.load(tmp_path / name)

    expected, straight = attempt("straight")
    with pytest.raises((RuntimeError, SystemExit)):
        attempt("resumed", how)
    assert checkpoints.find(tmp_path / "resumed").step == (2 if how == "crash" else 3)
    weights, resumed = attempt("resumed")

    assert torch.equal(weights, expected)
    for name in ("loss", "train/loss", "valid/loss"):
        assert list(resumed.metric(name).steps) == [1, 2, 3, 4, 5]
        assert list(resumed.metric(name).values) == list(straight.metric(name).values)
    clients = [
        [(e.step, e.client, e.values) for e in events(r, ClientResult)] for r in (resumed, straight)
    ]
    assert clients[0] == clients[1]
    ends = events(resumed, RoundEnd)
    assert [each.step for each in ends] == [1, 2, 3, 4, 5]
    assert ends[-1].total.seconds == pytest.approx(sum(each.costs.seconds for each in ends))
    assert not events(resumed, tracker.events.Alert)


@pytest.mark.parametrize(
    ("settings", "multipliers"),
    [
        ({"schedule": "cosine"}, [(1 + math.cos(math.pi * s / 4)) / 2 for s in range(4)]),
        ({"schedule": "polynomial", "warmup_epochs": 2}, [0.5, 1, 1, 0.5]),
        ({"schedule": "step", "milestones": [1, 3]}, [1, 0.1, 0.1, 0.01]),
        ({"schedule": partial(StepLR, step_size=2, gamma=0.5)}, [1, 1, 0.5, 0.5]),
        ({"schedule": partial(ReduceLROnPlateau, mode="max", patience=0)}, [1, 1, 0.1, 0.01]),
    ],
)
def test_a_round_is_one_step_and_one_epoch_of_the_schedule(run_dir, settings, multipliers):
    data, settings = constant(0, 3), recipe(step=slope, batch_size=1, epochs=77, **settings)
    record = train(run_dir, Probe(), [data] * 2, settings, data, rounds=4, local_epochs=2)
    weights = [1, *record.metric("valid/loss").values]
    falls = [before - after for before, after in zip(weights, weights[1:], strict=False)]  # noqa: RUF007
    assert falls == pytest.approx([6 * 0.1 * each for each in multipliers], abs=1e-6)


def test_early_stop_the_best_checkpoint_and_the_test_set(run_dir):
    def step(model, batch):  # the weight falls by 0.1 a round, and validation wants 0.8
        return slope(model, batch) if model.training else (model.weight.sum() - 0.8).abs()

    model, data = Probe(), constant(0, 1)
    plugins = ["checkpoint", {"early_stop": {"patience": 2}}]
    record = train(
        run_dir, model, [data] * 2, recipe(step=step), data, plugins, rounds=9, test=data
    )
    assert [each.step for each in events(record, RoundEnd)] == [1, 2, 3, 4]
    assert record.best.step == 2
    assert list(record.metric("test/loss").values) == pytest.approx([0], abs=1e-6)
    assert model.weight.item() == pytest.approx(0.6)


def test_the_moving_average_and_the_validation_interval_count_rounds(run_dir):
    data, settings = constant(0, 1), recipe(step=slope, ema=0.5, valid_every_epochs=2)
    loss = train(run_dir, Probe(), [data] * 2, settings, data, rounds=3).metric("valid/loss")
    assert list(loss.steps) == [2, 3]
    assert list(loss.values) == pytest.approx([0.875, 0.7875])


def test_a_finished_run_goes_on_for_more_rounds(run_dir):
    model, clients = Probe(), [constant(0, 1)] * 2
    train(run_dir, Probe(), clients, recipe(step=slope), plugins=["checkpoint"], rounds=2)
    with tracker.start(run_dir, plugins=["checkpoint"], resume=True) as run:
        federate(run, model, clients, recipe=recipe(step=slope), rounds=3)
    assert model.weight.item() == pytest.approx(0.7)
    assert [each.step for each in events(tracker.load(run_dir), RoundEnd)] == [1, 2, 3]


def test_transfer_a_test_drive_and_a_trace(tmp_path):
    model, clients = Probe(), [constant(0, 1)] * 2
    train(tmp_path / "old", Probe(), clients, recipe(step=slope), plugins=["checkpoint"], rounds=2)
    transfer = Transfer(source=tmp_path / "old", start_epoch=3, carry_curve=True)
    settings = recipe(step=slope, epochs=4, transfer=transfer, test_drive=2, trace_steps=(3, 3))
    record = train(tmp_path / "new", model, clients, settings)
    assert model.weight.item() == pytest.approx(0.6)
    assert list(record.metric("train/loss").values) == pytest.approx([1, 0.9, 0.8, 0.7])
    traces = [each.name for each in events(record, Artifact)]
    assert traces == ["traces/test-drive.json", "traces/steps-3-3.json"]


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "secure"])
def test_no_update_outlives_the_next_clients_turn(run_dir, secure):
    seen, alive = [], []

    def watch(name, request, answer):
        transport.heard.clear()
        alive.append(sum(each() is not None for each in seen))
        seen.extend(weakref.ref(tensor) for tensor in answer.tensors.values())

    class Forgetful(Tapped):
        def ask(self, names, request, tensors):
            for name in names:
                held = [self.clients[name].answer(request, tensors)]
                watch(name, request, held[0])
                yield held.pop()

    transport = Forgetful(network(), hospitals(6), secure=secure)
    transport.serve(run_dir)
    assert len(seen) >= 6
    assert max(alive) == 0
