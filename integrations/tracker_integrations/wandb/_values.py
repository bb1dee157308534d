"""Sorts the values of ``wandb.log`` into numbers and media."""

import copy
import io
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from tracker._shared.foreign import is_picture
from tracker_integrations._adapters.session import Session
from tracker_integrations._adapters.unsupported import is_absent, skip
from tracker_integrations.wandb._media import Histogram, Html, Image, Media, Table

_DEEPEST = 16


def sorted_out(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each name with a float, a scalar on a device or a ``Media``, which no one else holds."""
    for key, value in values.items():
        name = f"{prefix}{key}"
        if type(value) is float or isinstance(value, numbers.Real):
            yield name, float(value)
        elif value is None or is_absent(value):
            continue  # the call that made it has warned
        elif isinstance(value, Mapping) and prefix.count("/") < _DEEPEST:
            yield from sorted_out(value, f"{name}/")
        elif isinstance(value, list | tuple) and value and _is_media(value[0]):
            yield from sorted_out(dict(enumerate(value)), f"{name}/")
        elif (converted := _converted(value)) is not None:
            yield name, converted
        else:
            skip(f"the {type(value).__name__} logged as {name!r}")


def _is_media(value: Any) -> bool:
    return isinstance(value, Media | str) or is_absent(value)


def _converted(value: Any) -> Any:
    if isinstance(value, Table):
        value = copy.copy(value)
        value.columns, value.data = list(value.columns), list(value.data)
    if isinstance(value, Media):
        return value
    if isinstance(value, str):
        return Html(io.StringIO(value))
    if hasattr(value, "itertuples"):
        return Table(dataframe=value)
    if is_picture(value) or hasattr(value, "figure"):
        return Image(value)
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        if not getattr(value, "is_cpu", True):
            return value.detach().clone()  # reading it would wait for the device
        return float(item) if isinstance(item := value.item(), numbers.Real) else None
    return Histogram(value) if hasattr(value, "shape") or isinstance(value, list | tuple) else None


def record(session: Session, library: str, row: dict[str, Any], step: int) -> None:
    """Takes what ``sorted_out`` has yielded."""
    media = {name: value for name, value in row.items() if isinstance(value, Media)}
    session.log(library, {k: v for k, v in row.items() if k not in media} if media else row, step)
    for name, value in media.items():
        try:
            value.record(session, name, step)
        except Exception as error:
            skip(f"wandb.{type(value).__name__} {name!r}", error)
