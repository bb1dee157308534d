import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import tracker
from support.manual import blocks
from tracker.errors import UsageError
from tracker.training._config import load
from tracker.training._config._augment import add_augmentation

EXAMPLES = Path(__file__).parents[2] / "examples"
MINE = """
import torch
from torch import nn
from torch.utils.data import TensorDataset, random_split

crash_after = float("inf")

def data(size: int = 40, label: str = "", wide=False):
    x = torch.randn(size, 1, 4, 4)
    return random_split(TensorDataset(x, (x.sum((1, 2, 3)) > 0) * 2), [0.75, 0.25])

def net(input_shape, num_classes, copy=1):
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(16, num_classes))

def step(model, batch):
    global crash_after
    if (crash_after := crash_after - 1) < 0:
        raise RuntimeError("crash")
    return nn.functional.cross_entropy(model(batch[0]), batch[1])

def debug(model, batch):
    return {"size": len(batch[0])}

def site(labels):
    return TensorDataset(torch.ones(len(labels), 2), torch.tensor(labels, dtype=torch.long))

def loader():
    return torch.utils.data.DataLoader([])

def broken():
    return 1 / 0
"""
OWN = """\
data: {name: "mine:data", label: no, wide: no}
model: {name: mine:net, copy: 2}
augment: {shift: 0.2}
recipe: {epochs: 3, batch_size: 10, step: mine:step}
plugins: [checkpoint, summaries: {debug: mine:debug}]
"""


def loaded(text, *overrides):
    """The config and its module are in a subfolder of the working folder."""
    Path("conf").mkdir(exist_ok=True)
    Path("conf/mine.py").write_text(MINE)
    Path("conf/c.yaml").write_text(text)
    return load("conf/c.yaml", overrides)


def assert_same_weights(*folders):
    first, *others = (tracker.checkpoints.read(folder, "final")["model"] for folder in folders)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_own_code_resumes_exactly_and_the_runs_config_is_a_config(project, monkeypatch):
    experiment = loaded(OWN, "run=whole")
    assert experiment._data.options == {"label": "no", "wide": False}
    experiment.train()
    assert tracker.checkpoints.read("whole")["model"]["2.bias"].shape == (3,)
    assert list(tracker.load("whole").metric("debug/size").values) == [10] * 3
    images = {e.name: e.path for e in tracker.load("whole").events() if e.type == "image"}
    assert images["input/0"] != images["augmented/0"]

    import mine

    mine.crash_after = 6
    with pytest.raises(RuntimeError, match="crash"):
        loaded(OWN).train()
    mine.crash_after = float("inf")
    load("runs/c/config.yaml").train()
    starts = [event.step for event in tracker.load("runs/c").events() if event.type == "start"]
    assert starts == [0, 3]

    shutil.copytree(project, moved := project.with_name("moved"))
    monkeypatch.chdir(moved / "runs")
    again = load("c/config.yaml", ["run=again"])
    assert again._search_path.root == moved / "conf"
    again.train()
    assert_same_weights(project / "whole", project / "runs/c", "again")


def test_an_augmentations_own_tensors_follow_the_model_to_its_device():
    model = torch.nn.Linear(2, 3)
    add_augmentation(model, augment := torch.nn.BatchNorm1d(2, affine=False))
    assert model.to("meta")(torch.ones(4, 2, device="meta")).shape == (4, 3)
    assert augment.running_mean.is_meta


def test_augmentation_is_for_training_only():
    experiment = loaded("data: mine:data\nmodel: linear\naugment: yes")
    model, x = experiment.model(experiment.data()), torch.rand(2, 1, 4, 4)
    assert list(model.state_dict()) == ["head.weight", "head.bias"]
    assert torch.equal(model.eval()(x), model.head(x.flatten(1)))
    assert not torch.equal(model.train()(x), model.head(x.flatten(1)))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data=mine:dta", "mine.py has no 'dta'; did you mean 'data'?"),
        ("data=mine.py:data", "leave out .py"),
        ("data=yours:data", "no module 'yours' beside the config"),
        ("data=mine:crash_after", "name a function or a class"),
        ("data.sise=3", "did you mean 'size'?"),
        ("data.size=big", "data.size is 'big'"),
        ("data=mine:broken", "mine:broken raised ZeroDivisionError: division by zero at "),
        ("data=mine:loader", "has no samples"),
        ("data=./absent", "neither beside the config nor in the working folder"),
        ("data={path: mine.py, name: npz}", "is not an .npz file"),
        ("model=mine:data", "gave a list; return an nn.Module"),
        ("model=mine:step", "model.model is missing"),
        ("recipe.freeze=body", "'body', which is not in the model"),
        ("recipe.device=cuda:99", "CUDA devices"),
        ("recipe.transfer.source=absent", "there is no absent"),
        ("federated.clients=31", "cannot deal 30 examples to 31 clients"),
        ("federated={clients: 2, secure: yes, aggregate: mine:step}", "accepts_mean"),
    ],
)
def test_faults_that_need_the_data_or_the_model_come_before_the_run(override, message):
    with pytest.raises(UsageError, match=rf"^argument \S+: .*{re.escape(message)}"):
        loaded(OWN, override).train()
    assert not Path("runs").exists()


