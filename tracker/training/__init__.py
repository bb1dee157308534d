"""Built-in training loops. They use nothing of a ``Run`` that your own loop could not."""

from typing import TYPE_CHECKING

from tracker._lazy import load_lazily

if TYPE_CHECKING:
    from tracker.training._config._trained import load_model
    from tracker.training._fit import fit
    from tracker.training._recipe import Recipe, Transfer
    from tracker.training.federated._federate import federate

__all__ = ["Recipe", "Transfer", "federate", "fit", "load_model"]

# Names load on first use, so that a recipe can be checked without importing torch.
_HOMES = {
    "Recipe": "_recipe",
    "Transfer": "_recipe",
    "federate": "federated._federate",
    "fit": "_fit",
    "load_model": "_config._trained",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = load_lazily(__name__, _HOMES)
