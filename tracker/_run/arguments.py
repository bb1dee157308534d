"""Checking the arguments of ``Run``'s methods, without reading anything from a device."""

import math
import numbers
import operator
import sys
from collections.abc import Mapping
from typing import Any

from tracker._shared.text import encodable
from tracker.errors import MetricError, UsageError

_LARGEST_STEP = 2**63 - 1


def merged(metrics: Mapping[str, Any], keywords: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(metrics, Mapping):
        raise MetricError(
            f"run.log takes a mapping or keywords, as in run.log(loss=0.5), "
            f"not {type(metrics).__name__}"
        )
    return {**metrics, **keywords}


def check_names(values: Mapping[Any, Any]) -> None:
    try:
        "".join(values).encode()
    except (TypeError, UnicodeError):
        name = next(k for k in values if not isinstance(k, str) or not k.isprintable())
        raise MetricError(f"the metric name {name!r} is not valid text; use a str") from None


def number(name: str, value: Any) -> Any:
    """Returns a float, or the tensor itself if it is on a device."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.numel() != 1:
            raise _not_a_scalar(name, tuple(value.shape))
        if value.is_complex() or value.is_meta:
            raise MetricError(f"{name!r} is a tensor with no real value; log a real number")
        if type(value) is not torch.Tensor and hasattr(value, "full_tensor"):
            value = (
                value.detach().full_tensor()
            )  # a replicated DTensor needs no collective for this
            value = value.wait() if hasattr(value, "wait") else value
        if not value.is_cpu:
            return value
        return float((value.reshape(()) if value.ndim else value).tolist())
    if not isinstance(value, numbers.Real) and hasattr(value, "dtype") and hasattr(value, "item"):
        if math.prod(value.shape) != 1:
            raise _not_a_scalar(name, tuple(value.shape))
        value = value.item()
    if isinstance(value, numbers.Real) or type(value).__name__ == "Decimal":
        try:
            return float(value)
        except OverflowError:
            return math.inf if value > 0 else -math.inf
    raise MetricError(f"{name!r} is {_explain(value)}")


def _not_a_scalar(name: str, shape: tuple[int, ...]) -> MetricError:
    return MetricError(
        f"{name!r} has shape {shape} and a metric is one number; reduce it with .mean(), "
        "or use run.log_histogram or run.log_image"
    )


def _explain(value: object) -> str:
    if value is None:
        return "None and a metric is a number; leave it out, or log float('nan')"
    if isinstance(value, str | bytes):
        return "text and a metric is a number; use float() on it, or run.log_text or run.tag"
    if isinstance(value, Mapping):
        return "a mapping and a metric is a number; flatten it to names such as 'valid/loss'"
    return (
        f"a {type(value).__name__} and a metric is one number; give a float, a NumPy scalar or a "
        "one-element tensor, or use run.log_histogram"
    )


def weight(n: Any) -> Any:
    n = number("n", n)
    if type(n) is float and not 0 <= n < math.inf:
        raise MetricError(f"n is {n}; it weighs the values in means, so give a count of 0 or more")
    return n


def integer(name: str, value: Any, least: int = -_LARGEST_STEP) -> int:
    try:
        result = operator.index(
            int(value) if type(value) is float and value.is_integer() else value
        )
    except TypeError:
        raise UsageError(f"{name} is {value!r}; give a integer number") from None
    if not least <= result <= _LARGEST_STEP:
        raise UsageError(f"{name} is {result}; give a integer number from {least} to 2**63 - 1")
    return result


def text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise UsageError(f"{name} is {value!r}; give some text")
    return encodable(value)
