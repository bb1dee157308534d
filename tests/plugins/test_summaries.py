import logging
import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tracker
from tracker_plugins.summaries import _reductions as reductions


def of_type(folder, kind):
    return [event for event in tracker.load(folder).events() if event.type == kind]


def series(folder, name):
    metric = tracker.load(folder).metric(name)
    return dict(zip(map(int, metric.steps), map(float, metric.values), strict=True))


def small_net():
    return nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(0.3), nn.Flatten(), nn.Linear(8, 2)
    )


class Noise(nn.Module):
    def forward(self, images):
        return images.add_(torch.rand_like(images))


def train(folder, options, *, crash_at=None, epochs=3):
    """A user's own loop, four steps an epoch, that draws from all three generators."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model, augment = small_net(), Noise()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    data = TensorDataset(torch.rand(24, 1, 4, 4), torch.arange(24) % 2)
    plugins = [{"checkpoint": {"last_every_steps": 3}}]
    plugins += [] if options is None else [{"summaries": options}]
    with tracker.start(folder, plugins=plugins) as run:
        run.attach(model=model, optimizer=optimizer, augment=augment)
        for _ in run.epochs(epochs):
            for x, y in run.steps(DataLoader(data, 6, shuffle=True)):
                if run.step == crash_at:
                    raise RuntimeError("crash")
                x = augment(x.clone()) * (random.random() + np.random.rand())
                loss = nn.functional.cross_entropy(model(x), y)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                run.log(loss=loss)
            for _ in run.steps([None], "valid"):
                run.log(loss=1.0)
    return model.state_dict()


def nosy(model, batch):
    random.random(), np.random.rand(), torch.rand(1)
    return {
        "logit": model(batch[0]).mean(),
        "exact": 0.1,
        "maps": model[0](batch[0])[:, :1],
        "picture": torch.ones(3, 2, 2),
        "labels": batch[1],
        "remark": "fine",
    }


def test_numbers_are_those_of_the_update_though_the_loop_clears_them(run_dir):
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[1.0, -2.0]])
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with tracker.start(run_dir, plugins=[{"summaries": {"every_steps": 1}}]) as run:
        run.attach(model=model, optimizer=optimizer)
        for x in run.steps([torch.tensor([3.0, 4.0])] * 2):
            model(x).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            run.log(loss=1.0)
    # The weights go from (1, -2) to (-2, -6) to (-3.5, -8).
    assert series(run_dir, "summary/lr") == {1: 1.0, 2: 0.5}
    assert series(run_dir, "summary/gradient_l2") == {1: 5.0, 2: 5.0}
    assert series(run_dir, "summary/weights_l1") == {1: 8.0, 2: 11.5}
    assert series(run_dir, "summary/weights_l2") == {1: math.sqrt(40), 2: math.sqrt(76.25)}
    assert of_type(run_dir, "pass_end")[0].means == {"loss": 1.0}


@pytest.mark.parametrize("fused", [False, True])
def test_the_gradient_is_unscaled(run_dir, fused):
    model, scaler = nn.Linear(2, 1, bias=False), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with tracker.start(run_dir, plugins=[{"summaries": {"every_steps": 1}}]) as run:
        run.attach(model=model, optimizer=optimizer)
        for x in run.steps([torch.tensor([3.0, 4.0])]):
            scaler.scale(model(x)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert series(run_dir, "summary/gradient_l2") == {1: 5.0}


def test_tail_scores():
    # Deviations: sqrt(2 * 100 / 20) = 3.16, so both tens are in both tails; and 1, with none.
    spiky, flat = torch.tensor([[10.0, -10.0] + [0.0] * 18]), torch.tensor([[1.0, -1.0]])
    bias, constant = torch.tensor([100.0] + [0.0] * 99), torch.ones(2, 2)
    values = reductions.weight_statistics([spiky, flat, bias, constant])
    assert values["tail_95"] == pytest.approx((2 / (0.05 * 20) + 0) / 2)
    assert values["tail_99"] == pytest.approx((2 / (0.01 * 20) + 0) / 2)
    gaussian = torch.randn(1000, 1000, generator=torch.Generator().manual_seed(0))
    values = reductions.weight_statistics([gaussian * 0.02])
    assert (values["tail_95"], values["tail_99"]) == pytest.approx((1, 1), abs=0.04)


@settings(max_examples=40)
@given(st.lists(st.lists(st.floats(width=32), min_size=1, max_size=9), min_size=1, max_size=3))
def test_a_histogram_in_slices_accounts_for_every_value(lists):
    event = reductions.histogram("w", [torch.tensor(each) for each in lists], 5, part=4)
    values = [value for each in lists for value in each]
    finite = [value for value in values if math.isfinite(value)]
    assert (sum(event.counts), event.non_finite) == (len(finite), len(values) - len(finite))
    assert len(event.edges) == len(event.counts) + 1
    assert event.sum_squares == pytest.approx(sum(value**2 for value in finite))
    if finite:
        assert (event.edges[0], event.edges[-1]) == (min(finite), max(finite))


def test_slices_give_the_whole_tensors_figures():
    weights = np.random.default_rng(0).laplace(size=(reductions.SLICE_SIZE // 4, 10))
    values = reductions.weight_statistics([torch.tensor(weights)])
    assert values["weights_l1"] == pytest.approx(np.abs(weights).sum())
    assert values["tail_95"] == pytest.approx((abs(weights) > 1.96 * weights.std()).mean() / 0.05)
    event = reductions.histogram("w", [torch.tensor(weights)], 6)
    assert event.counts == np.histogram(weights, 6)[0].tolist()


@pytest.mark.parametrize(
    ("options", "steps"),
    [({}, [1, 5, 9]), ({"every_epochs": 2}, [5]), ({"every_steps": 6}, [6, 12])],
)
def test_intervals_and_the_last_weights(run_dir, options, steps):
    calls = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("backward", "dot", "add_"):
                calls.append(function.__name__)
            return function(*args, **(kwargs or {}))

    with Spy():
        train(run_dir, options)
    assert list(series(run_dir, "summary/gradient_l2")) == steps
    # Gradients are reduced between the backward pass and the update, on those steps only.
    assert " ".join(calls).count("backward dot") == len(steps)
    histograms = [e.step for e in of_type(run_dir, "histogram") if e.name == "weights/4"]
    assert histograms == sorted({*steps, 12})


def test_training_is_undisturbed_and_a_resume_gives_the_same_summaries(tmp_path):
    options = {"every_epochs": 1, "every_steps": 7, "debug": nosy}
    plain = train(tmp_path / "plain", None)
    watched = train(tmp_path / "watched", options)
    for step in (5, 8):  # the next step after each checkpoint, 5 and 7, is due
        with pytest.raises(RuntimeError, match="crash"):
            train(tmp_path / "resumed", options, crash_at=step)
    resumed = train(tmp_path / "resumed", options)
    for name, tensor in plain.items():
        assert torch.equal(tensor, watched[name]) and torch.equal(tensor, resumed[name]), name
    for kind in ("metrics", "histogram", "image", "text"):
        first, second = (
            [event.model_dump(exclude={"time"}) for event in of_type(tmp_path / folder, kind)]
            for folder in ("watched", "resumed")
        )
        assert first == second != []


def test_images_debug_values_and_the_graph(run_dir):
    train(run_dir, {"debug": nosy}, epochs=2)
    images = {event.name: event for event in of_type(run_dir, "image") if event.step == 1}
    four = [f"{name}/{i}" for name in ("input", "augmented", "debug/maps") for i in range(4)]
    assert list(images) == [*four, "debug/picture/0"]
    assert images["input/0"].path != images["augmented/0"].path
    assert Image.open(run_dir / images["input/0"].path).size == (4, 4)
    sizes = {event.name: sum(event.counts) for event in of_type(run_dir, "histogram")}
    assert sizes == {
        "weights/0": 20,
        "weights/1": 4,
        "weights/4": 18,
        "input/values": 64,
        "augmented/values": 64,
        "debug/labels": 6,
        "debug/maps/values": 16,
        "debug/picture/values": 12,
    }
    assert series(run_dir, "debug/exact") == {1: 0.1, 5: 0.1}
    (graph,) = [event.text for event in of_type(run_dir, "text") if event.name == "graph/model"]
    assert ["_0", "Conv2d", "input_1", "6x2x2x2", "20"] in [
        row.split() for row in graph.split("\n")
    ]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))])
        self.gain = nn.Parameter(torch.ones(1))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.layers[0](x) if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("depth", "blocks"), [(1, ["gain", "layers.0"]), (2, ["gain", "layers.0.0", "layers.0.1"])]
)
def test_a_wrapped_model_that_cannot_be_traced_is_listed_and_never_run(run_dir, depth, blocks):
    model = Branching()
    with tracker.start(run_dir, plugins=[{"summaries": {"every_steps": 1, "depth": depth}}]) as run:
        run.attach(net=nn.DataParallel(model), mean=torch.optim.swa_utils.AveragedModel(model))
        for _ in run.steps([torch.ones(2)]):
            pass
    assert [event.name for event in of_type(run_dir, "histogram")] == [
        f"weights/{block}" for block in blocks
    ]
    assert [event.text for event in of_type(run_dir, "text")] == [repr(model)]
    assert model.calls == 0


def test_a_failing_debug_function_costs_only_its_own_values(run_dir, caplog):
    with caplog.at_level(logging.WARNING, "tracker"):
        train(run_dir, {"debug": "math:sqrt"})
    assert caplog.text.count("debug raised") == 1
    assert list(series(run_dir, "summary/lr")) == [1, 5, 9]


def test_no_model_is_said_and_no_hook_stays(run_dir, caplog):
    from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks

    before = len(hooks)
    with tracker.start(run_dir, plugins=["summaries"]):
        assert len(hooks) == before + 1
    assert len(hooks) == before
    assert "run.attach(model=model)" in caplog.text


@pytest.mark.gpu
def test_ordinary_steps_do_not_wait_for_the_gpu(run_dir):
    model = small_net().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with tracker.start(run_dir, plugins=[{"summaries": {"every_steps": 5}}]) as run:
        run.attach(model=model, optimizer=optimizer)
        try:
            for x in run.steps([torch.rand(6, 1, 4, 4, device="cuda")] * 5):
                torch.cuda.set_sync_debug_mode("error" if 1 < run.step < 5 else "default")
                model(x).sum().backward()
                optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    expected = math.sqrt(sum(p.double().square().sum().item() for p in model.parameters()))
    assert series(run_dir, "summary/weights_l2") == {5: pytest.approx(expected)}
