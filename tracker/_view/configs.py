"""How the configs of several runs differ."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tracker._core.config import flatten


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


def _differ(values: list[Any]) -> bool:
    first = _identity(values[0])
    return any(_identity(value) != first for value in values[1:])


def _identity(value: Any) -> Any:
    """1 and 1.0 are one setting; ``True`` and 1 are two; NaN equals itself."""
    if isinstance(value, list):
        return [_identity(item) for item in value]
    if isinstance(value, dict):
        return {key: _identity(item) for key, item in value.items()}
    return (json.dumps(value),) if isinstance(value, bool) or value != value else value
