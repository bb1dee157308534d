"""Which runs repeat one experiment with other seeds."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from tracker._core.config import flatten
from tracker._view.summary import Summary

_SEED_WORDS = frozenset({"seed", "seeds"})
#: Keys that say where a run goes, whatever their value: the folder may have been renamed since.
_OUTPUT_KEY = re.compile(
    r"dir|(.*\.)?(run_name|(run|out|output|log|logging|save|default_root)_?dir)"
)
_FOLDER_WORDS = frozenset({"dir", "directory", "folder", "out", "output", "path"})


def _words(key: str) -> list[str]:
    """Of the last part of a dotted key, so ``data.randomSeed`` gives ``random`` and ``seed``."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", key.rpartition(".")[2])]


def is_seed(key: str) -> bool:
    words = _words(key)
    return bool(_SEED_WORDS.intersection(words[-1:])) or words in (
        ["seed", "everything"],
        ["seed", "value"],
        ["random", "state"],
    )


def names_own_folder(key: str, value: Any, run_dir: Path) -> bool:
    """A vaguer key needs the folder's name in its value, which alone is not enough.

    ``optimizer: adam`` is a real setting even in a folder called ``adam``.
    """
    if _OUTPUT_KEY.fullmatch(key):
        return True
    about_folder = key in ("name", "run") or bool(_FOLDER_WORDS.intersection(_words(key)[-1:]))
    return about_folder and isinstance(value, str) and run_dir.name in PurePosixPath(value).parts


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
