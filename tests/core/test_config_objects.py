"""Every common kind of config object becomes plain, masked data."""

import dataclasses
import functools
from typing import NamedTuple

import attrs
import pytest
import torch
from absl import flags
from ml_collections import ConfigDict
from omegaconf import OmegaConf

import tracker
from tracker.errors import ResumeError

SECRET = "made-up-value"


@attrs.define
class Attrs:
    lr: float
    api_key: str = SECRET


class Tuple(NamedTuple):
    lr: float
    api_key: str = SECRET


class Plain:
    api_key = SECRET

    def __init__(self, lr):
        self.lr, self._cache = lr, object()

    def method(self):
        pass


class Slotted:
    __slots__ = ("api_key", "lr")

    def __init__(self, lr):
        self.lr, self.api_key = lr, SECRET

    def __repr__(self):
        return f"Slotted({self.lr}, {self.api_key})"


def absl_flags(lr):
    values = flags.FlagValues()
    flags.DEFINE_float("lr", lr, "", flag_values=values, module_name="train")
    flags.DEFINE_string("api_key", SECRET, "", flag_values=values, module_name="train")
    flags.DEFINE_bool("logtostderr", False, "", flag_values=values, module_name="absl.logging")
    return values


KINDS = [
    *(Attrs, Tuple, Plain, Slotted, absl_flags),
    lambda lr: ConfigDict({"lr": lr, "api_key": SECRET}),
    lambda lr: OmegaConf.create({"lr": lr, "api_key": SECRET}),
]


def interrupted(run_dir, config):
    tracker.start(run_dir, config=config, plugins=[]).finish(KeyboardInterrupt())
    return tracker.load(run_dir).config


@pytest.mark.parametrize("kind", KINDS)
def test_an_object_is_read_masked_and_compared(tmp_path, kind):
    assert interrupted(tmp_path / "top", kind(0.1)) == {"lr": 0.1, "api_key": "***"}
    for _ in range(2):
        nested = interrupted(tmp_path / "nested", {"hub": kind(0.1)})["hub"]
    assert (nested["lr"], nested["api_key"]) == (0.1, "***")
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and SECRET.encode() in p.read_bytes()]
    with pytest.raises(ResumeError, match=r"hub.lr: 0.1 -> 0.9"):
        interrupted(tmp_path / "nested", {"hub": kind(0.9)})


def test_a_class_of_settings_is_a_config(run_dir):
    assert interrupted(run_dir, type("CFG", (), {"lr": 0.1})) == {"lr": 0.1}


def test_values_that_are_unset_or_are_methods(run_dir):
    @dataclasses.dataclass
    class Config:
        later: int = dataclasses.field(init=False)

    hydra = OmegaConf.create({"path": "???", "sizes": [1, "???"], "lost": "${nowhere}"})
    config = {"own": Config(), "hydra": hydra, "clean": str.lower, "act": torch.Tensor.relu}
    assert interrupted(run_dir, config) == {
        "own": {"later": "???"},
        "hydra": {"path": "???", "sizes": [1, "???"], "lost": "???"},
        "clean": "builtins:str.lower",
        "act": "torch._C:TensorBase.relu",
    }


def test_an_objects_bulk_data_and_cycles_are_left_out(run_dir):
    dataset = Plain(torch.zeros(10**6))
    dataset.itself = dataset
    stored = interrupted(run_dir, {"data": dataset})["data"]
    assert stored["lr"] == "<Tensor of 1000000>"
    assert stored["itself"].endswith("Plain object>")


def test_a_run_that_stored_objects_as_text_still_resumes(run_dir):
    login = functools.partial(print, api_key=SECRET)
    earlier = {"a": ["<train.Plain object>"], "b": [0.1, "***"], "c": str(login)}
    interrupted(run_dir, earlier)
    assert SECRET not in str(interrupted(run_dir, {"a": [Plain(1)], "b": Tuple(0.1), "c": login}))
