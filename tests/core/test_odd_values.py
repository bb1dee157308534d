"""A log call that depends on the data never ends a run."""

import enum

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch

import tracker
from support.jobs import points

RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def of_type(run_dir, kind):
    return [event for event in tracker.load(run_dir).events() if event.type == kind]


@pytest.fixture
def run(run_dir):
    with tracker.start(run_dir, plugins=[]) as opened:
        yield opened


@pytest.mark.parametrize("missing", [None, pd.NA, np.ma.masked, np.array(None), [None]], ids=repr)
def test_a_missing_value_is_left_out_of_the_curve_and_the_mean(run, missing, caplog):
    for recall in run.steps([missing, 0.25, missing, 0.75]):
        run.log(loss=1.0, recall=recall)
    found = points(run.dir)
    assert (found["recall"], found["train/recall"]) == ([(2, 0.25), (4, 0.75)], [(4, 0.5)])
    assert len(found["loss"]) == 4
    assert not caplog.text


def test_whatever_has_one_plain_meaning_is_taken(run):
    name = enum.Enum("Name", {"F1": "f1"}).F1
    run.log(
        {0: [0.5], np.int64(1): pd.Series([2]), name: torch.ones(1).to_sparse()}, step=np.float32(3)
    )
    run.log(pd.Series({"f1": 0.25}), step=torch.tensor([4.0]), n=None)
    assert points(run.dir) == {"0": [(3, 0.5)], "1": [(3, 2)], "f1": [(3, 1), (4, 0.25)]}


def test_an_unusable_value_is_named_once_and_counted(run, caplog):
    for scores in run.steps([torch.ones(1), torch.ones(0), torch.ones(3), torch.ones(1)]):
        run.log(loss=1.0, score=scores)
    run.log(loss=1.0, step=0.5)
    run.log_image("batch", torch.zeros(2, 2, 3, 8, 8))
    run.log_histogram("words", ["a", "b"])
    run.log_artifact("/no/such/file", "table")
    run.finish()
    assert points(run.dir)["score"] == [(1, 1), (4, 1)]
    assert len(points(run.dir)["loss"]) == 4
    assert caplog.text.count("'score' has shape") == 1
    (alert,) = of_type(run.dir, "alert")
    assert alert.message.endswith(
        "2 of 'score', 1 of 'run.log', 1 of 'batch', 1 of 'words', 1 of 'table'"
    )


def test_a_resume_does_not_fail_on_its_first_value(run_dir):
    tracker.start(run_dir, plugins=[]).finish(KeyboardInterrupt())
    with tracker.start(run_dir, plugins=[]) as run:
        run.log(loss=1.0, score=torch.ones(0))
    assert points(run_dir) == {"loss": [(1, 1)]}


@pytest.mark.parametrize(
    "values",
    [
        torch.tensor([0.0, 1.0, 2.0]).to_sparse(),
        np.array([2, 1, 0], ">u2")[::-1],
        np.ma.array([0, 1, 2, 99], mask=[0, 0, 0, 1]),
        pd.Series([0, 1, None, 2], dtype="Int64", index=list("abcd")),
        pd.DataFrame({"a": [0], "b": [1.0], "c": [2]}),
        [torch.zeros(1, requires_grad=True), torch.tensor([[1.0, 2.0]])],
        [None, 0, 1, 2],
        {"a": 0, "b": 1, "c": 2}.values(),
    ],
    ids=lambda values: type(values).__name__,
)
def test_histograms_of_ordinary_arrays(run, values):
    run.log_histogram("none", None)
    run.log_histogram("values", values, bins=2)
    (found,) = of_type(run.dir, "histogram")
    assert (found.edges, found.counts, found.sum) == ([0, 1, 2], [1, 2], 3)


@pytest.mark.parametrize(
    ("picture", "guessed"),
    [
        ((RAMP * 65535).round().astype("uint16"), False),
        (PIL.Image.fromarray((RAMP * 65535).round().astype("uint16")), False),
        (PIL.Image.fromarray(RAMP.astype("float32")), False),
        (torch.tensor(RAMP)[None, None], False),
        (pd.DataFrame(RAMP), False),
        (RAMP * 255, True),
        (RAMP * 2 - 1, True),
        (RAMP * 5 - 2, True),
        ((RAMP * 255).round().astype("int32") * 10 - 1000, True),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_ramp_stays_a_ramp(run, picture, guessed, caplog):
    for _ in range(2):
        run.log_image("ramp", picture)
    stored = PIL.Image.open(run.dir / of_type(run.dir, "image")[0].path)
    assert np.asarray(stored).ravel().tolist() == list(range(256))
    assert caplog.text.count("is shown as black") == guessed