def test_a_module_that_fails_as_it_is_imported_is_named_with_its_line():
    Path("faulty.py").write_text("undefined")
    with pytest.raises(UsageError, match=r"c\.yaml:3: recipe\.step .*raised NameError"):
        loaded("data: digits\nmodel: linear\nrecipe: {step: faulty:step}")


def test_the_model_fits_every_client_though_the_first_is_empty_and_the_next_lacks_a_class():
    sites = {"a": [], "b": [0, 1], "c": [0, 3]}
    clients = ", ".join(f"{k}: {{name: mine:site, labels: {v}}}" for k, v in sites.items())
    text = f"model: linear\nfederated: {{rounds: 1, clients: {{{clients}}}}}\nplugins: [checkpoint]"
    loaded(text).train()
    assert tracker.checkpoints.read("runs/c")["model"]["head.weight"].shape == (4, 2)
    failures = [e for e in tracker.load("runs/c").events() if e.type == "client_failure"]
    assert [(each.client, each.kind) for each in failures] == [("a", "empty")]


def test_a_module_that_is_not_named_is_not_on_the_path():
    before = list(sys.path)
    loaded("data: digits\nmodel: torch.nn:Identity")
    assert sys.path == before


def test_breast_cancer():
    text = "data: breast_cancer\nmodel: linear\nrecipe: {lr: 0.03, epochs: 5}\nplugins: []"
    loaded(text).train()
    record = tracker.load("runs/c")
    assert record.metric("valid/accuracy").values[-1] > 0.9
    assert record.config["class_names"] == ["malignant", "benign"]
    assert record.config["data_found"] == "456 train, 113 valid"  # a fifth of 212 and of 357
    with pytest.raises(UsageError, match=r"shape \(30,\); use mlp or linear"):
        loaded(text, "model=cnn").check()
    with pytest.raises(UsageError, match="augment takes pictures"):
        loaded(text, "augment=yes").check()


def test_regression():
    x = np.linspace(-1, 1, 50)
    np.savez("line.npz", x=x, y=2 * x + 0.5)
    text = "data: line.npz\nmodel: linear\nrecipe: {optimizer: sgd, lr: 0.1, batch_size: 5}\n"
    with pytest.raises(UsageError, match=r"set recipe\.step to regression"):
        loaded(text).check()
    loaded(text, "recipe.step=regression", "plugins=checkpoint").train()
    weights = tracker.checkpoints.read("runs/c")["model"]
    assert (weights["head.weight"], weights["head.bias"]) == pytest.approx((2, 0.5), abs=0.01)
    assert load("runs/c/config.yaml").recipe == loaded(text, "recipe.step=regression").recipe
    recorded = tracker.load("runs/c").config["recipe"]["step"]
    assert recorded == "tracker.training._config._steps:regression"  # as released runs have it


def test_a_source_for_each_client():
    for index, (site, name) in enumerate([("north", "no"), ("north", "yes"), ("south", "yes")]):
        Path(site, name).mkdir(parents=True)
        Image.new("L", (4, 4), 100 * index).save(Path(site, name, "0.png"))
    text = """
model: linear
federated:
  rounds: 2
  clients:
    north: {path: north, size: 4, classes: &all [no, yes]}
    south: {path: south, size: 4, classes: *all}
plugins: [checkpoint]
"""
    assert loaded(text).data("south").train.targets == [1]
    with pytest.raises(UsageError, match="list the classes of all clients"):
        loaded(text, "federated.clients.north.classes=null").check()
    with pytest.raises(UsageError, match="give all the same classes"):
        loaded(text, "federated.clients.south.classes=[yes, no]").check()
    loaded(text).train()
    results = [e for e in tracker.load("runs/c").events() if e.type == "client_result"]
    assert [(event.client, event.examples) for event in results] == [("north", 2), ("south", 1)] * 2
    load("runs/c/config.yaml", ["run=again"]).train()
    assert_same_weights("runs/c", "again")


@pytest.mark.parametrize(
    "arguments",
    ["digits.yaml recipe.epochs=4", "federated.yaml", "federated.yaml federated.secure=yes"],
)
def test_the_examples_learn(arguments):
    name, *overrides = arguments.split()
    load(EXAMPLES / name)  # with its own plugins
    load(EXAMPLES / name, [*overrides, "run=run", "plugins=[]"]).train()
    assert tracker.load("run").metric("valid/accuracy").values[-1] >= 0.95


def test_the_manuals_examples():
    Path("mine.py").write_text(blocks("docs/config.md", "python")[0])
    for text in blocks("docs/config.md", "yaml"):
        Path("c.yaml").write_text(text)
        experiment = load("c.yaml", ["plugins=[]"])
    experiment.train()
    losses = tracker.load("runs/c").metric("valid/loss").values
    assert losses[-1] < losses[0]


def test_summaries_and_plots_in_a_loop_of_ones_own():
    def debug(model, batch):
        return {"confidence": model(batch[0]).softmax(1).amax(1).mean()}

    plugins = ["checkpoint", "plots", {"summaries": {"every_steps": 10, "debug": debug}}]
    with tracker.start("inside", plugins=plugins) as run:
        run.attach(model=torch.nn.Linear(4, 10))
        for _ in run.epochs(3):
            for _ in run.steps([(torch.rand(8, 4), torch.arange(8))] * 20):
                run.log(loss=1 / run.step)
    assert tracker.load("inside").metric("debug/confidence").steps == list(range(10, 61, 10))
    assert Path("inside/plots/learning_curve.png").exists()
