"""Perplexity and PSNR, which the console shows and the ``derived`` plugin records."""

import math
from collections.abc import Mapping


def source(choice: bool | str) -> str | None:
    """Returns the metric that an option names, or None if it is off."""
    return "loss" if choice is True else choice or None


def derived_values(
    means: Mapping[str, float], perplexity: bool | str, psnr: bool | str, peak: float
) -> dict[str, float]:
    values = {}
    if (name := source(perplexity)) and name in means:
        values["perplexity"] = math.inf if means[name] > 709 else math.exp(means[name])
    if (name := source(psnr)) and name in means:
        values["psnr"] = _psnr(means[name], peak)
    return values


def _psnr(mean_squared_error: float, peak: float) -> float:
    if mean_squared_error > 0:
        return 20 * math.log10(peak) - 10 * math.log10(mean_squared_error)
    return math.inf if mean_squared_error == 0 else math.nan
