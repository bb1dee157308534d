import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset, TensorDataset

from support.federation import blobs
from tracker.errors import UsageError
from tracker.training.federated import split_dirichlet, split_iid


@given(st.integers(1, 20), st.integers(0, 20), st.floats(1e-3, 100), st.integers(0, 2**63))
def test_every_example_goes_to_one_client_and_none_is_empty(clients, spare, alpha, seed):
    data = blobs(clients + spare)
    even = split_iid(data, clients, seed=seed)
    for shares in (even, split_dirichlet(data, clients, alpha, seed=seed)):
        assert len(shares) == clients
        assert all(map(len, shares))
        assert sorted(index for each in shares for index in each.indices) == list(range(len(data)))
    assert max(map(len, even)) - min(map(len, even)) <= 1


@pytest.mark.parametrize("split", [split_iid, split_dirichlet])
def test_the_seed_decides(split):
    first, again, other = (split(blobs(60), 3, seed=seed)[0].indices for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("alpha", [0.1, 1, 10])
def test_class_shares_have_the_variance_of_a_dirichlet(alpha):
    labels = np.arange(100_000) % 200
    shares = split_dirichlet(range(len(labels)), 5, alpha, labels=labels)
    parts = np.array([np.bincount(labels[each.indices], minlength=200) for each in shares]) / 500
    assert parts.var() == pytest.approx(0.2 * 0.8 / (5 * alpha + 1), rel=0.15)


def test_labels_come_from_targets_without_reading_an_example():
    class Images:
        targets = (0, 1, 0, 1, 0, 1)

        def __len__(self):
            return 6

    shares = split_dirichlet(Subset(Images(), [1, 2, 3, 4]), 2, 1e6)
    assert [sorted(index % 2 for index in each.indices) for each in shares] == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: split_iid(blobs(2), 3), "cannot deal 2 examples to 3 clients"),
        (lambda: split_iid(iter([1]), 1), "with a length"),
        (lambda: split_dirichlet(blobs(9), 3, 0), "alpha is 0"),
        (lambda: split_dirichlet(TensorDataset(torch.ones(4)), 2), "cannot read"),
        (lambda: split_dirichlet(blobs(2), 2, labels=[0.5, 1.0]), "not 2 classes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(UsageError, match=message):
        call()
