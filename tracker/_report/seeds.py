"""Which runs repeat one experiment with other seeds."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tracker._core.config import flatten
from tracker._view.configs import key_words, names_own_folder
from tracker._view.summary import Summary

_SEED_WORDS = frozenset({"seed", "seeds"})


def is_seed(key: str) -> bool:
    words = key_words(key)
    return bool(_SEED_WORDS.intersection(words[-1:])) or words in (
        ["seed", "everything"],
        ["seed", "value"],
        ["random", "state"],
    )


def experiment(summary: Summary) -> tuple[dict[str, Any], dict[str, Any]]:
    """A run's flat config as what it tries and its seeds, without its own folder."""
    tried: dict[str, Any] = {}
    seeds: dict[str, Any] = {}
    for key, value in flatten(summary.config).items():
        if not names_own_folder(key, value, summary.dir):
            (seeds if is_seed(key) else tried)[key] = value
    return tried, seeds


def seed_groups(summaries: Sequence[Summary]) -> list[list[int]]:
    """The indices of runs that try the same thing with at least two different seeds."""
    found: dict[str, dict[int, str]] = {}
    for index, summary in enumerate(summaries):
        tried, seeds = experiment(summary)
        if seeds:
            found.setdefault(identity(tried), {})[index] = identity(seeds)
    return [list(group) for group in found.values() if len(set(group.values())) > 1]


def identity(config: Mapping[str, Any]) -> str:
    """Equal for equal settings: the order of keys is none, nor is 1 against 1.0."""
    return json.dumps(json.loads(json.dumps(config), parse_float=_number), sort_keys=True)


def _number(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


def shared_stem(names: Sequence[str]) -> str:
    """What ``adam-seed1`` and ``adam-seed2`` have in common: ``adam``."""
    prefix = os.path.commonprefix(list(names))  # noqa: RUF071 (these are not paths)
    return re.sub(r"([\W_]+s|[\W_]*(seed|run))?[\W_]*\d*$", "", prefix)
