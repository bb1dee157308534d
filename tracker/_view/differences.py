"""Comparing two sets of curves that should be the same, without being misled by timings."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

#: Each metric's steps and values.
Curves = Mapping[str, tuple[Any, Any]]

#: Another order of summing in single precision stays below this, relative to the values' size.
ROUNDING = 1e-5
_READING = frozenset(
    """time times timing timestamp clock wall elapsed duration latency eta second seconds sec secs
    s ms us ns minutes hours dt speed throughput fps sps tps ips wps mfu flops tflops mem memory ram
    vram rss allocated reserved gb gib mb mib util utilization power watts cpu gpu disk pid
    runtime walltime""".split()  # noqa: SIM905 (a list would take a line for each word)
)
_LOSS = frozenset({"loss", "losses", "nll", "mse"})
_RESULT = _LOSS | {"acc", "accuracy", "lr", "norm", "grad", "error", "score", "reward", "ppl"}


class Difference(NamedTuple):
    """Where one metric first differs. The sizes are relative to the metric's usual size."""

    step: int
    name: str
    first: float
    second: float
    size: float
    largest: float


class Comparison(NamedTuple):
    #: The first and last step that both sides have, if they share any.
    span: tuple[int, int] | None
    #: The earliest comes first.
    differences: list[Difference]
    #: The names that differ and were taken for timings or readings of the machine.
    readings: list[str]


def compare(first: Curves, second: Curves) -> Comparison:
    """A reading is known by its name, or as a fraction that differs where a loss does not explain it."""
    shared = {name: _aligned(first[name], second[name]) for name in first if name in second}
    shared = {name: arrays for name, arrays in shared.items() if len(arrays[0])}
    found = {name: each for name in shared if (each := _difference(name, *shared[name]))}
    losses = [name for name in shared if _words(name) & _LOSS]
    has_exact_loss = any(name not in found for name in losses)

    def is_reading(name: str) -> bool:
        if (words := _words(name)) & _RESULT:
            return False
        _, own, other = shared[name]
        unexplained = has_exact_loss or (bool(losses) and bool((own != other).all()))
        return bool(words & _READING) or (unexplained and not (own == own.round()).all())

    steps = [shared[name][0] for name in shared if name in losses or not _words(name) & _READING]
    span = (int(min(map(np.min, steps))), int(max(map(np.max, steps)))) if steps else None
    differences = [each for name, each in found.items() if not is_reading(name)]
    differences.sort(key=lambda each: (each.step, each.name not in losses, each.name))
    return Comparison(span, differences, sorted(filter(is_reading, found)))


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def _aligned(first: tuple[Any, Any], second: tuple[Any, Any]) -> tuple[Any, Any, Any]:
    """Returns the shared steps, and each side's values there."""
    (steps, values), (other_steps, other_values) = first, second
    count = min(len(steps), len(other_steps))
    if np.array_equal(steps[:count], other_steps[:count]):
        return steps[:count], values[:count], other_values[:count]
    shared, own, other = np.intersect1d(steps, other_steps, return_indices=True)
    return shared, values[own], other_values[other]


def _difference(name: str, steps: Any, first: Any, second: Any) -> Difference | None:
    differs = (first != second) & ~(np.isnan(first) & np.isnan(second))
    if not differs.any():
        return None
    finite, at = np.abs(first[np.isfinite(first)]), int(differs.argmax())
    scale = np.maximum(np.abs(first[differs]), np.median(finite) if len(finite) else 0)
    with np.errstate(all="ignore"):
        sizes = np.nan_to_num(np.abs(first[differs] - second[differs]) / scale, nan=np.inf)
    values = float(first[at]), float(second[at]), float(sizes[0]), float(sizes.max())
    return Difference(int(steps[at]), name, *values)


def describe(difference: Difference, first: str, second: str) -> str:
    """``first`` and ``second`` say which side each value is from, as in "in run a"."""
    digits = 9 if difference.size < 1e-3 else 5
    return (
        f"{difference.name} is {difference.first:.{digits}g} {first} and "
        f"{difference.second:.{digits}g} {second}"
    )
