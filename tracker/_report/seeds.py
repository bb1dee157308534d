"""Which runs repeat one experiment with other seeds."""

import os
import re
from collections.abc import Sequence
from typing import Any

from tracker._record.summary import Summary
from tracker._shared.config import flatten
from tracker._view.configs import identity, key_words, without_own_folder

_SEED_WORDS = frozenset({"seed", "seeds"})

#: A flat config in two parts: what the run tries, and its seeds.
Experiment = tuple[dict[str, Any], dict[str, Any]]


def _is_seed(key: str) -> bool:
    words = key_words(key)
    return bool(_SEED_WORDS.intersection(words[-1:])) or words in (
        ["seed", "everything"],
        ["seed", "value"],
        ["random", "state"],
    )


def experiment(summary: Summary) -> Experiment:
    tried: dict[str, Any] = {}
    seeds: dict[str, Any] = {}
    for key, value in without_own_folder(flatten(summary.config), summary.dir).items():
        (seeds if _is_seed(key) else tried)[key] = value
    return tried, seeds


def seed_groups(experiments: Sequence[Experiment]) -> list[list[int]]:
    """The indices of runs that try the same thing with at least two different seeds."""
    found: dict[str, dict[int, str]] = {}
    for index, (tried, seeds) in enumerate(experiments):
        if seeds:
            found.setdefault(identity(tried), {})[index] = identity(seeds)
    return [list(group) for group in found.values() if len(set(group.values())) > 1]


def shared_stem(names: Sequence[str]) -> str:
    """What ``adam-seed1`` and ``adam-seed2`` have in common: ``adam``."""
    prefix = os.path.commonprefix(list(names))  # noqa: RUF071 (these are not paths)
    return re.sub(r"([\W_]+s|[\W_]*(seed|run))?[\W_]*\d*$", "", prefix)
