"""Running a config's ``federated:`` section in this process."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import nn

from tracker import Run
from tracker.training._recipe import Recipe
from tracker.training.federated._federate import in_process
from tracker.training.federated._rules import Rule
from tracker.training.federated._settings import Federation
from tracker.training.federated._splits import split_dirichlet, split_iid


def shares(section: Federation[Any], train: Any, seed: int) -> list[Any]:
    """The training data, dealt to the section's clients. Every host deals it the same way."""
    if section.split == "dirichlet":
        return split_dirichlet(train, len(section.names), section.alpha, seed=seed)
    return split_iid(train, len(section.names), seed=seed)


def run_section(
    run: Run,
    section: Federation[Any],
    model: nn.Module,
    train: Any,
    valid: Any,
    recipe: Recipe,
    *,
    load: Callable[[Any], Any],
    aggregate: Rule | None = None,
    test: Any = None,
) -> None:
    """``load`` gives a source's training set. One that fails is a client failure, and is retried."""
    sources: dict[str, Callable[[], Any]]
    if isinstance(section.clients, int):
        dealt = shares(section, train, recipe.seed)
        sources = {name: partial(dealt.__getitem__, i) for i, name in enumerate(section.names)}
    else:
        sources = {name: cache(partial(load, source)) for name, source in section.clients.items()}
    in_process(run, model, sources, valid, recipe, section, test=test, rule=aggregate)
