"""The recipe's formulas, seen through ``fit``, against values worked out by hand."""

import math
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import tracker
from support.fitting import At, assert_identical, blobs, mlp, noisy_mlp, points, trained
from tracker.errors import UsageError
from tracker.training import Recipe, Transfer, fit


class Weights(nn.Module):
    """With the step ``linear``, the gradient of each weight is the batch's mean sample."""

    def __init__(self, *values):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(values, dtype=torch.float64))


def linear(model, batch):
    return (batch[0] * model.weight).sum(1).mean()


def descend(folder, start, gradients, **recipe):
    """The weights after one update for each of ``gradients``."""
    data = TensorDataset(torch.tensor(gradients, dtype=torch.float64))
    recipe = {"epochs": 1, "batch_size": 1, "shuffle": False, "step": linear} | recipe
    return trained(folder, Weights(*start), data, **recipe).weight.tolist()


PLAIN = {"optimizer": "sgd", "momentum": 0}


def rates(folder, **recipe):
    """The rate of each update, from how far a gradient of 1 moves a weight. An epoch has two."""
    model, seen = Weights(0.0), [0.0]
    size = recipe.setdefault("batch_size", 2)
    data = TensorDataset(torch.ones(size + 1, 1))
    watch = At(None, lambda _: seen.append(model.weight.item()))
    trained(folder, model, data, plugins=[watch], **{"lr": 1, "step": linear} | PLAIN | recipe)
    return (-np.diff(seen)).tolist()


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ({"epochs": 2}, [1, 1, 1, 1]),
        ({"epochs": 3, "warmup_epochs": 2}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"epochs": 2, "warmup_epochs": 1.4}, [1 / 3, 2 / 3, 1, 1]),
        ({"epochs": 1, "warmup_epochs": 4, "schedule": "cosine"}, [0.125, 0.25]),
        (
            {"epochs": 4, "schedule": "step", "milestones": [1, 3]},
            [1, 1, 0.1, 0.1, 0.1, 0.1, 0.01, 0.01],
        ),
        (
            {"epochs": 3, "schedule": "step", "milestones": 2, "factor": 0.5, "warmup_epochs": 1},
            [0.5, 1, 1, 1, 0.5, 0.5],
        ),
        (
            {"epochs": 3, "schedule": "exponential"},
            [1, 0.984650, 0.969536, 0.954654, 0.94, 0.925571],
        ),
        (
            {
                "epochs": 3,
                "schedule": "exponential",
                "factor": 0.25,
                "every": 1,
                "warmup_epochs": 1,
            },
            [0.5, 1, 1, 0.5, 0.25, 0.125],
        ),
        ({"epochs": 2, "schedule": "polynomial"}, [1, 0.75, 0.5, 0.25]),
        (
            {"epochs": 3, "schedule": "polynomial", "power": 2, "warmup_epochs": 1},
            [0.5, 1, 1, 9 / 16, 1 / 4, 1 / 16],
        ),
        ({"epochs": 2, "schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447]),
        (
            {"epochs": 4, "schedule": "cosine", "restarts": 1, "warmup_epochs": 1},
            [0.5, 1, 1, 0.75, 0.25, 1, 0.75, 0.25],
        ),
        ({"epochs": 1, "linear_scaling": True, "batch_size": 64, "lr": 0.4}, [0.1, 0.1]),
        ({"epochs": 2, "schedule": "polynomial", "accumulate": 2}, [1, 0.75, 0.5, 0.25]),
    ],
)
def test_schedules(run_dir, recipe, expected):
    assert rates(run_dir, **recipe) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("interval", "expected"), [("step", [1, 0.5, 0.25, 0.125]), ("epoch", [1, 1, 0.5, 0.5])]
)
def test_own_scheduler(run_dir, interval, expected):
    halving = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    assert rates(run_dir, epochs=2, schedule=halving, scheduler_interval=interval) == expected


def test_own_optimizer_with_groups_and_a_plateau_scheduler(run_dir):
    model, data = mlp(), blobs(8)
    groups = [{"params": model[0].parameters(), "lr": 0.0}, {"params": model[2].parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.01)
    # Nothing improves by 100, so each validation after the first halves the rate.
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=0, threshold=100, threshold_mode="abs"
    )
    with tracker.start(run_dir, plugins=[]) as run:
        fit(run, model, data, data, Recipe(epochs=3), optimizer=optimizer, scheduler=plateau)
    assert [group["lr"] for group in optimizer.param_groups] == [0, 0.0025]
    assert_identical(model[0].cpu(), mlp()[0])


