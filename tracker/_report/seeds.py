"""Finds the runs that repeat one experiment with different seeds, and names them."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tracker._record.summary import Summary
from tracker._report.plain import digest, line
from tracker._shared.config import flatten
from tracker._view.configs import (
    config_differences,
    identity,
    key_words,
    setting,
    without_own_folder,
)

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


def named_groups(
    groups: Sequence[Sequence[int]],
    runs: Mapping[str, Summary],
    hyperparameters: Sequence[Mapping[str, Any]],
) -> list[dict[str, str]]:
    """Labels groups of seeds by their runs' names if those differ, or else by their settings."""
    names = list(runs)
    members = [[names[index] for index in group] for group in groups]
    configs = [hyperparameters[group[0]] for group in groups]
    # A sweep's trials are only numbered, so their names say nothing.
    stems = ["" if "trial" in runs[each[0]].tags else _shared_stem(each) for each in members]
    uses = Counter(stems)
    return [
        {
            "id": digest(identity(config)),
            "label": line(stem if stem and uses[stem] == 1 else own or f"like {first}", 200),
        }
        for stem, own, config, (first, *_) in zip(
            stems, _described(configs), configs, members, strict=True
        )
    ]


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
    prefix = os.path.commonprefix(list(names))  # noqa: RUF071 (these are not paths)
    return re.sub(r"([\W_]+s|[\W_]*(seed|run))?[\W_]*\d*$", "", prefix)
