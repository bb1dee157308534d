"""Reading the fields of the objects that people keep their settings in."""

import argparse
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

from pydantic import BaseModel

#: The key that names the class of an object which is not a plain container of settings.
TYPE_KEY = "_type"
#: This stands for a value that is declared and cannot be read, as it does in Hydra.
UNSET = "???"


def plain_fields(value: object) -> Mapping[Any, Any] | None:
    """Returns the fields of a mapping, pydantic model, namespace or dataclass."""
    if isinstance(value, Mapping):
        return _read(value.keys(), value.__getitem__)
    if isinstance(value, BaseModel):
        return dict(value)
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _attributes(value, [field.name for field in dataclasses.fields(value)])
    return None


def declared_fields(value: Any) -> Mapping[Any, Any] | None:
    """Returns the fields of an object from attrs, absl or ml_collections, or of a named tuple."""
    kind = type(value)
    if hasattr(kind, "__attrs_attrs__"):
        return _attributes(value, [field.name for field in kind.__attrs_attrs__])
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return _attributes(value, kind._fields)
    if hasattr(kind, "flag_values_dict"):
        flags = value.flags_by_module_dict().items()
        # Libraries define flags too, such as absl's for logging, which say nothing about the run.
        return {f.name: f.value for module, own in flags if "absl" not in module for f in own}
    if all(hasattr(kind, name) for name in ("keys", "__getitem__", "to_dict")):
        return None if hasattr(kind, "shape") else _read(value.keys(), value.__getitem__)
    return None


def public_attributes(value: object) -> dict[str, Any]:
    """Returns the data that any object, class or module holds. No property is evaluated."""
    kinds = (value if isinstance(value, type) else type(value)).__mro__
    found: dict[str, Any] = {}
    for namespace in (*map(vars, reversed(kinds)), getattr(value, "__dict__", {})):
        found |= {name: item for name, item in namespace.items() if not str(name).startswith("_")}
    found |= _attributes(
        value, [n for n, item in found.items() if inspect.ismemberdescriptor(item)]
    )
    return {name: item for name, item in found.items() if _is_data(item)}


def _is_data(item: object) -> bool:
    return not (isinstance(item, ModuleType) or hasattr(type(item), "__get__"))


def _attributes(value: object, names: Iterable[str]) -> dict[str, Any]:
    return _read(names, lambda name: getattr(value, name))


def _read(keys: Iterable[Any], get: Callable[[Any], Any]) -> dict[Any, Any]:
    fields = {}
    for key in keys:
        try:
            fields[key] = get(key)
        except Exception:  # each library has errors of its own for a value that is not set
            fields[key] = UNSET
    return fields