ROOT = math.sqrt


@pytest.mark.parametrize(
    ("recipe", "moved"),
    [
        # Gradients 2, then 1. Velocities 2 and 2.8; Nesterov adds 0.9 of each to the gradient.
        ({"optimizer": "sgd"}, 3.8 + 3.52),
        # Mean squares 0.4 and 0.46; the first step comes again through the momentum.
        ({"optimizer": "rmsprop"}, 1.9 * 2 / ROOT(0.4) + 1 / ROOT(0.46)),
        ({"optimizer": "adam"}, 1 + (0.28 / 0.19) / ROOT(0.004996 / 0.001999)),
        # Second moments 2 and 1.5, corrected by 1/2 and 3/4. AMSGrad keeps the 2.
        ({"betas": (0, 0.5), "eps": 1}, 2 / 3 + 1 / (ROOT(2) + 1)),
        ({"betas": (0, 0.5), "amsgrad": True}, 1 + 1 / ROOT(2 / 0.75)),
        # Coupled: the gradients become 2 + 1 and 1 + 0.925.
        ({"betas": (0, 0), "eps": 1, "weight_decay": 1}, 3 / 4 + 1.925 / 2.925),
        # 1 -> 0.9 - 0.1 -> 0.72 - 0.1.
        ({"optimizer": "adamw", "betas": (0, 0), "weight_decay": 1}, 3.8),
        ({"optimizer": "adamw", "betas": (0, 0)}, 2),
        ({"optimizer": "torch.optim:Adagrad"}, 1 + 1 / ROOT(5)),
    ],
)
def test_optimizers(run_dir, recipe, moved):
    assert descend(run_dir, [1.0], [[2], [1]], lr=0.1, **recipe) == pytest.approx([1 - 0.1 * moved])


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ({}, [2.7, -3.6, 0]),
        ({"decay_kind": "l1"}, [2.9, -3.9, 0]),
        ({"decay_kind": "pseudo_huber", "huber_delta": 4}, [3 - 0.3 / 1.25, -4 + 0.4 / ROOT(2), 0]),
        ({"warmup_epochs": 2, "lr": 2}, [2.85, -3.8, 0]),
        ({"warmup_epochs": 2, "lr": 2, "decay_scheduled": False}, [2.7, -3.6, 0]),
        ({"linear_scaling": True, "batch_size": 512, "lr": 0.5}, [2.4, -3.2, 0]),
        (
            {"schedule": partial(torch.optim.lr_scheduler.ConstantLR, factor=0.5), "lr": 2},
            [2.85, -3.8, 0],
        ),
    ],
)
def test_decay_follows_the_update(run_dir, recipe, expected):
    recipe = PLAIN | {"lr": 1, "decay": 0.1} | recipe  # the update itself gives 3, -4 and 0
    assert descend(run_dir, [4.0, -3.0, 1.0], [[1, 1, 1]], **recipe) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("decay_all", "halved"),
    [
        (False, {"0.weight", "5.weight"}),
        (True, {f"{i}.{k}" for i in "015" for k in ("weight", "bias")} | {"6.weight", "6.bias"}),
    ],
)
def test_biases_and_norms_decay_only_if_asked_and_frozen_blocks_never(run_dir, decay_all, halved):
    model = nn.Sequential(*noisy_mlp(), nn.Linear(3, 3), nn.LayerNorm(3))
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    trained(run_dir, model, blobs(8), epochs=1, lr=0, decay=0.5, decay_all=decay_all, freeze=[4])
    found = {name: each.unique().item() for name, each in model.named_parameters()}
    assert found == {name: 0.5 if name in halved else 1 for name in found}


@pytest.mark.parametrize("scaling", [{}, {"loss_scale": 1024}, {"precision": "fp16"}])
def test_clipping_is_by_the_global_norm_of_the_true_gradient(run_dir, scaling):
    # The first gradient has norm 5, and the second is within the limit.
    found = descend(run_dir, [0.0, 0.0], [[3, 4], [0.1, 0]], lr=1, clip_norm=1, **PLAIN, **scaling)
    assert found == pytest.approx([-0.7, -0.8], abs=1e-6)


