"""What a round computes. Expected values come from arithmetic or from plain torch."""

import copy
import math
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset, default_collate

import tracker
from support.federation import (
    IMPRINT,
    PLAIN_STEP,
    Broken,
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
from tracker.errors import ClientError
from tracker.events import ClientFailure, ClientResult, EpochEnd, RoundEnd
from tracker.training import Recipe, fit
from tracker.training.federated import weighted_mean


def descend(model, dataset, optimizer, steps=1):
    inputs, labels = dataset.tensors
    for _ in range(steps):
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        optimizer.step()


def test_one_client_equals_fit(tmp_path):
    recipe = Recipe(epochs=3, batch_size=8, lr=0.1, optimizer="sgd", momentum=0, device="cpu")
    central, federated = network(nn.BatchNorm1d(8)), network(nn.BatchNorm1d(8))
    with tracker.start(tmp_path / "fit", plugins=[]) as run:
        fit(run, central, blobs(30), recipe=recipe)
    record = train(tmp_path / "federate", federated, [blobs(30)], recipe)
    assert torch.equal(flat(federated), flat(central))
    losses = tracker.load(tmp_path / "fit").metric("train/loss").values
    assert list(record.metric("train/loss").values) == pytest.approx(list(losses))


def test_a_full_batch_step_on_each_client_equals_a_central_one(run_dir, count, secure):
    clients, model, central = hospitals(count), network(), network()
    pooled = TensorDataset(*map(torch.cat, zip(*(each.tensors for each in clients), strict=True)))
    descend(central, pooled, torch.optim.SGD(central.parameters(), lr=0.1), steps=2)
    train(run_dir, model, clients, rounds=2, secure=secure)
    assert (flat(model) - flat(network())).abs().max() > 1e-2
    assert (flat(model) - flat(central)).abs().max() < 2e-7


@pytest.mark.parametrize("weighting", ["examples", "equal"])
def test_a_round_copies_trains_afresh_averages_and_validates(run_dir, count, weighting):
    clients, valid, expected, losses = hospitals(count), blobs(20, seed=99), network(), []
    for _ in range(2):
        trained = [copy.deepcopy(expected) for _ in clients]
        for local, data in zip(trained, clients, strict=True):
            momentum = torch.optim.SGD(local.parameters(), lr=0.1, momentum=0.9, nesterov=True)
            descend(local, data, momentum, steps=3)
        weights = [len(data) if weighting == "examples" else 1 for data in clients]
        mean = sum(w * flat(local) for w, local in zip(weights, trained, strict=True)) / sum(
            weights
        )
        nn.utils.vector_to_parameters(mean.float(), expected.parameters())
        losses.append(cross_entropy(expected(valid.tensors[0]), valid.tensors[1]).item())

    model, recipe = network(), PLAIN_STEP.model_copy(update={"momentum": 0.9, "epochs": 2})
    record = train(run_dir, model, clients, recipe, valid, local_epochs=3, weighting=weighting)
    assert (flat(model) - flat(expected)).abs().max() < 1e-6
    assert list(record.metric("valid/loss").steps) == [1, 2]
    assert list(record.metric("valid/loss").values) == pytest.approx(losses, abs=1e-6)
    ends = [(e.type, e.step) for e in events(record, RoundEnd | EpochEnd)]
    assert ends == [("round_end", 1), ("epoch_end", 1), ("round_end", 2), ("epoch_end", 2)]


@pytest.mark.parametrize(
    ("high", "weighting", "mean", "rounded"),
    [(4, "examples", 3, 3), (5, "examples", 3.75, 4), (3, "equal", 1.5, 2)],
)
def test_buffers_are_averaged_and_integers_stay_integers(
    run_dir, count, secure, high, weighting, mean, rounded
):
    model, clients = Probe(), [constant(0, 1), constant(high, 3)] * (count // 2)
    train(run_dir, model, clients, IMPRINT, secure=secure, weighting=weighting)
    assert model.running_mean.item() == pytest.approx(mean, abs=1e-7)
    assert model.count.dtype == torch.int64
    assert model.count.item() == rounded


def test_the_loss_is_weighted_and_a_failure_is_an_event(run_dir, count, secure):
    clients = [constant(1.0, 10), constant(0.5, 30)] * (count // 2) + [Broken(torch.zeros(5))]
    record = train(run_dir, Probe(), clients, IMPRINT, secure=secure)
    assert list(record.metric("train/loss").values) == pytest.approx([0.625], abs=1e-8)
    [failure] = events(record, ClientFailure)
    assert (failure.client, failure.kind, failure.step) == (str(count), "error", 1)
    assert "OSError: scan-of-jane-doe.png is gone" in failure.message
    [end] = events(record, RoundEnd)
    assert (end.clients, end.failed, end.examples, end.secure) == (count, 1, 20 * count, secure)


def test_zero_total_weight_leaves_the_model_unchanged(run_dir, count, secure):
    model = network()
    record = train(run_dir, model, [blobs(0)] * count, min_clients=0, secure=secure)
    assert torch.equal(flat(model), flat(network()))
    assert record.status == "finished"
    assert [each.kind for each in events(record, ClientFailure)] == ["empty"] * count
    weightless = [({"w": torch.zeros(1)}, 0.0)] * count
    assert weighted_mean({"w": torch.ones(1)}, weightless)["w"].item() == 1


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_update_is_left_out_and_reported(run_dir, count, secure, bad):
    model, clients = Probe(), [constant(bad, 9), *[constant(0, 1), constant(4, 3)] * (count // 2)]
    record = train(run_dir, model, clients, IMPRINT, secure=secure)
    assert model.running_mean.item() == pytest.approx(3, abs=1e-7)
    assert list(record.metric("train/loss").values) == pytest.approx([3])
    [failure] = events(record, ClientFailure)
    assert (failure.client, failure.kind) == ("0", "non_finite")
    assert "running_mean" in failure.message


def test_too_few_clients_end_the_run_with_a_message(run_dir, count, secure):
    model, clients = network(), [*hospitals(count - 1), Broken(torch.zeros(5))]
    with pytest.raises(ClientError, match=f"needs {count} and 1 failed.*'{count - 1}'") as caught:
        train(run_dir, model, clients, min_clients=count, secure=secure)
    assert isinstance(caught.value.__cause__, OSError)
    assert torch.equal(flat(model), flat(network()))
    record = tracker.load(run_dir)
    assert record.status == "failed"
    assert [each.client for each in events(record, ClientFailure)] == [str(count - 1)]
    assert not events(record, ClientResult)


@pytest.mark.parametrize(
    ("secure", "good", "ending"),
    [
        (False, 0, "to resume"),
        (False, 1, "or lower min_clients to 1"),
        (True, 0, "to resume"),
        (True, 1, "never sums fewer than 2"),
        (True, 2, "or lower min_clients to 2"),
    ],
)
def test_lowering_min_clients_is_advised_only_where_it_helps(run_dir, secure, good, ending):
    clients = [*hospitals(good), *[Broken(torch.zeros(5))] * (3 - good)]
    with pytest.raises(ClientError, match=f"{ending}$"):
        train(run_dir, network(), clients, min_clients=3, secure=secure)


def test_a_client_with_senseless_labels_is_left_out(run_dir):
    clients = [TensorDataset(torch.ones(2, 4), torch.tensor(y)) for y in ([0, 1], [1, 2])]
    [failure] = events(train(run_dir, nn.Linear(4, 1), clients), ClientFailure)
    assert failure.client == "1"
    assert "has the labels 1, 2" in failure.message


def test_a_warm_up_beyond_the_rounds_is_warned_of(run_dir, caplog):
    train(run_dir, network(), hospitals(2), Recipe(warmup_epochs=3, device="cpu"), rounds=2)
    assert "warmup_epochs is 3 and rounds is 2" in caplog.text


class Clock:
    """Stands in for ``perf_counter``, so that times are exact on a loaded machine."""

    now = 0.0

    def __call__(self):
        return self.now


@pytest.mark.parametrize("remote", [False, True], ids=["in turn", "at once"])
def test_times_and_bytes_are_recorded_and_waiting_is_neither(run_dir, count, remote):
    clock = Clock()

    def taking(seconds, function):
        def slow(*args, **kwargs):
            clock.now += seconds
            return function(*args, **kwargs)

        return slow

    def collate(samples):
        """A batch that takes two seconds to reach the device."""
        return SimpleNamespace(to=taking(2, lambda _: default_collate(samples)))

    # Each access to the weights takes a second. A client checks, loads and copies them. The server
    # copies them and loads the mean, and in between it undoes what the clients did to its model.
    model = Probe()
    model.register_state_dict_pre_hook(taking(1, lambda *_: None))
    recipe = IMPRINT.model_copy(update={"step": taking(5, IMPRINT.step), "collate": collate})
    waiting = taking(1000, lambda *_: None)
    clients = [constant(index, index + 1) for index in range(count)]
    transport = Tapped(
        model, clients, recipe, waiting, remote, clock, rounds=2, client_metrics=True
    )
    record = transport.serve(run_dir, taking(7, weighted_mean))

    results = events(record, ClientResult)
    assert [(e.step, e.client, e.examples, e.values["loss"]) for e in results] == [
        (step, str(index), index + 1, index) for step in (1, 2) for index in range(count)
    ]
    each = {"compute_seconds": 5, "copy_seconds": 2, "communication_seconds": 3}
    bytes_ = {"bytes_up": 4 + 4 + 8, "bytes_down": 4 + 4 + 8}
    assert all(e.costs.model_dump() == {"seconds": 10} | each | bytes_ for e in results)
    in_a_row = 1 if remote else count
    whole = {name: value * in_a_row for name, value in each.items()}
    whole |= {name: value * count for name, value in bytes_.items()}
    whole["communication_seconds"] += 2 + 7
    whole["seconds"] = 1010 * count + 3 + 7
    first, second = events(record, RoundEnd)
    assert first.costs.model_dump() == first.total.model_dump() == whole
    assert second.total.model_dump() == {name: 2 * value for name, value in whole.items()}


def test_a_client_that_outlasts_the_timeout_is_left_out(run_dir):
    clock = Clock()

    def step(model, batch):
        clock.now += batch[0][0].item()
        return IMPRINT.step(model, batch)

    model, recipe = Probe(), IMPRINT.model_copy(update={"step": step})
    clients = [constant(61, 1), constant(2, 1)]
    record = Tapped(model, clients, recipe, clock=clock, timeout=60).serve(run_dir)
    assert [(e.client, e.kind) for e in events(record, ClientFailure)] == [("0", "no_answer")]
    assert model.running_mean.item() == 2


def test_sampling_draws_other_clients_each_round_and_only_they_count(run_dir, count, secure):
    model, clients = Probe(), [constant(index, 1) for index in range(count + 1)]
    record = train(run_dir, model, clients, IMPRINT, rounds=6, clients_per_round=2, secure=secure)
    results = events(record, ClientResult)
    drawn = [tuple(int(e.client) for e in results if e.step == step) for step in range(1, 7)]
    assert all(len(set(pair)) == 2 for pair in drawn)
    assert len(set(drawn)) > 1
    assert list(record.metric("train/loss").values) == pytest.approx([sum(p) / 2 for p in drawn])
    assert model.running_mean.item() == pytest.approx(sum(drawn[-1]) / 2)


def test_fedprox_adds_the_proximal_term(run_dir):
    data, expected, start = blobs(20), network(), network()
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for _ in range(4):
        pairs = zip(expected.parameters(), start.parameters(), strict=True)
        distance = sum((now - then.detach()).square().sum() for now, then in pairs)
        optimizer.zero_grad()
        (cross_entropy(expected(data.tensors[0]), data.tensors[1]) + 3 / 2 * distance).backward()
        optimizer.step()
    train(run_dir, model := network(), [data], local_epochs=4, proximal=3)
    assert (flat(model) - flat(expected)).abs().max() < 1e-6


def test_the_rule_can_be_replaced(run_dir):
    def median(current, updates):
        kept = [weights for weights, _ in updates]
        return {
            name: torch.stack([each[name] for each in kept]).median(0).values for name in current
        }

    model, clients = Probe(), [constant(value, 2) for value in (1, 1000, 2)]
    train(run_dir, model, clients, IMPRINT, aggregate=median)
    assert (model.running_mean.item(), model.count.item()) == (2, 2)


def test_a_rule_that_reads_one_update_still_accounts_for_every_client(run_dir):
    model, clients = Probe(), [constant(value, 2) for value in (7, 8, math.nan)]
    record = train(run_dir, model, clients, IMPRINT, aggregate=lambda _, each: next(each)[0])
    assert model.running_mean.item() == 7
    assert [(e.clients, e.failed) for e in events(record, RoundEnd)] == [(2, 1)]


def test_frozen_blocks_masks_and_tied_weights_survive(run_dir, secure):
    def build():
        model = network(nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 8))
        model[3].weight = model[2].weight
        model[0].weight.data *= 1e-9  # below what fixed point can hold
        model.register_buffer("mask", torch.tensor([0.0, -math.inf]))
        return model

    model, before = build(), build().state_dict()
    recipe = PLAIN_STEP.model_copy(update={"freeze": ("0", "1")})
    record = train(run_dir, model, hospitals(3), recipe, secure=secure)
    same = {name for name, now in model.state_dict().items() if torch.equal(now, before[name])}
    assert {name for name in before if name[0] in "01m"} <= same
    assert "5.weight" not in same
    assert all(each.requires_grad for each in model.parameters())
    sent = 8 * 8 + 8 + 8 + 8 * 3 + 3
    assert events(record, ClientResult)[0].costs.bytes_up == sent * (8 if secure else 4)


@pytest.mark.gpu
def test_cuda_gives_the_cpu_result_and_times_its_copies(tmp_path, secure):
    on_cpu, on_gpu = network(nn.BatchNorm1d(8)), network(nn.BatchNorm1d(8))
    train(tmp_path / "cpu", on_cpu, hospitals(6), secure=secure)
    began, recipe = time.perf_counter(), PLAIN_STEP.model_copy(update={"device": "cuda"})
    record = train(tmp_path / "gpu", on_gpu, hospitals(6), recipe, blobs(9), secure=secure)
    assert (flat(on_gpu).cpu() - flat(on_cpu)).abs().max() < 1e-4
    assert 0 < events(record, RoundEnd)[0].costs.copy_seconds < time.perf_counter() - began
