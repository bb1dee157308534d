"""``fit`` on loaders and streams, and for a length in steps."""

import math
import sys
from functools import partial

import pytest
import torch
from click.testing import CliRunner
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import tracker
from support.fitting import (
    EVERY_STEP,
    At,
    Augmented,
    Crash,
    CrashAt,
    assert_identical,
    blobs,
    events,
    mlp,
    noisy_mlp,
    points,
    trained,
)
from support.loading import BlobStream
from tracker._cli import cli
from tracker._shared.resume_policy import config_changes
from tracker.data import DataLoader
from tracker.errors import UsageError
from tracker.training import Recipe, federate, fit

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:Detected call of")


def ready_made(dataset):
    batches = data.BatchSampler(range(len(dataset)), 2, drop_last=False)
    return data.DataLoader(dataset, None, sampler=list(batches))


GIVEN = {
    "torch's": lambda size: data.DataLoader(blobs(size), 2),
    "torchdata's": lambda size: StatefulDataLoader(blobs(size), 2),
    "ours": lambda size: DataLoader(blobs(size), 2),
    "ready-made batches": lambda size: ready_made(blobs(size)),
    "stream": BlobStream,
    "loader of a stream": lambda size: data.DataLoader(BlobStream(size), 2),
}


@pytest.mark.parametrize("name", GIVEN)
def test_loaders_and_streams_train_as_their_datasets_do(tmp_path, name):
    recipe = {"epochs": 2, "batch_size": 6, "accumulate": 3, "shuffle": False, "optimizer": "sgd"}
    models = [
        trained(tmp_path / run, mlp(), make(15), make(5), test=make(3), lr=0.1, **recipe)
        for run, make in {"dataset": blobs, "given": GIVEN[name]}.items()
    ]
    torch.testing.assert_close(*(each.state_dict() for each in models))
    found = points(tmp_path / "given")
    for metric, expected in points(tmp_path / "dataset").items():
        assert dict(found[metric]) == pytest.approx(dict(expected), abs=1e-6), metric


TRAIN = {
    "dataset": lambda: Augmented(22),
    "loader": lambda: data.DataLoader(Augmented(22), 3, shuffle=True),
    "stream": lambda: BlobStream(22, jitter=0.1),
}


def by_steps(folder, name, *plugins, **recipe):
    """Ten steps, four a pass."""
    options = {"steps": 10, "batch_size": 6, "accumulate": 2, "valid_every_steps": 4} | recipe
    valid = data.DataLoader(Augmented(5), 2)
    return trained(folder, noisy_mlp(), TRAIN[name](), valid, plugins=plugins, lr=0.05, **options)


@pytest.mark.parametrize("name", TRAIN)
def test_a_length_in_steps_resumes_exactly(tmp_path, name):
    recipe = {"schedule": "cosine", "warmup_steps": 2, "test_drive": int(name == "stream")}
    whole = by_steps(tmp_path / "whole", name, EVERY_STEP, **recipe)
    for step in (2, 5, 6, 9, 10):
        with pytest.raises(Crash):
            by_steps(tmp_path / "cut", name, EVERY_STEP, CrashAt(step), **recipe)
    assert_identical(by_steps(tmp_path / "cut", name, EVERY_STEP, **recipe), whole)
    cut, expected = points(tmp_path / "cut"), points(tmp_path / "whole")
    assert all(cut[key] == expected[key] for key in ("loss", "train/loss", "valid/loss"))
    assert [step for step, _ in cut["valid/loss"]] == [4, 8, 10]
    assert "inexact_resume" not in [alert.kind for alert in events(tmp_path / "cut", "alert")]


@pytest.mark.parametrize("name", TRAIN)
@pytest.mark.parametrize("first", [4, 6])
def test_more_steps_go_on_within_the_same_pass(tmp_path, name, first):
    own = {"schedule": partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)}
    recipe = own | {"scheduler_interval": "epoch", "valid_every_steps": 2}
    by_steps(tmp_path / "longer", name, "checkpoint", steps=first, **recipe)
    longer = by_steps(tmp_path / "longer", name, "checkpoint", resume=True, **recipe)
    assert_identical(longer, by_steps(tmp_path / "whole", name, **recipe))