@pytest.mark.parametrize(("loss_scale", "after"), [(None, 32768), (8, 8)])
def test_an_overflow_skips_the_update_and_lowers_only_a_dynamic_scale(run_dir, loss_scale, after):
    recipe = PLAIN | {"lr": 1, "precision": "fp16", "loss_scale": loss_scale}
    assert descend(run_dir, [1.0], [[math.inf], [2]], plugins=["checkpoint"], **recipe) == [-1]
    assert tracker.checkpoints.read(run_dir)["scaler"]["scale"] == after


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)],
)
def test_mixed_precision_learns_with_full_precision_weights(run_dir, precision, dtype):
    model, seen = mlp(), set()
    model.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    trained(
        run_dir,
        model,
        blobs(200),
        blobs(100, 1),
        epochs=8,
        lr=0.05,
        precision=precision,
        save_predictions=True,
    )
    assert seen == {dtype}
    assert model[0].weight.dtype == torch.float32
    assert points(run_dir)["valid/accuracy"][-1][1] > 0.85


@pytest.mark.parametrize("accumulate", [1, 2, 3, 50])
def test_uneven_pieces_add_up_to_the_batch(run_dir, accumulate):
    samples = [[1], [2], [3], [4], [10], [6], [8]]  # two batches, with means 4 and 7
    found = descend(run_dir, [1.0], samples, batch_size=5, accumulate=accumulate, lr=1, **PLAIN)
    assert found == pytest.approx([-10])
    np.testing.assert_allclose(points(run_dir)["loss"], [(1, 4), (2, -21)])
    np.testing.assert_allclose(points(run_dir)["train/loss"], [(2, (5 * 4 - 2 * 21) / 7)])


@pytest.mark.parametrize("count", [int, torch.tensor])
def test_pieces_are_weighed_by_the_steps_own_count(run_dir, count):
    def tokens(model, batch):
        return {"loss": linear(model, batch), "n": count(int(batch[0].item()))}

    found = descend(
        run_dir, [1.0], [[1], [3]], step=tokens, batch_size=2, accumulate=2, lr=1, **PLAIN
    )
    assert found == pytest.approx([1 - (1 * 1 + 3 * 3) / 4])
    assert points(run_dir)["loss"] == [(1, 2.5)]


@pytest.mark.parametrize(("evaluate_ema", "loss"), [(True, 2.25), (False, 0)])
def test_the_moving_average_is_saved_and_evaluated(run_dir, evaluate_ema, loss):
    # The weights go 4, 0, 0, so the average goes 4, 3, 2.25.
    options = {"valid": TensorDataset(torch.ones(1, 1)), "plugins": ["checkpoint"], "lr": 1}
    assert descend(
        run_dir, [4.0], [[4], [0]], ema=0.75, evaluate_ema=evaluate_ema, **options, **PLAIN
    ) == [0]
    assert points(run_dir)["valid/loss"] == [(2, loss)]
    tracker.checkpoints.restore(run_dir, ema=(model := Weights(0.0)))
    assert model.weight.item() == 2.25


def test_the_moving_average_covers_statistics_and_copies_other_buffers(run_dir):
    model = nn.Sequential(nn.BatchNorm1d(2, momentum=1))
    model.register_buffer("mask", torch.tensor(-math.inf))
    data = TensorDataset(torch.tensor([[2.0, 0], [6, 0]]), torch.tensor([0, 1]))
    trained(run_dir, model, data, epochs=1, ema=0.75, plugins=["checkpoint"])
    average = tracker.checkpoints.read(run_dir)["ema"]
    assert average["0.running_mean"].tolist() == [1, 0]
    assert (average["0.num_batches_tracked"], average["mask"]) == (1, -math.inf)


def test_frozen_blocks_keep_weights_and_statistics(run_dir):
    model = trained(
        run_dir,
        noisy_mlp(),
        blobs(20),
        blobs(5),
        epochs=2,
        freeze=["[01]", "4.bias"],
        weight_decay=0.1,
    )
    before = noisy_mlp().state_dict()
    changed = {
        name for name, now in model.state_dict().items() if not torch.equal(now, before[name])
    }
    assert changed == {"4.weight"}
    assert all(each.requires_grad for each in model.parameters())
    (counts,) = (e for e in tracker.load(run_dir).events() if e.type == "parameters")
    assert (counts.trainable, counts.total) == (96, 160 + 64 + 99)


