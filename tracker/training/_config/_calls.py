"""Imports the code that a config names, checks its options against its signature, and calls it."""

import importlib
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import ConfigDict, Field, create_model

from tracker._shared.text import choices
from tracker.errors import TrackerError
from tracker.training._config._checking import checked, normalise_keys, normalised
from tracker.training._config._yaml import Node
from tracker.training._fields import import_callable, place_of

_REFERENCE = re.compile(r"([^\W\d]\w*)[\w.]*:[^\W\d][\w.]*")
_CHECKABLE = (bool, int, float, str, Path, NoneType, Ellipsis)


def expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # pathlib's own raises for a ~name that is no user's


class SearchPath:
    """Looks for a config's modules and data in its root and then in the working folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        #: Whether anything was found in the root, so that a copy of the config must record the root.
        self.used = False

    def path(self, given: Path) -> Path:
        path = expanded(given)
        if not path.is_absolute() and (self.root / path).exists():
            self.used = True
            return self.root / path
        return path

    def make_importable(self, node: Node) -> None:
        """Adds a folder to ``sys.path`` only if it holds a module that the config names."""
        for child in node.children().values():
            self.make_importable(child)
        if not isinstance(node.value, str) or not (match := _REFERENCE.fullmatch(node.value)):
            return
        importlib.invalidate_caches()
        for folder in (self.root, Path.cwd()):
            if PathFinder.find_spec(match[1], [str(folder)]):
                self.used |= folder == self.root
                if str(folder) not in sys.path:
                    sys.path.insert(0, str(folder))
                return


def imported(node: Node, key: str) -> Callable[..., Any]:
    reference = node.value
    if not isinstance(reference, str) or not _REFERENCE.fullmatch(reference):
        raise node.error(
            f"{key} is {node.plain()!r:.80}; name it as module:callable, as in my:build"
        )
    try:
        return import_callable(reference)
    except ValueError as error:
        raise node.error(str(error)) from error.__cause__


@contextmanager
def reported_at(node: Node, doing: str) -> Iterator[None]:
    """Adds the config's line to an error, and for the user's own code the line that raised."""
    try:
        yield
    except TrackerError as error:
        raise node.error(str(error)) from None
    except Exception as error:
        place = place_of(error)
        raise node.error(f"{doing} raised {type(error).__name__}: {error}{place}") from error


@dataclass(frozen=True)
class Call:
    """A section such as ``model``: a function, and the options to call it with."""

    node: Node
    name: str
    function: Callable[..., Any]
    options: dict[str, Any]
    parameters: Mapping[str, inspect.Parameter]
    built_in: bool

    def record(self) -> dict[str, Any]:
        """Returns the section for the run's config, with the defaults filled in for a built-in."""
        defaults = {k: p.default for k, p in self.parameters.items() if p.default is not p.empty}
        return {"name": self.name, **(defaults if self.built_in else {}), **self.options}

    def __call__(self, **supplied: Any) -> Any:
        with reported_at(self.node, self.name):
            return self.function(**(self.options | supplied))


def call_of(
    node: Node, key: str, built_in: Mapping[str, str], supplied: tuple[str, ...] = ()
) -> Call:
    """Checks a section. ``built_in`` maps names to our code, and ``supplied`` options come later."""
    normalise_keys(node, ["name"])
    if (named := node.value.get("name")) is None or not isinstance(named.value, str):
        names = ", ".join([*built_in, "module:callable"])
        raise (named or node).error(f"{key} needs a name; choose from: {names}")
    name = normalised(named.value) if normalised(named.value) in built_in else named.value.strip()
    if name in built_in:
        function = pkgutil.resolve_name(f"{__package__}.{built_in[name]}")
    elif ":" in name:
        function = imported(named, key)
    else:
        advice = choices(name, [*built_in, "module:callable"])
        if "folder" in built_in:
            advice += "; or a path, with a slash in it"
        raise named.error(f"there is no built-in {key.partition('.')[0]} {name!r:.80}; {advice}")

    parameters = _parameters(function)
    fields: dict[str, Any] = {}
    for index, (option, parameter) in enumerate(parameters.items()):
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            needed = parameter.default is parameter.empty and option not in supplied
            annotation = parameter.annotation if _is_checkable(parameter.annotation) else Any
            if parameter.default is None:
                annotation = annotation | None
            # Under an alias, because an option may be called what pydantic calls its own things.
            fields[f"option_{index}"] = (annotation, Field(... if needed else None, alias=option))
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    settings = ConfigDict(extra="allow" if takes_any else "forbid")
    given = Node({k: child for k, child in node.value.items() if k != "name"}, node.where)
    result = checked(given, create_model("Options", __config__=settings, **fields), key)
    options = result.model_dump(by_alias=True, exclude_unset=True)
    return Call(given, name, function, options, parameters, name in built_in)


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    for evaluated in (True, False):  # annotations may name what only a type checker imports
        with suppress(Exception):
            return inspect.signature(function, eval_str=evaluated).parameters
    return {"options": inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)}


def _is_checkable(annotation: Any) -> bool:
    """Tells whether an annotation describes plain data. Other options are passed on unchecked."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _is_checkable(arguments[0])
    if origin in (Union, UnionType, list, tuple, dict):
        return all(map(_is_checkable, arguments))
    return origin is Literal or any(annotation is each for each in _CHECKABLE)
