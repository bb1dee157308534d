"""What goes with ``tracker.training.federate``: splits for experiments, and the default rule."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tracker.training.federated._rules import weighted_mean
    from tracker.training.federated._splits import split_dirichlet, split_iid

__all__ = ["split_dirichlet", "split_iid", "weighted_mean"]

# Names load on first use, so that a config's section can be checked without importing torch.
_HOMES = {"split_dirichlet": "_splits", "split_iid": "_splits", "weighted_mean": "_rules"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