def test_compile_gives_the_same_training(tmp_path):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    eager = trained(tmp_path / "eager", mlp(), blobs(16), epochs=1, batch_size=8)
    with torch.compiler.set_stance(force_backend=backend):
        compiled = trained(
            tmp_path / "compiled", mlp(), blobs(16), epochs=1, batch_size=8, compile=True
        )
    assert len(graphs) == 1
    assert_identical(compiled, eager)
    assert points(tmp_path / "compiled") == points(tmp_path / "eager")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"epoch": 3}, "no setting 'epoch'; did you mean 'epochs'"),
        ({"lr": -1}, "lr is -1: .* greater than or equal to 0"),
        ({"lr": math.nan}, "lr is nan: .* finite"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"batch_size": 2.5}, "batch_size is 2.5"),
        ({"epochs": True}, "epochs is True: give a number"),
        ({"optimizer": "lion"}, "choose from: adam, adamw, sgd, rmsprop, a function"),
        ({"step": "nowhere:step"}, "cannot import 'nowhere:step'"),
        ({"step": "math:pi"}, "is a float"),
        ({"betas": (0.9, 1)}, "betas.1 is 1"),
        ({"ema": 1}, "ema is 1"),
        ({"compile": "fast"}, "compile is 'fast': choose from: true, false, default"),
        ({"schedule": "step"}, "needs milestones"),
        ({"milestones": [3]}, "set schedule to step"),
        ({"schedule": min, "warmup_epochs": 1}, "put it in your own"),
        ({"score": "auc"}, "set score_mode"),
        ({"score_mode": "max"}, "set score too"),
        ({"valid_every_steps": 5, "valid_every_epochs": 2}, "not both"),
        ({"trace_steps": (5, 2)}, "ends before it begins"),
        ({"transfer": {}}, "transfer.source is needed"),
        ({"transfer": {"source": "a", "nth": 0}}, "nth is 0"),
        ({"transfer": {"source": "a", "nth": 1, "checkpoint": "best"}}, "give one"),
        ({"transfer": {"source": "a", "carry_curve": True}}, "start_epoch"),
        ({"transfer": {"source": "a", "start_epoch": 11}}, "raise epochs"),
    ],
)
def test_a_bad_recipe_names_cause_and_cure(values, message):
    with pytest.raises(UsageError, match=message):
        Recipe(**values)


def test_a_recipe_reads_as_people_write_it_and_survives_json():
    recipe = Recipe(
        optimizer=" AdamW",
        precision="BF16",
        lr="1e-2",
        freeze="stem",
        step="torch.nn.functional:mse_loss",
        transfer=Transfer(source="runs/a", blocks=[0, "head"], checkpoint=40),
    )
    assert (recipe.optimizer, recipe.precision, recipe.lr, recipe.freeze) == (
        "adamw",
        "bf16",
        0.01,
        ("stem",),
    )
    assert recipe.step is functional.mse_loss
    assert Recipe.model_validate_json(recipe.model_dump_json()) == recipe
    with pytest.raises(ValidationError, match="frozen"):
        recipe.lr = 1


def test_every_setting_is_described_and_documented(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "training.md").read_text()
    for name, field in (Recipe.model_fields | Transfer.model_fields).items():
        assert field.description
        assert f"`{name}`" in page


def test_a_recipe_is_checked_without_importing_torch():
    code = "import sys; from tracker.training import Recipe; Recipe(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("recipe", "unused"),
    [
        (
            {"optimizer": "torch.optim:Adam", "weight_decay": 0.1, "betas": (0.5, 0.9)},
            ["betas", "weight_decay"],
        ),
        ({"momentum": 0.5, "betas": (0.5, 0.9), "weight_decay": 0.1}, ["momentum"]),
        ({"optimizer": "sgd", "momentum": 0.5, "betas": (0.5, 0.9)}, ["betas"]),
        ({"schedule": "cosine", "factor": 0.5, "power": 2, "restarts": 1}, ["factor", "power"]),
        ({"decay_kind": "l1", "scheduler_interval": "epoch"}, ["scheduler_interval", "decay_kind"]),
        ({"decay": 0.1, "decay_kind": "l1", "huber_delta": 2}, ["huber_delta"]),
        (Recipe(optimizer="sgd", epochs=1).model_dump(mode="json"), []),
    ],
)
def test_settings_without_effect_are_named(run_dir, caplog, recipe, unused):
    trained(run_dir, mlp(), blobs(4), **{"epochs": 1} | recipe)
    assert [message.partition(" has no effect")[0] for message in caplog.messages] == [
        f"tracker: recipe.{name}" for name in unused
    ]


def test_the_rate_has_no_effect_on_an_optimizer_that_is_given(run_dir, caplog):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with tracker.start(run_dir, plugins=[]) as run:
        fit(run, model, blobs(4), None, Recipe(epochs=1, lr=0.5, device="cpu"), optimizer=optimizer)
    assert caplog.messages == ["tracker: recipe.lr has no effect with your own optimizer"]
