"""Checking the arguments of ``Run``'s methods, without reading anything from a device."""

import enum
import math
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any

from tracker._shared.foreign import is_missing, is_picture, loaded
from tracker._shared.text import encodable
from tracker.errors import MetricError, UsageError

_LARGEST_STEP = 2**63 - 1
#: This ends the descent into a mapping that contains itself.
_LONGEST_PREFIX = 256


def merged(metrics: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    if not hasattr(metrics, "items"):  # a pandas Series is no Mapping, but has items
        raise MetricError(
            f"run.log takes a mapping or keywords, as in run.log(loss=0.5), "
            f"not {type(metrics).__name__}"
        )
    return dict(metrics.items()) | keywords


def numbers_in(
    values: Mapping[Any, Any], reject: Callable[[object, UsageError], None], prefix: str = ""
) -> dict[str, Any]:
    """Returns a call's values under checked names, without those that are missing or unusable."""
    usable = {}
    for key, value in values.items():
        try:
            name = prefix + (key if type(key) is str and key.isascii() else _metric_name(key))
            if type(value) is float:
                usable[name] = value
            elif isinstance(value, Mapping) and len(prefix) < _LONGEST_PREFIX:
                usable |= numbers_in(value, reject, f"{name}/")
            elif (result := number(name, value)) is not None:
                usable[name] = result
        except UsageError as error:
            reject(f"{prefix}{key}", error)
    return usable


def _metric_name(key: object) -> str:
    key = key.value if isinstance(key, enum.Enum) else key
    # An integer is taken too, such as the index of a class.
    if not isinstance(key, str | numbers.Integral) or encodable(str(key)) != str(key):
        raise MetricError(f"the metric name {key!r} is not valid text; use a str")
    return str(key)


def number(name: str, value: Any) -> Any:
    """Returns a float, or the tensor itself if it is on a device, or None for a missing value."""
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    torch = loaded("torch")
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
            return value.to_dense()
        value = value.to_dense() if value.is_sparse else value
        return float((value.reshape(()) if value.ndim else value).tolist())
    if not isinstance(value, numbers.Real) and hasattr(value, "dtype") and hasattr(value, "item"):
        if math.prod(value.shape) != 1:
            raise _not_a_scalar(name, tuple(value.shape))
        value = None if _is_masked(value) else value.item()
    if is_missing(value):
        return None
    if isinstance(value, numbers.Real) or type(value).__name__ == "Decimal":
        try:
            return float(value)
        except OverflowError:
            return math.inf if value > 0 else -math.inf
    raise MetricError(f"{name!r} is {_explain(value)}")


def _is_masked(value: Any) -> bool:
    masked_arrays = loaded("numpy.ma")
    return masked_arrays is not None and bool(masked_arrays.is_masked(value))


def _not_a_scalar(name: str, shape: tuple[int, ...]) -> MetricError:
    return MetricError(
        f"{name!r} has shape {shape} and a metric is one number; reduce it with .mean(), "
        "or use run.log_histogram or run.log_image"
    )


def _explain(value: object) -> str:
    if isinstance(value, str | bytes):
        return "text and a metric is a number; use float() on it, or run.log_text or run.tag"
    if is_picture(value):
        return "a picture and a metric is a number; use run.log_image"
    if hasattr(value, "itertuples"):
        return "a DataFrame and a metric is a number; use run.log_table"
    if isinstance(value, Mapping):
        return "a mapping where a number is needed; nest mappings less deeply"
    return (
        f"a {type(value).__name__} and a metric is one number; give a float, a NumPy scalar or a "
        "one-element tensor, or use run.log_histogram"
    )


def weight(n: Any) -> Any:
    n = number("n", n)
    n = 1.0 if n is None else n
    if type(n) is float and not 0 <= n < math.inf:
        raise MetricError(f"n is {n}; it weighs the values in means, so give a count of 0 or more")
    return n


def integer(name: str, value: Any, least: int = -_LARGEST_STEP) -> int:
    try:
        plain = value.item() if hasattr(value, "item") else value
        result = operator.index(
            int(plain) if type(plain) is float and plain.is_integer() else plain
        )
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"{name} is {value!r}; give an integer") from None
    if not least <= result <= _LARGEST_STEP:
        raise UsageError(f"{name} is {result}; give an integer from {least} to 2**63 - 1")
    return result


def text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise UsageError(f"{name} is {value!r}; give some text")
    return encodable(value)
