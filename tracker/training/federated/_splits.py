"""Splits one dataset among several clients, for experiments."""

import math
from collections.abc import Sequence, Sized
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import Dataset, Subset

from tracker.errors import UsageError
from tracker.training.federated._settings import Federation

_Item = TypeVar("_Item")


def split_iid(dataset: Dataset[_Item], clients: int, *, seed: int = 0) -> list[Subset[_Item]]:
    """Splits a dataset into random shares whose sizes differ by one at most."""
    order = np.random.default_rng(seed % 2**64).permutation(_size(dataset, clients))
    return [Subset(dataset, np.sort(part).tolist()) for part in np.array_split(order, clients)]


def split_dirichlet(
    dataset: Dataset[_Item],
    clients: int,
    alpha: float = 0.5,
    *,
    seed: int = 0,
    labels: Sequence[int] | None = None,
) -> list[Subset[_Item]]:
    """Splits each class among the clients in proportions drawn from Dirichlet(alpha).

    Every client gets at least one example. Without ``labels`` they are the dataset's ``targets``,
    or else the second item of each example.
    """
    size = _size(dataset, clients)
    if not 0 < alpha < math.inf:
        raise UsageError(f"alpha is {alpha!r}; give a number above 0")
    classes = _classes(dataset, size, labels)
    generator = np.random.default_rng(seed % 2**64)
    shares: list[list[int]] = [[] for _ in range(clients)]
    for label in np.unique(classes):
        members = generator.permutation(np.flatnonzero(classes == label))
        cuts = np.rint(np.cumsum(generator.dirichlet([alpha] * clients)) * len(members))
        for share, part in zip(shares, np.split(members, cuts[:-1].astype(int)), strict=True):
            share.extend(part.tolist())
    for share in shares:
        if not share:
            share.append(max(shares, key=len).pop())
    return [Subset(dataset, sorted(share)) for share in shares]


def split_for_clients(section: Federation, train: Any, seed: int) -> dict[str, Any]:
    """Splits the data among a config's numbered clients, in the same way on every host."""
    names = section.names
    if section.split == "dirichlet":
        shares = split_dirichlet(train, len(names), section.alpha, seed=seed)
    else:
        shares = split_iid(train, len(names), seed=seed)
    return dict(zip(names, shares, strict=True))


def _size(dataset: object, clients: int) -> int:
    if not isinstance(dataset, Sized):
        raise UsageError("only a dataset with a length can be split; give each client its own")
    if type(clients) is not int or not 1 <= clients <= len(dataset):
        raise UsageError(
            f"cannot deal {len(dataset)} examples to {clients!r} clients; "
            f"give a whole number from 1 to {len(dataset)}"
        )
    return len(dataset)


def _classes(dataset: Any, size: int, labels: Any) -> np.ndarray:
    advice = "give one whole-number label per example as labels, or use the IID split"
    try:
        classes = np.asarray(_labels(dataset) if labels is None else labels)
    except (TypeError, LookupError, ValueError) as error:
        raise UsageError(f"cannot read the dataset's classes ({error}); {advice}") from error
    if classes.shape != (size,) or (classes.dtype.kind == "f" and (classes % 1).any()):
        raise UsageError(f"the labels are not {size} classes; {advice}")
    return classes


def _labels(dataset: Any) -> Any:
    # Reading every example would decode every image.
    underlying = dataset.dataset if isinstance(dataset, Subset) else dataset
    if (targets := getattr(underlying, "targets", None)) is None:
        return [np.asarray(dataset[index][1]) for index in range(len(dataset))]
    return targets if underlying is dataset else np.asarray(targets)[list(dataset.indices)]
