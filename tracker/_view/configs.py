"""Compares configs, and formats their values so that differences are visible."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from tracker._shared.config import flatten

_FEW_KEYS = 4
#: Keys that say where a run goes, whatever their value: the folder may have been renamed since.
_OUTPUT_KEY = re.compile(
    r"dir|(.*\.)?(run_name|(run|out|output|log|logging|save|default_root)_?dir)"
)
_FOLDER_WORDS = frozenset({"dir", "directory", "folder", "out", "output", "path"})
_LIKE_A_LITERAL = re.compile(r"|-|true|false|null|-?[0-9]+(\.[0-9]*)?(e[-+]?[0-9]+)?")


def config_differences(configs: Sequence[Mapping[str, Any]]) -> dict[str, dict[int, Any]]:
    """Maps each dotted key that differs to its values, by the index of each config that has it."""
    by_key: dict[str, dict[int, Any]] = {}
    for index, config in enumerate(configs):
        for key, value in flatten(config).items():
            by_key.setdefault(key, {})[index] = value
    return {
        key: values
        for key, values in sorted(by_key.items())
        if len(values) < len(configs) or len(set(map(identity, values.values()))) > 1
    }


def distinguishing_keys(differing: Mapping[str, Mapping[int, Any]]) -> tuple[list[str], list[str]]:
    """Splits keys into those worth a column, with the most distinguishing first, and the rest."""
    apart = {}
    for key, values in differing.items():
        counts = Counter(map(identity, values.values()))
        apart[key] = len(values) - max(counts.values())
    varied = sorted((key for key in apart if apart[key]), key=lambda key: -apart[key])
    lacking = [key for key in apart if not apart[key]]
    # One run from another script would otherwise turn every key of the others into a column.
    return (varied + lacking, []) if len(lacking) <= _FEW_KEYS else (varied, lacking)


def key_words(key: str) -> list[str]:
    """Splits a key's last part into words: ``data.randomSeed`` gives ``random`` and ``seed``."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", key.rpartition(".")[2])]


def without_own_folder(flat: Mapping[str, Any], run_dir: Path) -> dict[str, Any]:
    """Drops the keys that only say where the run is kept, since they differ between all runs."""
    return {key: value for key, value in flat.items() if not _names_own_folder(key, value, run_dir)}


def _names_own_folder(key: str, value: Any, run_dir: Path) -> bool:
    """A key such as ``name`` or ``path`` counts only if its value holds the folder's name.

    The value alone is not enough: ``optimizer: adam`` is a real setting in a folder called ``adam``.
    """
    if _OUTPUT_KEY.fullmatch(key):
        return True
    about_folder = key in ("name", "run") or bool(_FOLDER_WORDS.intersection(key_words(key)[-1:]))
    return about_folder and isinstance(value, str) and run_dir.name in PurePosixPath(value).parts


def identity(value: Any) -> str:
    """Returns a key for comparing settings. 1 equals 1.0, NaN equals itself, and True is not 1."""
    return repr(_canonical(value))


def setting(value: Any) -> str:
    """Formats a config value in full. 1 and 1.0 look the same, and the text "1" gets quotes."""
    if isinstance(value, str) and not _LIKE_A_LITERAL.fullmatch(value):
        return value
    value = _canonical(value)
    return str(value) if type(value) is int else json.dumps(value, ensure_ascii=False)


def _canonical(value: Any) -> Any:
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) < 1e15 else value
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    if isinstance(value, dict):
        return {key: _canonical(item) for key, item in sorted(value.items())}
    return value
