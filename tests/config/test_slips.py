"""Slips that would otherwise pass in silence, or be told late or without their place."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import tracker
from tracker.errors import UsageError
from tracker.training._config import load

MINE = """\
import torch
steps_left = 0
def bug(model, batch):
    return torch.nn.functional.mse_loss(model(batch[0]), None)
def crashing(model, batch):
    global steps_left
    assert (steps_left := steps_left - 1) >= 0
    return model(batch[0]).mean()
def nan_later(model, batch):
    global steps_left
    return model(batch[0]).mean() * (1 if (steps_left := steps_left + 1) < 3 else torch.nan)
def narrow():
    return torch.nn.Linear(2, 2)
def named(names):
    dataset = torch.utils.data.TensorDataset(torch.eye(2), torch.arange(2))
    dataset.classes = names
    return dataset
"""


@pytest.fixture
def train(here):
    """Two epochs of two steps, on three classes."""
    np.savez("d.npz", x=np.random.default_rng(0).random((12, 2)), y=np.arange(12) % 3)
    Path("mine.py").write_text(MINE)
    Path("c.yaml").write_text(
        "data: {path: d.npz, valid: 0}\nmodel: linear\nrecipe: {epochs: 2, batch_size: 6}\n"
        "plugins: [checkpoint: {every_steps: 1}]"
    )
    return lambda *arguments: here("train", "c.yaml", *arguments)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*.*l")}  # jsonl and yaml


def test_a_renamed_class_folder_is_refused_and_the_cure_works(train):
    for name in ("cat", "Dog"):
        Path("pets", name).mkdir(parents=True)
        Image.new("L", (2, 2)).save(f"pets/{name}/0.png")
    pets = "data={path: pets, size: 2, valid: 0}"
    assert train(pets)[0] == 0
    Path("pets/Dog").rename("pets/dog")
    before = files("runs")
    code, output = train(pets, "recipe.epochs=3", "--resume")
    assert code == 1 and "(['Dog', 'cat'] -> ['cat', 'dog']: output 0 was 'Dog')" in output
    assert "data.classes" in output and files("runs") == before

    code, output = train(pets, "recipe.epochs=3", "data.classes=[Dog,cat]", "--resume")
    assert code == 0 and "Changed recipe.epochs: 2 -> 3\n" in output
    assert "Changed data.classes: None -> ['Dog', 'cat']\n" in output


@pytest.mark.parametrize(
    "source",
    [
        "data={name: mine:named, names: [%s]}",
        "federated={clients: {site: {path: text.npz, classes: [%s]}}}",
    ],
)
def test_reordered_classes_of_own_data_and_of_clients(train, source):
    np.savez("text.npz", x=np.eye(2), y=["a", "b"])
    assert train("data=null", source % "a, b")[0] == 0
    assert "output 0 was 'a'" in train("data=null", source % "b, a", "--resume")[1]


@pytest.mark.parametrize(
    ("names", "blocks", "warned"), [("b, a", "", 1), ("a, b", "", 0), ("b, a", "hidden1", 0)]
)
def test_transfer_of_a_head_for_other_classes(train, names, blocks, warned):
    named = ["model=mlp", "data=mine:named"]
    train(*named, "data.names=[a, b]")
    transfer = f"recipe.transfer={{source: runs/c, blocks: [{blocks}]}}"
    assert train(*named, f"data.names=[{names}]", transfer, "run=next")[0] == 0
    alerts = [e.message for e in tracker.load("next").events() if e.type == "alert"]
    assert sum("(a, b), and its outputs now stand for (b, a)" in each for each in alerts) == warned


@pytest.mark.parametrize(
    ("more", "key"),
    [
        ([], "recipe.epochs"),
        (["federated={clients: 2, rounds: 2}"], "federated.rounds"),
    ],
)
def test_a_change_with_nothing_left_to_train_leaves_the_record_alone(train, more, key):
    train(*more)
    before = files("runs")
    for change in ("recipe.lr=0.5", f"{key}=1"):
        code, output = train(*more, change, "--resume")
        assert code == 1 and f"nothing left to train; raise {key} above 2" in output
    assert files("runs") == before
    assert train(*more, "--resume")[0] == 0
    assert train(*more, "recipe.lr=0.5", f"{key}=3", "--resume")[0] == 0


def test_the_rest_of_the_last_epoch_is_something_to_train(train):
    step = "recipe.step=mine:crashing"
    train(step, "--check")
    import mine

    mine.steps_left = 3
    assert train(step)[0] == 1
    mine.steps_left = 1
    assert train(step, "recipe.lr=0.5", "--resume")[0] == 0
    assert tracker.load("runs/c").metric("loss").steps == [1, 2, 3, 4]
    assert "nothing left" in train(step, "--resume", "--rewind-to=4")[1]


def test_checkpoints_keep_what_standardized_the_data(train):
    np.savez("d.npz", x=[[1, 7], [5, 7]], y=[0, 1])
    train("data.standardize=yes")
    kept = tracker.checkpoints.read("runs/c")["standardize"]
    assert (kept["mean"].tolist(), kept["deviation"].tolist()) == ([3, 7], [2, 1])
    np.savez("d.npz", x=[[2, 7], [8, 7]], y=[0, 1])
    train("data.standardize=yes", "recipe.epochs=3", "--resume")
    assert tracker.checkpoints.read("runs/c")["standardize"]["mean"].tolist() == [5, 7]


@pytest.mark.parametrize(
    "y", [np.arange(30) * 2500, np.arange(30) + 10**6, np.arange(30) - 9.0, [900, 5000] * 15]
)
def test_whole_amounts_are_not_taken_for_classes(train, y):
    np.savez("d.npz", x=np.zeros(30), y=y)
    for valid in (0, 0.2):
        with pytest.raises(UsageError, match=r"for amounts set recipe\.step: regression"):
            load("c.yaml", [f"data.valid={valid}"]).data()
    targets = load("c.yaml", ["recipe.step=regression"]).data().train.tensors[1]
    assert targets.tolist() == list(y)
    assert load("c.yaml", ["data.continuous=no"]).data().classes >= 30


def test_unused_arrays_and_settings_are_named(train, caplog):
    train()
    assert train("recipe.optimizer=sgd", "run=sgd")[0] == 0
    load("sgd/config.yaml", ["run=again"]).train()  # it lists every default
    assert not caplog.messages
    np.savez("d.npz", x=[1, 2], y=[0, 1], x_dev=[3], y_dev=[0])
    for more in (["--check"], ["run=fit"], ["run=federated", "federated.clients=2"]):
        caplog.clear()
        assert train("recipe.momentum=0.5", *more)[0] == 0
        arrays, setting = caplog.messages
        assert "not used: x_dev, y_dev;" in arrays
        assert setting == "tracker: recipe.momentum has no effect with optimizer adam"


@pytest.mark.parametrize("more", [[], ["--check"], ["federated.clients=2"]])
def test_an_error_in_the_users_step_has_its_line(train, project, more):
    code, output = train("recipe.step=mine:bug", *more)
    assert code == 1 and "AttributeError" in output and f" at {project}/mine.py:4" in output


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.classes=2", "model.classes is 2 and the data has 3"),
        ("recipe.freeze=*", "freeze leaves no parameter to train"),
        ("model=mine:narrow", "a model with 2 logits"),
        ("recipe={drop_last: yes}", "drop_last leaves none of 12"),
        ("recipe.transfer=other.pt", "nothing in other.pt fits"),
    ],
)
def test_check_finds_what_training_would(train, override, message):
    torch.save({"other": torch.ones(1)}, "other.pt")
    code, output = train(override, "--check")
    assert code == 1 and message in output and not Path("runs").exists()


def test_a_loss_that_ends_as_nan_is_told(train, caplog):
    assert train("recipe.step=mine:nan_later")[0] == 0
    assert "loss has been NaN or infinite since step 3;" in caplog.text


def test_the_transfer_source_follows_root_and_may_be_gone_by_a_resume(train, here, monkeypatch):
    train("data=digits", "recipe.batch_size=999")
    train("data=digits", "recipe.epochs=0", "recipe.transfer=runs/c", "run=runs/t")
    Path("else").mkdir()
    monkeypatch.chdir("else")
    assert here("train", "../runs/t/config.yaml", "run=x")[0] == 0
    weights = [tracker.checkpoints.read(folder)["model"] for folder in ("x", "../runs/c")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    shutil.rmtree("../runs/c")
    code, output = here("train", "x/config.yaml", "recipe.epochs=1", "--resume")
    assert (code, output.count("Changed")) == (0, 1)
