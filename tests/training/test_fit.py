"""What ``fit`` records, how it feeds and scores a model, and what it refuses."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.data import ChainDataset, DataLoader, Subset, TensorDataset

import tracker
from support.fitting import (
    At,
    Augmented,
    assert_identical,
    blobs,
    events,
    mlp,
    noisy_mlp,
    points,
    trained,
)
from support.processes import wait_for
from tracker.errors import CheckpointError, UsageError
from tracker.training import Recipe, fit
from tracker.training._loaders import Batches


def steps_of(folder, name):
    return [step for step, _ in points(folder)[name]]


def loss_of(model, data):
    x, y = data.tensors
    return functional.cross_entropy(model(x), y).item()


def test_fit_equals_a_hand_written_loop(run_dir):
    train, valid, model = blobs(20), blobs(11, 1), mlp()
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
    for _ in range(2):
        for x, y in DataLoader(train, batch_size=8):
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    fitted = trained(run_dir, mlp(), train, valid, epochs=2, batch_size=8, lr=0.01, shuffle=False)

    assert_identical(fitted, model)
    found = points(run_dir)
    assert found["loss"] == list(enumerate(losses, 1))
    assert found["train/loss"][0] == (3, pytest.approx(np.average(losses[:3], weights=[8, 8, 4])))
    assert found["valid/loss"][-1] == (6, pytest.approx(loss_of(model, valid)))
    hits = int((model(valid.tensors[0]).argmax(1) == valid.tensors[1]).sum())
    assert found["valid/accuracy"][-1] == (6, pytest.approx(hits / 11))
    assert not fitted.training
    config = tracker.load(run_dir).config
    assert (config["classes"], config["recipe"]["lr"]) == (3, 0.01)


def test_the_default_recipe_with_the_default_plugins(run_dir):
    with tracker.start(run_dir, config={"classes": ["a", "b", "c"]}) as run:
        fit(run, mlp(), blobs(70), blobs(9))
    assert steps_of(run_dir, "valid/accuracy") == list(range(2, 21, 2))
    record = tracker.load(run_dir)
    assert (record.status, record.best.name, record.config["classes"]) == (
        "finished",
        "valid/loss",
        ["a", "b", "c"],
    )


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 4), st.integers(1, 5), st.booleans())
def test_ranks_and_pieces_divide_each_batch_exactly(size, batch_size, world, accumulate, drop_last):
    data = TensorDataset(torch.arange(size))
    recipe = Recipe(batch_size=batch_size, accumulate=accumulate, drop_last=drop_last)
    ranks = [Batches(data, recipe, rank, world) for rank in range(world)]
    order = next(iter(Batches(data, Recipe(batch_size=size)).training(1)))[0].tolist()
    assert sorted(order) == list(range(size))
    batches = [order[start : start + batch_size] for start in range(0, size, batch_size)]
    expected = [each for each in batches if len(each) == batch_size or not drop_last]

    found, pending = [], []
    for index, loaded in enumerate(zip(*(rank.training(1) for rank in ranks), strict=True)):
        pieces = [rank.micro_batch(index) for rank in ranks]
        assert pieces[0].samples > 0
        for micro_batch, (samples,) in zip(pieces, loaded, strict=True):
            pending += samples.tolist() if micro_batch.samples else []
        if pieces[0].last:
            assert {micro_batch.total for micro_batch in pieces} == {len(pending)}
            found, pending = [*found, pending], []
    assert found == expected
    assert [i for (part,) in ranks[0].evaluation() for i in part.tolist()] == list(range(size))


def test_the_seed_decides_a_new_order_for_each_epoch(tmp_path):
    def orders(name, seed):
        trained(tmp_path / name, mlp(), data := Augmented(12), epochs=2, batch_size=5, seed=seed)
        return data.loaded[:12], data.loaded[12:]

    first, second = orders("a", 1)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(12))
    assert orders("b", 1) == (first, second) != orders("c", 2)
    assert points(tmp_path / "a") == points(tmp_path / "b")


def test_every_kind_of_dataset_trains_alike(tmp_path):
    rows = [7, 3, -1, 0, 5, 2, 8]
    whole = blobs(10)
    pairs = [whole[row] for row in rows]
    kinds = {
        "tensors": TensorDataset(*whole[rows]),
        "subset": Subset(whole, rows),
        "nested": Subset(Subset(whole, rows), range(7)),
        "list": pairs,
        "numpy": [(x.numpy(), int(y)) for x, y in pairs],
        "column": [(x, y.int()[None]) for x, y in pairs],
    }
    models = [
        trained(tmp_path / name, mlp(), data, batch_size=3, epochs=2)
        for name, data in kinds.items()
    ]
    models.append(trained(tmp_path / "workers", mlp(), pairs, batch_size=3, epochs=2, workers=2))
    for model in models[1:]:
        assert_identical(model, models[0])


@pytest.mark.parametrize("batch_size", [3, 16, 24])
def test_sliced_batches_are_aligned_and_may_be_changed_in_place(batch_size):
    data, shift = blobs(100), torch.zeros(4, requires_grad=True)
    batches = list(Batches(data, Recipe(batch_size=batch_size, shuffle=False)).training(1))
    assert {tensor.data_ptr() % 64 for batch in batches for tensor in batch} == {0}
    assert torch.equal(torch.cat([x for x, _ in batches]), data.tensors[0])
    for x, _ in batches:
        x.add_(shift + 1).sum().backward()
    assert shift.grad.tolist() == [100] * 4
    assert torch.equal(data.tensors[0], blobs(100).tensors[0])


def test_a_lazy_or_compiled_model(tmp_path):
    lazy = nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.Linear(8, 3))
    options = {"epochs": 6, "lr": 0.1, "ema": 0.5, "freeze": "2.bias", "plugins": ["checkpoint"]}
    with pytest.raises(UsageError, match="call it on a batch first"):
        trained(tmp_path / "refused", lazy, blobs(4), **options)
    trained(tmp_path / "simple", lazy, blobs(4), epochs=1, plugins=["checkpoint"])
    for name, model in {"lazy": lazy, "compiled": torch.compile(mlp(), backend="eager")}.items():
        trained(tmp_path / name, model, blobs(128), blobs(64, 1), **options)
        assert points(tmp_path / name)["valid/accuracy"][-1][1] > 0.8
        tracker.checkpoints.restore(tmp_path / name, model=mlp(), ema=mlp())


def test_workers_augment_each_batch_differently_whatever_their_number():
    def loaded(workers, epoch):
        batches = Batches(Subset(Augmented(1), [0] * 4), Recipe(batch_size=1, workers=workers))
        return [x.sum().item() for x, _ in batches.training(epoch)]

    assert loaded(1, 1) == loaded(2, 1)
    assert len({*loaded(2, 1), *loaded(2, 2)}) == 8


@pytest.mark.parametrize(
    ("logits", "targets", "loss"),
    [
        ([[math.log(3)], [math.log(3)]], [1, 0], -math.log(3 / 4 * 1 / 4) / 2),
        (
            [[math.log(3), 0]] * 2,
            [[1, 0], [0.25, 0.75]],
            -(1.25 * math.log(3 / 4) + 0.75 * math.log(1 / 4)) / 2,
        ),
    ],
)
def test_one_logit_and_soft_targets(run_dir, logits, targets, loss):
    data = TensorDataset(torch.tensor(logits), torch.tensor(targets))
    trained(run_dir, nn.PReLU(), data, data, epochs=1)
    found = points(run_dir)
    assert (found["valid/loss"], found["valid/accuracy"]) == (
        [(1, pytest.approx(loss))],
        [(1, 0.5)],
    )
    assert tracker.load(run_dir).config["classes"] == 2


def test_a_step_function_gets_the_collated_batch_and_callbacks_see_it_too(run_dir):
    class Seen:
        @tracker.hookimpl
        def on_step(self, run, progress):
            self.batch, self.attached = progress.batch, dict(run.attached)
            self.gradient = self.attached["model"].bias.grad.item()

    def step(model, batch):
        return {
            "loss": model(torch.zeros(1)).sum(),
            "letters": len(batch["text"]),
            "training": model.training,
        }

    def collate(words):
        return {"text": "".join(words)}

    model, seen = nn.Linear(1, 1), Seen()
    trained(
        run_dir, model, ["a", "bc"], ["def"], plugins=[seen], epochs=1, step=step, collate=collate
    )
    found = {name: values[0][1] for name, values in points(run_dir).items()}
    assert (found["letters"], found["train/training"], found["valid/training"]) == (3, 1, 0)
    assert (seen.batch, seen.gradient) == ({"text": "def"}, 1)
    assert seen.attached["model"] is model
    assert isinstance(seen.attached["optimizer"], torch.optim.Adam)


def test_a_last_batch_of_one_sample_does_not_break_batch_norm(run_dir):
    model = trained(run_dir, noisy_mlp(), blobs(9), epochs=2, batch_size=4)
    assert steps_of(run_dir, "loss") == [1, 2, 3, 4, 5, 6]
    assert model[1].num_batches_tracked == 4


@pytest.mark.parametrize(
    ("recipe", "steps"),
    [
        ({"valid_every_epochs": 2}, [6, 12, 15]),
        ({"valid_every_steps": 4}, [4, 8, 12, 15]),
        ({"valid_every_steps": 5, "accumulate": 2}, [5, 10, 15]),
        ({"drop_last": True}, [2, 4, 6, 8, 10]),
    ],
)
def test_when_validation_runs(tmp_path, recipe, steps):
    options = {"epochs": 5, "batch_size": 4} | recipe
    validated = trained(tmp_path / "a", noisy_mlp(), blobs(10), blobs(5), **options)
    assert steps_of(tmp_path / "a", "valid/loss") == steps
    assert points(tmp_path / "a")["valid/loss"][-1][1] == pytest.approx(
        loss_of(validated, blobs(5))
    )
    assert_identical(validated, trained(tmp_path / "b", noisy_mlp(), blobs(10), **options))
    assert points(tmp_path / "a")["train/loss"] == points(tmp_path / "b")["train/loss"]


def contrary(size):
    """Data on which a model gets worse as it learns ``blobs``."""
    x, y = blobs(size).tensors
    return TensorDataset(x, (y + 1) % 3)


def test_the_test_set_is_scored_once_with_the_best_weights(tmp_path):
    options = {"valid": contrary(30), "test": blobs(9, 2), "epochs": 4, "lr": 0.1}
    last = trained(tmp_path / "kept", mlp(), blobs(30), plugins=["checkpoint"], **options)
    assert tracker.load(tmp_path / "kept").best.step == 1
    tracker.checkpoints.restore(tmp_path / "kept", "best", model=(best := mlp()))
    assert points(tmp_path / "kept")["test/loss"] == [
        (1, pytest.approx(loss_of(best, blobs(9, 2))))
    ]
    assert_identical(last, tracker.checkpoints.read(tmp_path / "kept", "final")["model"])

    assert_identical(last, trained(tmp_path / "bare", mlp(), blobs(30), **options))
    assert points(tmp_path / "bare")["test/loss"] == [
        (4, pytest.approx(loss_of(last, blobs(9, 2))))
    ]


def test_a_damaged_best_checkpoint_is_not_passed_over(run_dir):
    def damage(run):
        wait_for(lambda: tracker.load(run.dir).best).path.write_bytes(b"")

    with pytest.raises(CheckpointError, match="damaged"):
        trained(
            run_dir,
            mlp(),
            blobs(30),
            contrary(30),
            test=blobs(9),
            plugins=["checkpoint", At(3, damage)],
            epochs=3,
            lr=0.1,
        )


def test_early_stop_ends_training_and_the_test_still_runs(run_dir):
    plugins = ["checkpoint", {"early_stop": {"patience": 2}}]
    trained(run_dir, mlp(), blobs(30), contrary(30), test=blobs(9), plugins=plugins, lr=0.1)
    assert steps_of(run_dir, "valid/loss") == [1, 2, 3]
    assert steps_of(run_dir, "test/accuracy") == [tracker.load(run_dir).best.step]


def test_a_score_function_sees_the_whole_set_and_picks_the_best(run_dir):
    scores, sizes = iter([0.2, 0.9, 0.4]), []

    def score(outputs, targets):
        sizes.append((tuple(outputs.shape), targets.tolist()))
        return np.float64(next(scores))

    recipe = {
        "epochs": 1,
        "batch_size": 4,
        "valid_every_steps": 1,
        "score": score,
        "score_mode": "max",
    }
    trained(run_dir, mlp(), blobs(12), blobs(7), plugins=["checkpoint"], **recipe)
    assert sizes == [((7, 3), blobs(7).tensors[1].tolist())] * 3
    best = tracker.load(run_dir).best
    assert (best.name, best.step, best.value) == ("valid/score", 2, 0.9)
    assert [name for name in points(run_dir) if "score" in name] == ["valid/score"]


def test_the_console_prints_the_scores(run_dir, capfd):
    scores = iter([0.25, 0.75])
    recipe = {"epochs": 1, "score": lambda *_: next(scores), "score_mode": "max"}
    trained(run_dir, mlp(), blobs(4), blobs(4), test=blobs(4), plugins=["console"], **recipe)
    lines = [line for line in capfd.readouterr().out.splitlines() if "  score" in line]
    assert [line.split(" ", 2)[2] for line in lines] == ["valid  score 0.25", "test  score 0.75"]


@pytest.mark.parametrize(("epochs", "warns"), [(0, False), (1, True), (2, False)])
def test_a_warm_up_that_never_ends_is_warned_of(run_dir, caplog, epochs, warns):
    trained(run_dir, mlp(), blobs(4), epochs=epochs, warmup_epochs=2)
    assert ("warmup_epochs is 2 and epochs is" in caplog.text) == warns


def test_a_value_of_the_step_can_be_the_score(run_dir):
    trained(
        run_dir,
        mlp(),
        blobs(30),
        blobs(30),
        plugins=["checkpoint"],
        epochs=4,
        lr=0.1,
        score="accuracy",
    )
    record = tracker.load(run_dir)
    assert (record.best.name, record.best.value) == (
        "valid/accuracy",
        max(record.metric("valid/accuracy").values),
    )


def test_predictions_are_saved_on_request(run_dir):
    valid = blobs(7)
    model = trained(
        run_dir, noisy_mlp(), blobs(8), valid, epochs=1, batch_size=4, save_predictions=True
    )
    (artifact,) = events(run_dir, "artifact")
    assert artifact.name == "predictions/valid-step-2.npz"
    saved = np.load(run_dir / artifact.path)
    np.testing.assert_allclose(saved["output"], model(valid.tensors[0]).detach(), atol=1e-6)
    assert saved["target"].tolist() == valid.tensors[1].tolist()


def test_monte_carlo_dropout_gives_the_mean_and_spread(run_dir):
    def step(model, batch):
        output = model(batch[0])
        return {"loss": output.mean(), "output": output}

    # The norm passes 1 on unchanged, and dropout makes that 0 or 2: the mean and spread are 1.
    model = nn.Sequential(nn.BatchNorm1d(50), nn.Dropout(0.5), nn.PReLU())
    data = TensorDataset(torch.ones(4, 50))
    trained(
        run_dir,
        model,
        data,
        data,
        epochs=1,
        lr=0,
        freeze=[0],
        step=step,
        mc_dropout=200,
        save_predictions=True,
    )
    found = points(run_dir)
    assert found["valid/loss"] == [(1, pytest.approx(1, abs=0.03))]
    assert found["valid/spread"] == [(1, pytest.approx(1, abs=0.01))]
    saved = np.load(run_dir / events(run_dir, "artifact")[0].path)
    share = saved["output"] / 2  # of the 200 passes that kept the value
    np.testing.assert_allclose(
        saved["spread"], 2 * np.sqrt(share * (1 - share) * 200 / 199), atol=1e-4
    )
    assert model[0].num_batches_tracked == 0
    torch.testing.assert_close(model(data.tensors[0]), data.tensors[0])


def optimizer_steps_in(folder, artifact):
    trace = json.loads((folder / artifact.path).read_text())
    return sum(event.get("name", "").startswith("Optimizer.step") for event in trace["traceEvents"])


def test_a_test_drive_changes_nothing(tmp_path):
    options = {
        "epochs": 2,
        "batch_size": 4,
        "ema": 0.5,
        "precision": "fp16",
        "plugins": ["checkpoint"],
    }
    driven = trained(tmp_path / "driven", noisy_mlp(), Augmented(8), test_drive=3, **options)
    assert_identical(driven, trained(tmp_path / "plain", noisy_mlp(), Augmented(8), **options))
    assert_identical(*(tracker.checkpoints.read(tmp_path / n)["ema"] for n in ("driven", "plain")))
    found = points(tmp_path / "driven")
    ((step, seconds),) = found.pop("test_drive/step_seconds")
    assert (step, seconds > 0, found) == (0, True, points(tmp_path / "plain"))
    (trace,) = events(tmp_path / "driven", "artifact")
    assert optimizer_steps_in(tmp_path / "driven", trace) == 3

    alone = trained(tmp_path / "alone", noisy_mlp(), blobs(8), epochs=0, test_drive=1)
    assert_identical(alone, noisy_mlp())


@pytest.mark.parametrize(("steps", "traced"), [((2, 4), 3), ((5, 99), 2)])
def test_a_range_of_steps_is_traced(run_dir, steps, traced):
    trained(run_dir, mlp(), blobs(12), epochs=2, batch_size=4, accumulate=2, trace_steps=steps)
    (trace,) = events(run_dir, "artifact")
    assert trace.name == "traces/steps-{}-{}.json".format(*steps)
    assert optimizer_steps_in(run_dir, trace) == traced


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": DataLoader(blobs(4), 8, drop_last=True)}, "the train loader has no batch"),
        ({"train": ChainDataset([])}, "train gave no batch in pass 1"),
        ({"valid": ChainDataset([])}, "valid gave no batch"),
        ({"train": blobs(4).tensors}, "give TensorDataset"),
        ({"train": None}, "train is a NoneType"),
        ({"valid": Recipe()}, "valid is a Recipe"),
        ({"test": []}, "test has no samples"),
        ({"train": TensorDataset(torch.ones(2, 4))}, r"pairs; for other data, give Recipe\(step"),
        ({"model": nn.GRU(4, 3)}, "the model gave a tuple"),
        ({"model": mlp}, "give a torch.nn.Module"),
        ({"recipe": {"lr": 1}}, "give Recipe"),
        ({"recipe": Recipe(drop_last=True)}, "leaves none of 4 samples"),
        ({"recipe": Recipe(freeze="stem")}, "freeze names 'stem'.*choose from: 0, 1, 2"),
        ({"recipe": Recipe(freeze="*")}, "no parameter to train"),
        ({"recipe": Recipe(device="gpu")}, "device is 'gpu'"),
        ({"recipe": Recipe(device="cuda:99")}, "cuda:99 is needed"),
        ({"recipe": Recipe(step=lambda model, batch: model(batch[0]))}, r"of shape \(4, 3\)"),
        ({"recipe": Recipe(step=lambda model, batch: None)}, "loss is None"),
        ({"recipe": Recipe(step=lambda model, batch: {"cost": 1})}, "no 'loss'"),
        ({"recipe": Recipe(score="acuracy", score_mode="max")}, "did you mean 'accuracy'"),
        (
            {"recipe": Recipe(step=lambda m, b: m(b[0]).sum(), save_predictions=True)},
            "under 'output'",
        ),
        ({"recipe": Recipe(optimizer=lambda parameters, lr: None)}, "return a torch optimizer"),
        (
            {"recipe": Recipe(score=lambda *_: {"auc": 1}, score_mode="max")},
            "score function <lambda> gave {'auc': 1}; return one number",
        ),
        ({"recipe": Recipe(score=lambda _, y: y, score_mode="max")}, r"values of shape \(4,\)"),
        ({"optimizer": "sgd"}, "set it in the recipe"),
        ({"scheduler": object()}, "needs the optimizer"),
    ],
)
def test_bad_input_names_cause_and_cure(run_dir, arguments, message):
    with pytest.raises(UsageError, match=message), tracker.start(run_dir, plugins=[]) as run:
        fit(run, **{"model": mlp(), "train": blobs(4), "valid": blobs(4)} | arguments)
