"""Converts a trainer's logged values and hyperparameters into forms that a run can record."""

import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import torch

_MAX_ITEMS = 10_000


def flat_values(logs: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value as a float, a device scalar or text. Nested names are joined by a slash."""
    for key, value in logs.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from flat_values(value, f"{name}/")
            continue
        if hasattr(value, "shape") and hasattr(value, "item") and math.prod(value.shape) == 1:
            if isinstance(value, torch.Tensor) and not value.is_cpu and not value.is_complex():
                yield name, value.detach()  # reading it would wait for the device
                continue
            value = value.item()
        if value is not None:
            yield name, float(value) if isinstance(value, numbers.Real) else str(value)


def is_repeat(latest: tuple[int, Any] | None, step: int, value: object) -> bool:
    if latest is None or latest[0] != step or isinstance(value, torch.Tensor):
        return False
    return not isinstance(latest[1], torch.Tensor) and repr(latest[1]) == repr(value)  # NaN too


def without_bulk(values: Mapping[str, Any]) -> dict[str, Any]:
    """Describes large values by their shape: trainers collect data too, and a config holds 1 MiB."""
    slim = dict(values)
    for key, value in values.items():
        shape = (len(value),) if isinstance(value, list | tuple | set | dict) else None
        shape = getattr(value, "shape", shape)
        if isinstance(shape, tuple) and math.prod(shape) > _MAX_ITEMS:
            slim[key] = f"{type(value).__name__} of shape {tuple(shape)}"
    return slim
