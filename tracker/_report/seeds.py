"""Finds the runs that repeat one experiment with different seeds."""

import os
import re
from collections.abc import Sequence
from typing import Any

from tracker._record.summary import Summary
from tracker._shared.config import flatten
from tracker._view.configs import identity, key_words, without_own_folder

_SEED_WORDS = frozenset({"seed", "seeds"})

#: A flat config in two parts: its hyperparameters and its seeds.
Experiment = tuple[dict[str, Any], dict[str, Any]]


def _is_seed(key: str) -> bool:
    words = key_words(key)
    return bool(_SEED_WORDS.intersection(words[-1:])) or words in (
        ["seed", "everything"],
        ["seed", "value"],
        ["random", "state"],
    )


def experiment(summary: Summary) -> Experiment:
    hyperparameters: dict[str, Any] = {}
    seeds: dict[str, Any] = {}
    for key, value in without_own_folder(flatten(summary.config), summary.dir).items():
        (seeds if _is_seed(key) else hyperparameters)[key] = value
    return hyperparameters, seeds


def seed_groups(experiments: Sequence[Experiment]) -> list[list[int]]:
    """Groups the indices of runs that have the same hyperparameters and at least two seeds."""
    found: dict[str, dict[int, str]] = {}
    for index, (hyperparameters, seeds) in enumerate(experiments):
        if seeds:
            found.setdefault(identity(hyperparameters), {})[index] = identity(seeds)
    return [list(group) for group in found.values() if len(set(group.values())) > 1]


def shared_stem(names: Sequence[str]) -> str:
    """Returns what names have in common: ``adam`` for ``adam-seed1`` and ``adam-seed2``."""
    prefix = os.path.commonprefix(list(names))  # noqa: RUF071 (these are not paths)
    return re.sub(r"([\W_]+s|[\W_]*(seed|run))?[\W_]*\d*$", "", prefix)
