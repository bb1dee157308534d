"""Turning a user's config into plain, masked JSON."""

import enum
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from tracker._shared.config_objects import (
    TYPE_KEY,
    UNSET,
    declared_fields,
    plain_fields,
    public_attributes,
)
from tracker._shared.text import encodable
from tracker.errors import UsageError

MASK = "***"
MAX_BYTES = 2**20
MAX_DEPTH = 64
_MOST_NESTED_OBJECTS = 3
_MOST_ITEMS_IN_OBJECT = 100
SECRET_KEYS = (
    *("password", "passwd", "passphrase", "secret", "credential", "credentials", "authorization"),
    *("api_key", "apikey", "access_key", "private_key", "webhook", "webhook_url"),
    *("api_token", "access_token", "auth_token", "bearer_token", "refresh_token", "session_token"),
    *("hf_token", "hub_token", "github_token", "tracking_token", "=token"),
)

# An S3 secret may have a slash in it.
_USERINFO = re.compile(r"(?<=://)[^/\s]{1,2048}@|(?<=s3://)[^/\s:]{1,128}:[^\s@]{1,2048}@")
_QUERY_SECRET = re.compile(
    r"([?&;][\w-]{0,40}(?:password|pwd|secret|token|key|sig|signature|credential)=)[^&;\s]+", re.I
)
_ARGUMENT = re.compile(r"""(\w{1,60})(['"]?: ?|=)('[^']*'|"[^"]*")""")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def mask_text(text: str) -> str:
    """Masks the credentials of any URI in the text."""
    if "://" not in text:
        return text
    return _QUERY_SECRET.sub(rf"\1{MASK}", _USERINFO.sub(f"{MASK}@", text))


@lru_cache(1024)
def _words(key: str) -> str:
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", key)
    return "_" + re.sub(r"[\W_]+", "_", spaced.lower()).strip("_") + "_"


def is_secret(key: str, secret_keys: Iterable[str] = SECRET_KEYS) -> bool:
    """Whether one of ``secret_keys`` is among the key's words; ``=word`` must be the whole key."""
    words, last = _words(key), _words(key.rpartition(".")[2])
    return any(
        _words(secret) == last if secret.startswith("=") else _words(secret) in words
        for secret in secret_keys
    )


def mask_arguments(text: str, secret_keys: Sequence[str] = SECRET_KEYS) -> str:
    """Masks ``api_key='…'`` in the text of an object, such as a ``functools.partial``."""
    return _ARGUMENT.sub(
        lambda m: f"{m[1]}{m[2]}'{MASK}'" if is_secret(m[1], secret_keys) else m[0], text
    )


def mask_command(command: Sequence[str], secret_keys: Sequence[str]) -> list[str]:
    """Masks ``--api-key VALUE``, ``--api-key=VALUE``, ``api_key=VALUE`` and URIs."""
    masked = []
    for previous, word in zip(["", *command], command, strict=False):
        key, equals, _ = word.partition("=")
        flagged = previous.startswith("-") and "=" not in previous
        if flagged and is_secret(previous, secret_keys) and not word.startswith("--"):
            word = MASK
        elif equals and is_secret(key, secret_keys):
            word = f"{key}={MASK}"
        masked.append(encodable(mask_text(word)))
    return masked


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
        if value is None or isinstance(value, bool):
            return value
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
        if not isinstance(value, str):
            text = mask_arguments(text, self._secret_keys)
        return MASK if secret and text else encodable(mask_text(text))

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
        return fields if has_no_text or any(is_secret(k, self._secret_keys) for k in fields) else {}

    def _entry(self, key: object, item: object, depth: int, secret: bool) -> tuple[str, Any]:
        name = encodable(_text(key))
        self._spend(len(name) + 2)
        return name, self.visit(item, depth + 1, secret or is_secret(name, self._secret_keys))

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
    """Turns a config of any supported kind into masked JSON data."""
    fields = plain_fields(config)
    fields = declared_fields(config) if fields is None else fields
    if fields is None and not isinstance(config, Iterable | os.PathLike | int | float):
        fields = public_attributes(config) or None
    if fields is None:
        raise UsageError(
            "config must be a mapping or an object with settings as attributes, such as a dataclass "
            f"or an argparse namespace, not {type(config).__name__}"
        )
    return _Normaliser(secret_keys).entries(fields, 0, False)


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