def test_the_schedule_spans_the_steps(run_dir):
    rates = []
    watch = At(None, lambda run: rates.append(run.attached["optimizer"].param_groups[0]["lr"]))
    by_steps(run_dir, "stream", watch, schedule="cosine", warmup_steps=2)
    expected = [0.5, 1, *((1 + math.cos(math.pi * step / 8)) / 2 for step in range(8))]
    assert rates == pytest.approx([0.05 * each for each in expected])


def test_an_early_stop_ends_a_length_in_steps(run_dir):
    stop = {"early_stop": {"patience": 2}}
    options = {"steps": 99, "valid_every_steps": 3, "batch_size": 2, "lr": 0}
    trained(run_dir, mlp(), BlobStream(4), blobs(4), plugins=[stop], **options)
    assert [step for step, _ in points(run_dir)["valid/loss"]] == [3, 6, 9]


class OwnIter(data.DataLoader):
    def __iter__(self):
        return reversed(list(super().__iter__()))


@pytest.mark.parametrize(
    ("train", "recipe", "message"),
    [
        (BlobStream(4), {"schedule": "cosine"}, "train is a stream; give steps"),
        (BlobStream(4), {"steps": 4, "warmup_epochs": 1}, "give warmup_steps"),
        (BlobStream(4), {"steps": 4, "schedule": "exponential"}, "choose cosine or polynomial"),
        (OwnIter(blobs(4)), {}, "whose own __iter__"),
        (blobs(4), {"steps": 4, "valid_every_epochs": 2}, "give valid_every_steps"),
        (blobs(4), {"warmup_steps": 4, "warmup_epochs": 2}, "not both"),
        (blobs(4), {"shard": True, "compile": True}, "on each block"),
        (blobs(4), {"shard": True, "find_unused_parameters": True}, "the same parameters"),
    ],
)
def test_bad_input_names_the_cure(run_dir, train, recipe, message):
    with pytest.raises(UsageError, match=message):
        trained(run_dir, mlp(), train, **recipe)


def test_steps_are_for_one_fit(run_dir):
    with tracker.start(run_dir, plugins=[]) as run:
        with pytest.raises(UsageError, match="counts rounds"):
            federate(run, mlp(), [blobs(4)], recipe=Recipe(steps=2))
        fit(run, mlp(), blobs(4), recipe=Recipe(steps=2))
        with pytest.raises(UsageError, match="takes only one fit"):
            fit(run, mlp(), blobs(4), recipe=Recipe(steps=4))


def test_settings_that_do_not_hold_give_a_warning(tmp_path, caplog):
    trained(tmp_path / "a", mlp(), DataLoader(blobs(4)), steps=1, epochs=3, batch_size=2)
    trained(tmp_path / "b", mlp(), BlobStream(4), steps=1, batch_size=3, accumulate=2)
    for words in ("epochs has no effect", "batch_size has no effect", "batch_size is 4 and not 3"):
        assert words in caplog.text


def test_a_recipe_that_was_stored_without_its_newer_settings_has_not_changed():
    new = {"recipe": Recipe().model_dump()}
    old = {"recipe": Recipe().model_dump(exclude={"steps", "warmup_steps", "shard"})}
    assert config_changes(old, new) == {}
    new["recipe"]["steps"] = 5
    assert config_changes(old, new) == {"recipe.steps": "(absent) -> 5"}


def test_a_config_trains_on_a_stream_for_some_steps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "streamed", raising=False)
    (tmp_path / "streamed.py").write_text(
        "from support.loading import BlobStream, blobs, torch\n"
        "def data(): return BlobStream(9), torch.utils.data.DataLoader(blobs(9), 4)\n"
    )
    (tmp_path / "c.yaml").write_text(
        "{data: 'streamed:data', model: mlp, plugins: [checkpoint],"
        " recipe: {steps: 4, batch_size: 3, shard: true}}"
    )

    def train(*arguments):
        result = CliRunner().invoke(cli, ["train", "c.yaml", *arguments])
        return result.output + str(result.exception or "")

    assert "streamed train, 9 valid" in train("--check")
    train()
    assert "raise recipe.steps above 4" in train("--resume", "recipe.lr=0.5")
    train("--resume", "recipe.steps=5")
    assert [step for step, _ in points("runs/c")["valid/loss"]] == [4, 5]
    ends = [end for end in events("runs/c", "pass_end") if end.phase == "train"]
    assert ends[0].weights["loss"] == 9
