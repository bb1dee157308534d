"""Helpers for ``tracker.training.federate``: dataset splits and the default aggregation rule."""

from typing import TYPE_CHECKING

from tracker._lazy import load_lazily

if TYPE_CHECKING:
    from tracker.training.federated._rules import weighted_mean
    from tracker.training.federated._splits import split_dirichlet, split_iid

__all__ = ["split_dirichlet", "split_iid", "weighted_mean"]

# Names load on first use, so that a config's section can be checked without importing torch.
_HOMES = {"split_dirichlet": "_splits", "split_iid": "_splits", "weighted_mean": "_rules"}

if not TYPE_CHECKING:
    __getattr__, __dir__ = load_lazily(__name__, _HOMES)
