"""Labels that the default loss cannot use are refused before they change a weight."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

from support.fitting import assert_identical, points, trained
from tracker.errors import UsageError
from tracker.training._task import classify


def labelled(labels):
    return TensorDataset(torch.ones(len(labels), 4), torch.tensor(labels))


@pytest.mark.parametrize("kind", [labelled, lambda labels: list(labelled(labels))])
@pytest.mark.parametrize(
    ("logits", "labels", "message"),
    [
        (1, [1, 2], "train has the labels 1, 2, .* map the two classes to 0 and 1"),
        (1, [[-1.0], [1.0]], "labels -1, 1, "),
        (1, list(range(9)), r"labels 0, 1, 2, 3, 4, \.\.\., 8, "),
        (3, [[1.0, 0, 0], [1, 0, 1]], r"\[1, 0, 1\] .* sum 2, .*binary_cross_entropy_with_logits"),
        (2, [[2.0, -1.0]], r"\[2, -1\]"),
        (3, [1, 2, 3], "labels 1, 2, 3, .* from 0 to 2; number the classes from 0"),
        (3, [0.5, 1.0], "labels 0.5, 1, .* whole numbers"),
    ],
)
def test_senseless_labels_are_refused(run_dir, kind, logits, labels, message):
    before = copy.deepcopy(model := nn.Linear(4, logits))
    with pytest.raises(UsageError, match=message):
        trained(run_dir, model, kind(labels))
    assert_identical(model, before)


@pytest.mark.parametrize("name", ["train", "valid", "test"])
def test_a_tensor_dataset_is_checked_beyond_its_first_batch(run_dir, name):
    data = {"train": labelled([0, 1]), name: labelled([0, 1, 2])}
    with pytest.raises(UsageError, match=f"{name} has the labels 0, 1, 2"):
        trained(run_dir, nn.Linear(4, 1), **data, batch_size=1, shuffle=False)
    assert not points(run_dir)


def from_zero(samples):
    inputs, labels = map(torch.stack, zip(*samples, strict=True))
    return inputs, labels - 1


@pytest.mark.parametrize(
    ("logits", "data", "collate"),
    [
        (1, labelled([True, False]), None),
        (1, labelled([0.1, 0.9]), None),
        (1, Subset(labelled([0, 7, 1]), [0, 2]), None),
        (1, labelled([1, 2]), from_zero),
        (3, labelled([[0.33, 0.33, 0.33]]), None),
        (3, labelled([2, -100]), None),
    ],
)
def test_sound_labels_pass(run_dir, logits, data, collate):
    trained(run_dir, nn.Linear(4, logits), data, data, epochs=1, collate=collate)
    assert points(run_dir)["valid/loss"][0][1] > 0


def test_the_default_step_compiles_to_one_graph():
    model, batch = nn.Linear(4, 3), labelled([0, 2]).tensors
    compiled = torch.compile(classify, backend="eager", fullgraph=True)
    assert compiled(model, batch)["loss"] == classify(model, batch)["loss"]
