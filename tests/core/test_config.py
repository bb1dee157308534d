import argparse
import dataclasses
import enum
import math
import os
from pathlib import Path

import numpy as np
import pydantic
import pytest
import torch
from ruamel.yaml import YAML

import tracker
from support.processes import python
from tracker._shared.plugins import RECORDERS
from tracker.errors import ResumeError, UsageError


@dataclasses.dataclass
class Data:
    lr: float = 1e-3


class Model(pydantic.BaseModel):
    lr: float = 1e-3


def recorded(run_dir, config, **options):
    tracker.start(run_dir, config=config, plugins=[], **options).finish()
    return tracker.load(run_dir).config


def interrupt(run_dir, config, later=None, **options):
    with (
        pytest.raises(KeyboardInterrupt),
        tracker.start(run_dir, config=config, plugins=[], **options) as run,
    ):
        run.update_config(later or {})
        raise KeyboardInterrupt


@pytest.mark.parametrize("config", [{"lr": 1e-3}, Data(), Model(), argparse.Namespace(lr=1e-3)])
def test_each_kind_of_config(run_dir, config):
    assert recorded(run_dir, config) == {"lr": 0.001}


def test_odd_values_become_json_that_is_the_same_in_every_process(run_dir):
    config = {
        "path": Path("a/b"),
        "enum": enum.Enum("Colour", {"RED": "red"}).RED,
        "tuple": (1, np.float32(0.5)),
        "set": {"b", "a"},
        "nan": math.nan,
        "object": object(),
        "class": torch.nn.ReLU,
        "dtype": torch.float16,
        3: None,
    }
    assert recorded(run_dir, config) == {
        "path": "a/b",
        "enum": "red",
        "tuple": [1, 0.5],
        "set": ["a", "b"],
        "nan": "NaN",
        "object": "<object object>",
        "class": "torch.nn.modules.activation:ReLU",
        "dtype": "torch.float16",
        "3": None,
    }


def test_secrets_reach_no_file(run_dir):
    code = """
import os, sys, tracker
hidden = os.environ["HIDDEN"]
config = {"db": {"Password": hidden}, "openaiApiKey": hidden, "api_token": [hidden], "pin": hidden,
          "uri": f"postgres://me:{hidden}@host/db", "signed": f"https://host/x?a=1&token={hidden}",
          "max_tokens": "512", "eos_token": "</s>", "secretary": "Ann"}
tracker.start(sys.argv[1], config=config, secret_keys=["pin"]).finish()
"""
    flags = ["--api-key", "hunter2", "--secret=hunter2", "db.password=hunter2", "--lr", "3"]
    variables = os.environ | {"HIDDEN": "hunter2"}
    python(code, run_dir, *flags, "http://a:hunter2@b", env=variables, check=True)
    assert not [p for p in run_dir.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]
    record = tracker.load(run_dir)
    assert record.config["uri"] == "postgres://***@host/db"
    assert [record.config[k] for k in ("max_tokens", "eos_token", "secretary")] == [
        "512",
        "</s>",
        "Ann",
    ]
    assert next(record.events()).command[-3:] == ["--lr", "3", "http://***@b"]


def nested(levels, width):
    value = 0
    for _ in range(levels):
        value = [value] * width
    return {"value": value}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"text": "x" * 2**20}, "1 MiB"),
        (lambda: nested(30, 10), "1 MiB"),
        (lambda: nested(65, 1), "64 levels"),
        (lambda: [1], "must be a mapping"),
    ],
)
def test_a_config_past_the_limits_is_refused_before_anything_is_made(run_dir, make, message):
    with pytest.raises(UsageError, match=message):
        tracker.start(run_dir, config=make())
    assert not run_dir.exists()


def test_config_yaml_has_the_parameter_count_and_spares_the_users_file(run_dir):
    run_dir.mkdir(parents=True)
    (run_dir / "config.yaml").write_text("mine: true\n")
    model = torch.nn.Linear(3, 2)
    model.bias.requires_grad_(False)
    with tracker.start(run_dir, config={"lr": 1e-5}, plugins=[]) as run:
        run.attach(model=model)
    assert (run_dir / "config.yaml").read_text() == "mine: true\n"
    written = YAML(typ="safe").load(run_dir / "config.resolved.yaml")
    assert written == {"lr": 1e-5, "trainable_parameters": 6}


@pytest.mark.parametrize("version", ["1.1", "1.2"])
def test_config_yaml_reads_the_same_in_either_version_of_yaml(run_dir, version):
    config = {"lr": 1e-5, "big": -1e22, "texts": ["no", "On", "1e-3", "1:30", "010", "a\nb", ""]}
    recorded(run_dir, config)
    text = (run_dir / "config.yaml").read_text()
    assert YAML(typ="safe", pure=True).load(f"%YAML {version}\n---\n{text}") == config
    assert "lr: 1.0e-05" in text


def test_a_changed_config_is_refused_with_the_difference(run_dir):
    interrupt(run_dir, {"opt": {"lr": 0.1}, "same": 1})
    with pytest.raises(
        ResumeError, match=r"new: \(absent\) -> 2; opt.lr: 0.1 -> 0.2\).*resume=True"
    ):
        tracker.start(run_dir, config={"opt": {"lr": 0.2}, "same": 1, "new": 2})
    assert len(list((run_dir / "log").iterdir())) == 1
    assert recorded(run_dir, {"opt": {"lr": 0.2}}, resume=True) == {"opt": {"lr": 0.2}}


def test_keys_added_later_are_checked_when_they_are_added_again(run_dir):
    interrupt(run_dir, {"a": 1}, later={"b": 2})
    interrupt(run_dir, {"a": 1}, later={"b": 2})
    with pytest.raises(ResumeError, match="b: 2 -> 3"):
        interrupt(run_dir, {"a": 1}, later={"b": 3})
    assert recorded(run_dir, None) == {"a": 1, "b": 2}


def test_a_finished_run_is_reopened_only_on_request(run_dir):
    recorded(run_dir, {}, resume=True)
    with pytest.raises(ResumeError, match="is finished"):
        tracker.start(run_dir)
    with pytest.raises(ResumeError, match="holds a run"):
        tracker.start(run_dir, resume=False)
    with tracker.start(run_dir, resume=True, plugins=[]) as run:
        assert run.resumed


def test_a_run_of_tracker_train_from_before_the_recorders_were_defaults_resumes(run_dir):
    for plugins in ({"checkpoint": {}}, {"checkpoint": {}} | RECORDERS):
        tracker.start(run_dir, config={"plugins": plugins}, plugins=[]).finish(KeyboardInterrupt())
    assert tracker.load(run_dir).config["plugins"].keys() == {"checkpoint", *RECORDERS}
