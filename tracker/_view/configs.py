"""How the configs of several runs differ."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from tracker._core.config import flatten

_FEW_KEYS = 4
#: Keys that say where a run goes, whatever their value: the folder may have been renamed since.
_OUTPUT_KEY = re.compile(
    r"dir|(.*\.)?(run_name|(run|out|output|log|logging|save|default_root)_?dir)"
)
_FOLDER_WORDS = frozenset({"dir", "directory", "folder", "out", "output", "path"})


def config_differences(configs: Sequence[Mapping[str, Any]]) -> dict[str, dict[int, Any]]:
    """For each dotted key that differs, its value by the index of each config that has it."""
    by_key: dict[str, dict[int, Any]] = {}
    for index, config in enumerate(configs):
        for key, value in flatten(config).items():
            by_key.setdefault(key, {})[index] = value
    return {
        key: values
        for key, values in sorted(by_key.items())
        if len(values) < len(configs) or _differ(list(values.values()))
    }


def telling_keys(differing: Mapping[str, Mapping[int, Any]]) -> tuple[list[str], list[str]]:
    """The keys that deserve a column, those that set the most runs apart first; and the others."""
    apart = {}
    for key, values in differing.items():
        counts = Counter(repr(_identity(value)) for value in values.values())
        apart[key] = len(values) - max(counts.values())
    varied = sorted((key for key in apart if apart[key]), key=lambda key: -apart[key])
    lacking = [key for key in apart if not apart[key]]
    # One run from another script would otherwise turn every key of the others into a column.
    return (varied + lacking, []) if len(lacking) <= _FEW_KEYS else (varied, lacking)


def key_words(key: str) -> list[str]:
    """Of the last part of a dotted key, so ``data.randomSeed`` gives ``random`` and ``seed``."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", key.rpartition(".")[2])]


def names_own_folder(key: str, value: Any, run_dir: Path) -> bool:
    """A vaguer key needs the folder's name in its value, which alone is not enough.

    ``optimizer: adam`` is a real setting even in a folder called ``adam``.
    """
    if _OUTPUT_KEY.fullmatch(key):
        return True
    about_folder = key in ("name", "run") or bool(_FOLDER_WORDS.intersection(key_words(key)[-1:]))
    return about_folder and isinstance(value, str) and run_dir.name in PurePosixPath(value).parts


def _differ(values: list[Any]) -> bool:
    first = _identity(values[0])
    return any(_identity(value) != first for value in values[1:])


def _identity(value: Any) -> Any:
    """1 and 1.0 are one setting; ``True`` and 1 are two; NaN equals itself."""
    if isinstance(value, list):
        return [_identity(item) for item in value]
    if isinstance(value, dict):
        return {key: _identity(item) for key, item in sorted(value.items())}
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return (json.dumps(value),) if isinstance(value, bool) or value != value else value
