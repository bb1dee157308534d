"""``wandb.config``."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from tracker._shared.config_objects import declared_fields, plain_fields, public_attributes
from tracker._shared.plugins import SWEPT_VARIABLE
from tracker_integrations._adapters.session import Session


def as_dict(
    config: Any, only: Iterable[str] | None = None, without: Iterable[str] | None = None
) -> dict[str, Any]:
    """Takes a mapping, any object with settings, or the path of a YAML or JSON file."""
    if config is None:
        return {}
    if isinstance(config, str | Path):
        config = _read(Path(config))
    fields = plain_fields(config)
    fields = (declared_fields(config) or public_attributes(config)) if fields is None else fields
    kept = set(fields if only is None else only) - set(without or ())
    return {str(key): value for key, value in fields.items() if key in kept}


def defaults(paths: str | Iterable[str] | None) -> dict[str, Any]:
    """Reads ``config-defaults.yaml``, if there is one, and then the files of ``config_paths``."""
    usual = Path("config-defaults.yaml")
    given = paths.split(",") if isinstance(paths, str) else paths or ()
    files = [usual] * usual.is_file() + [Path(path) for path in given if path]
    return {key: value for file in files for key, value in as_dict(file).items()}


def _read(path: Path) -> dict[str, Any]:
    from ruamel.yaml import YAML

    yaml = YAML(typ="safe", pure=True)
    if path.suffix != ".json":
        yaml.version = (1, 1)  # as in W&B, `no` is false
    with warnings.catch_warnings(action="ignore"):  # that version frowns on `1e-3`
        read = yaml.load(path) or {}
    read.pop("wandb_version", None)
    # W&B's own files have the form `lr: {value: 0.1}`.
    return {k: v.get("value", v) if isinstance(v, dict) else v for k, v in read.items()}


def _overlaid(own: Any, swept: Any) -> Any:
    if not (isinstance(own, Mapping) and isinstance(swept, dict)):
        return swept
    return {**own, **{key: _overlaid(own.get(key), value) for key, value in swept.items()}}


class Settable(MutableMapping[str, Any]):
    """A mapping whose keys are attributes too. It owns the values as the script gave them."""

    _values: dict[str, Any]

    def _changed(self, values: dict[str, Any]) -> None:
        raise NotImplementedError

    def update(self, values: Any = None, /, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("allow_val_change", None)
        new = as_dict(kwargs.pop("d", values)) | kwargs
        self._values.update(new)
        self._changed(new)

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __setattr__(self, key: str, value: Any) -> None:
        if key.startswith("_"):
            vars(self)[key] = value
        else:
            self.update({key: value})

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self._values:
            raise AttributeError(f"the {type(self).__name__.lower()} has no key {key!r}")
        return self[key]

    def __delitem__(self, key: str) -> None:
        del self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)

    def as_dict(self) -> dict[str, Any]:
        return dict(self)

    _as_dict = as_dict


class Config(Settable):
    """The script reads its own values back, and the run keeps a masked copy."""

    def __init__(self, session: Session | None, values: Mapping[str, Any] | None = None) -> None:
        self._session, self._values = session, dict(values or {})

    def _changed(self, values: dict[str, Any]) -> None:
        if self._session and values:
            self._session.call("update_config", values)

    def update(self, values: Any = None, /, *args: Any, **kwargs: Any) -> None:
        """As in W&B, a sweep's values win over the script's."""
        kwargs.pop("allow_val_change", None)
        new = as_dict(kwargs.pop("d", values)) | kwargs
        swept = json.loads(os.environ.get(SWEPT_VARIABLE) or "{}")
        super().update(
            _overlaid(new, {k: v for k, v in swept.items() if k in new or k not in self})
        )

    def setdefaults(self, values: Any) -> None:
        self.update({key: value for key, value in as_dict(values).items() if key not in self})

    @property
    def _items(self) -> dict[str, Any]:
        return self._values

    def __reduce__(self) -> tuple[Any, ...]:
        return Config, (None, self._values)  # a checkpoint that holds it must not lead to the run
