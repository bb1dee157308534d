"""Tells a run's seeds from its other settings, and names the runs that differ only in seeds."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tracker._record.summary import Summary
from tracker._shared.config import flatten
from tracker._view.configs import (
    config_differences,
    key_words,
    setting,
    without_own_folder,
)

_SEED_WORDS = frozenset({"seed", "seeds"})
#: A date in a run's name, and the time or whatever else comes after it.
_TIMESTAMP = re.compile(r"20\d\d[-_.]?[01]\d[-_.]?[0-3]\d.*")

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


def group_labels(
    members: Sequence[Sequence[str]],
    runs: Mapping[str, Summary],
    configs: Sequence[Mapping[str, Any]],
) -> list[str]:
    """Labels groups of seeds by their runs' names if those differ, or else by their settings."""
    # A sweep's trials are only numbered, so their names say nothing.
    stems = ["" if "trial" in runs[each[0]].tags else _shared_stem(each) for each in members]
    uses = Counter(stems)
    return [
        stem if stem and uses[stem] == 1 else own or _unnamed(names)
        for stem, own, names in zip(stems, _described(configs), members, strict=True)
    ]


def _unnamed(names: Sequence[str]) -> str:
    return f"{len(names)} seeds" if _TIMESTAMP.search(names[0]) else f"like {names[0]}"


def _described(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Words what differs between configs, as briefly as still tells them apart."""
    keys = list(config_differences(configs))
    ends = Counter(key.rpartition(".")[2] for key in keys)
    names = {key: end if ends[end := key.rpartition(".")[2]] == 1 else key for key in keys}

    def term(key: str, value: Any, digits: int) -> str:
        if isinstance(value, float) and abs(float(short := f"{value:.{digits}g}") - value) > 0:
            return f"{names[key]}≈{short}"
        return f"{names[key]}={setting(value)}"

    for digits in (3, 6, 17):
        texts = [", ".join(term(k, each[k], digits) for k in keys if k in each) for each in configs]
        if len(set(texts)) == len(texts):
            break
    return texts


def _shared_stem(names: Sequence[str]) -> str:
    """Returns what names have in common: ``adam`` for ``adam-seed1`` and ``adam-seed2``."""
    undated = [_TIMESTAMP.sub("", name) for name in names]
    prefix = os.path.commonprefix(undated)  # noqa: RUF071 (these are not paths)
    if any(name[len(prefix) :][:1].isalpha() for name in undated):
        prefix = re.sub(r"[^\W\d_]+$", "", prefix)  # the names only begin a word alike
    return re.sub(r"([\W_]+s|[\W_]*(seed|run))?[\W_]*\d*$", "", prefix)
