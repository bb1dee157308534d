"""Built-in training loops. They use nothing of a ``Run`` that your own loop could not."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tracker.training._fit import fit
    from tracker.training._recipe import Recipe, Transfer
    from tracker.training.federated._federate import federate

__all__ = ["Recipe", "Transfer", "federate", "fit"]

# Names load on first use, so that a recipe can be checked without importing torch.
_HOMES = {
    "Recipe": "_recipe",
    "Transfer": "_recipe",
    "federate": "federated._federate",
    "fit": "_fit",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
