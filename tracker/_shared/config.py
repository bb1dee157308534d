"""Turning a user's config into plain, masked JSON."""

import enum
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import SecretStr

from tracker._shared.config_objects import (
    TYPE_KEY,
    UNSET,
    declared_fields,
    plain_fields,
    public_attributes,
)
from tracker._shared.secrets import MASK, SECRET_KEYS, holds_secret, learn, learn_from, mask_setting
from tracker._shared.text import encodable
from tracker.errors import UsageError

MAX_BYTES = 2**20
MAX_DEPTH = 64
_MOST_NESTED_OBJECTS = 3
_MOST_ITEMS_IN_OBJECT = 100
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
#: A smaller number under a secret's name is a setting, such as a length.
_LEAST_SECRET_NUMBER = 100_000


class _Text(NamedTuple):
    """Text that is still to be masked. An object's text is ``code``, as in ``f(api_key='x')``."""

    text: str
    code: bool


class _Normaliser:
    """Walks one config. It owns the size that is left of the limit."""

    def __init__(self, secret_keys: Sequence[str]) -> None:
        self._secret_keys = secret_keys
        self._budget = MAX_BYTES  # spent as we go, so that shared references cannot blow up
        #: The plain objects that the walk is inside. They may hold data, or each other.
        self._objects: list[object] = []

    def _spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise UsageError("the config is over 1 MiB; keep bulk data with run.log_artifact")

    def visit(self, value: Any, depth: int, secret: bool) -> Any:
        if depth > MAX_DEPTH:
            raise UsageError(
                f"the config is over {MAX_DEPTH} levels deep or holds itself; flatten it"
            )
        self._spend(2)
        if isinstance(value, enum.Enum):
            value = value.value
        if isinstance(value, SecretStr):
            learn(value.get_secret_value())
        if value is None or isinstance(value, bool):
            return value
        if secret and isinstance(value, int) and value >= _LEAST_SECRET_NUMBER:
            value = str(value)
        if isinstance(value, int | float):
            return self._number(value)
        if self._objects and _size(value) > _MOST_ITEMS_IN_OBJECT:
            return f"<{type(value).__name__} of {_size(value)}>"
        if (fields := plain_fields(value)) is not None:
            return self.entries(fields, depth, secret)
        if (fields := declared_fields(value)) is not None:
            return {TYPE_KEY: type(value).__name__, **self.entries(fields, depth, secret)}
        if isinstance(value, set | frozenset):
            value = sorted(value, key=repr)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
            return [self.visit(item, depth + 1, secret) for item in _items(value)]
        if hasattr(value, "tolist") and hasattr(value, "shape") and not isinstance(value, type):
            self._spend(math.prod(value.shape))
            return self.visit(value.tolist(), depth + 1, secret)
        if fields := self._attributes_to_keep(value):
            self._objects.append(value)
            entries = self.entries(fields, depth, secret)
            return {TYPE_KEY: type(self._objects.pop()).__name__, **entries}
        text = _text(value)
        self._spend(len(text))
        if secret and text:
            learn(text)
            return MASK
        learn_from(text, code=not isinstance(value, str))
        return _Text(encodable(text), code=not isinstance(value, str))

    def masked(self, value: Any) -> Any:
        """Masks the text after the walk, since a later key may show that some of it is secret."""
        if isinstance(value, _Text):
            return mask_setting(value.text, self._secret_keys, code=value.code)
        if isinstance(value, dict):
            return {key: self.masked(item) for key, item in value.items()}
        return list(map(self.masked, value)) if isinstance(value, list) else value

    def entries(self, fields: Mapping[Any, Any], depth: int, secret: bool) -> dict[str, Any]:
        return dict(self._entry(key, item, depth, secret) for key, item in fields.items())

    def _attributes_to_keep(self, value: object) -> dict[str, Any]:
        """An object is stored by its attributes if its text would hide them, or show a secret."""
        too_deep = len(self._objects) >= _MOST_NESTED_OBJECTS
        if (
            isinstance(value, str | type)
            or too_deep
            or any(value is each for each in self._objects)
        ):
            return {}
        fields, kind = public_attributes(value), type(value)
        has_no_text = kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__
        shows_secret = any(holds_secret(*field, self._secret_keys) for field in fields.items())
        return fields if has_no_text or shows_secret else {}

    def _entry(self, key: object, item: object, depth: int, secret: bool) -> tuple[str, Any]:
        name = encodable(_text(key))
        self._spend(len(name) + 2)
        secret = secret or holds_secret(name, item, self._secret_keys)
        return name, self.visit(item, depth + 1, secret)

    def _number(self, value: float) -> float | str:
        self._spend(len(str(value)))
        if isinstance(value, int):
            return int(value)
        return float(value) if math.isfinite(value) else json.dumps(value)


def _size(value: Any) -> int:
    if isinstance(getattr(value, "shape", None), tuple):
        return int(math.prod(value.shape))
    return len(value) if isinstance(value, list | tuple | dict | set) else 0


def _items(values: Sequence[Any]) -> Iterator[Any]:
    for index in range(len(values)):
        try:
            yield values[index]
        except Exception:  # OmegaConf raises for an item that is not set
            yield UNSET


def _text(value: Any) -> str:
    """Returns the same text in every process. Otherwise each resume would see a changed config."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if callable(value) and hasattr(value, "__qualname__"):
        owner = getattr(value, "__objclass__", value)  # a method written in C has no module
        return f"{getattr(owner, '__module__', None)}:{value.__qualname__}"
    return str(value) if isinstance(value, str) else _ADDRESS.sub("", str(value))


def normalise(config: object, secret_keys: Sequence[str] = SECRET_KEYS) -> dict[str, Any]:
    """Turns a config of any supported kind into masked JSON data, and learns its secrets."""
    fields = plain_fields(config)
    fields = declared_fields(config) if fields is None else fields
    if fields is None and not isinstance(config, Iterable | os.PathLike | int | float):
        fields = public_attributes(config) or None
    if fields is None:
        raise UsageError(
            "config must be a mapping or an object with settings as attributes, such as a dataclass "
            f"or an argparse namespace, not {type(config).__name__}"
        )
    normaliser = _Normaliser(secret_keys)
    return dict(normaliser.masked(normaliser.entries(fields, 0, False)))


def flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    """Joins nested keys with dots. A key that is already taken gets a ``'`` so that none is lost."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        nested = flatten(value) if isinstance(value, Mapping) and value else None
        pairs = {f"{key}.{inner}": item for inner, item in nested.items()} if nested else None
        for name, item in (pairs or {key: value}).items():
            while name in flat:
                name += "'"
            flat[name] = item
    return flat
