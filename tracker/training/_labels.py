"""Refuses labels that the default loss would accept in silence, but learn nothing useful from."""

import torch
from torch import Tensor

from tracker.errors import UsageError

#: The class number that cross entropy leaves out.
_IGNORED = -100
#: Allows for probabilities that were rounded, or kept in half precision.
_SLACK = 0.02
_MOST_LISTED = 6


def check_labels(name: str, labels: Tensor, logits: torch.Size) -> None:
    """Checks the labels of any number of samples, for the same three cases as ``classify``."""
    labels = labels.detach().cpu().float()
    if len(logits) == 1 or logits[1] == 1:
        if not ((labels >= 0) & (labels <= 1)).all():
            raise UsageError(
                f"{name} has the labels {_listed(labels)}, and a model with one logit needs them "
                "from 0 to 1; map the two classes to 0 and 1, or for regression give "
                "Recipe(step=...)"
            )
    elif labels.shape[1:] == logits[1:]:
        fine = ((labels.sum(1) - 1).abs() <= _SLACK) & (labels >= 0).all(1)
        if not fine.all():
            row = labels.movedim(1, -1)[~fine][0]
            raise UsageError(
                f"{name} has the labels [{_joined(row)}] in one row, with the sum {row.sum():g}, "
                "and soft targets are probabilities that sum to 1; for several labels a sample, "
                "give Recipe(step=...) with binary_cross_entropy_with_logits, and for regression "
                "with mse_loss"
            )
    else:
        fine = (labels >= 0) & (labels < logits[1]) & (labels == labels.round())
        if not (fine | (labels == _IGNORED)).all():
            raise UsageError(
                f"{name} has the labels {_listed(labels)}, and a model with {logits[1]} logits "
                f"needs whole numbers from 0 to {logits[1] - 1}; number the classes from 0 and "
                "give the model a logit for each, or for other tasks give Recipe(step=...)"
            )


def _listed(labels: Tensor) -> str:
    return _joined(labels.unique())


def _joined(values: Tensor) -> str:
    if len(values) > _MOST_LISTED:
        return f"{_joined(values[: _MOST_LISTED - 1])}, ..., {values[-1]:g}"
    return ", ".join(f"{each:g}" for each in values.tolist())
