"""``tracker train`` on a table of the user's own."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import tracker
from tracker.training._devices import seed_all

MINE = """
import json, numpy as np, torch
from torch.utils.data import TensorDataset, random_split

def table():
    rows = torch.tensor(np.load("table.npy")).float()
    parts = random_split(TensorDataset(rows[:, :3], rows[:, 3]), [0.5, 0.25, 0.25])
    json.dump(parts[2].indices, open("test-rows.json", "w"))
    return parts
"""
OWN = """
data: mine:table
model: linear
recipe: {epochs: 1, step: regression, seed: 3}
plugins: [checkpoint]
"""


@pytest.fixture(autouse=True)
def files(project):
    np.save("table.npy", np.random.default_rng(0).normal(size=(40, 4)))
    Path("mine.py").write_text(MINE)
    Path("own.yaml").write_text(OWN)


def held_out():
    return json.loads(Path("test-rows.json").read_text())


def test_the_recipes_seed_does_not_move_the_split(here):
    assert here("train", "own.yaml")[0] == 0
    rows = held_out()
    for arguments in (["recipe.epochs=2", "--resume"], ["run=other"]):
        assert here("train", "own.yaml", "recipe.seed=1", *arguments)[0] == 0
        assert held_out() == rows


def test_a_run_of_an_earlier_release_keeps_its_split(here):
    earlier = {"recipe": {"seed": 3}, "data_found": "20 train, 10 valid, 10 test"}
    tracker.start("runs/own", config=earlier, plugins=[]).finish(KeyboardInterrupt())
    _, printed = here("train", "own.yaml", "recipe.seed=1", "--resume")
    assert "data_found" not in printed
    rows = held_out()
    seed_all(3)
    assert rows == sys.modules["mine"].table()[2].indices


def test_changed_contents_are_noticed(here):
    here("train", "own.yaml")
    np.save("table.npy", np.load("table.npy") * [1, 1, 1, -1])
    assert "Changed data_found" in here("train", "own.yaml", "recipe.epochs=2", "--resume")[1]


@pytest.mark.parametrize("scale", [0.37, 1000])
def test_init_writes_a_config_that_trains_on_amounts(here, scale):
    x = np.arange(120.0).reshape(40, 3)
    np.savez("houses.npz", x=x, y=x[:, 0] * scale)
    here("init", "--data", "houses.npz")
    code, printed = here("train", "config.yaml", "recipe.epochs=1", "plugins=[]")
    assert code == 0, printed
