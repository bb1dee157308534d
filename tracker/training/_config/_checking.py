"""Checks a node against a pydantic model, with errors that give the line and how to fix it."""

import re
import reprlib
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from tracker._shared.text import choices
from tracker.errors import UsageError
from tracker.training._config._yaml import Node

_Model = TypeVar("_Model", bound=BaseModel)
_WANTS_TEXT = ("string_type", "path_type", "literal_error")
_WANTS_LIST = ("list_type", "tuple_type")
_WANTS_MAPPING = ("model_type", "dict_type")
_MOST_PROBLEMS = 5


def normalised(name: str) -> str:
    """Normalises a name, so that ``Batch-Size`` and ``batch size`` become ``batch_size``."""
    return re.sub(r"[-\s]+", "_", unicodedata.normalize("NFKC", name).strip().lower())


def normalise_keys(node: Node, names: Iterable[str]) -> None:
    """Renames each key that differs from one of ``names`` only in case or spacing."""
    known = set(names)
    renamed: dict[str, Node] = {}
    for key, child in node.value.items():
        name = normalised(key) if key not in known and normalised(key) in known else key
        if name in renamed:
            raise child.error(f"{name!r} is given twice, first at {renamed[name].where}; keep one")
        renamed[name] = child
    node.value = renamed


def checked(node: Node, model: type[_Model], name: str = "") -> _Model:
    """Validates the node whose dotted key is ``name``. Unambiguous slips are corrected in place."""
    while True:
        try:
            result = model.model_validate(node.plain())
        except ValidationError as error:
            problems = [_Problem(node, model, name, details) for details in error.errors()]
            if sum(problem.correct() for problem in problems):
                continue
            raise UsageError(" | ".join(_messages(problems))) from None
        except UsageError as error:
            raise node.error(f"{name}: {error}") from None
        _refuse_coercion(node, result, name)
        return result


def _messages(problems: list["_Problem"]) -> list[str]:
    # A union fails once for each member. The one that got furthest says the most.
    deeper = {p.keys[:n] for p in problems for n in range(len(p.keys)) if p.kind != "missing"}
    best: dict[tuple[Any, ...], _Problem] = {}
    for problem in sorted(problems, key=lambda p: p.kind.endswith(("_type", "_parsing"))):
        if problem.keys not in deeper:
            best.setdefault(problem.keys, problem)
    return [problem.message() for problem in list(best.values())[:_MOST_PROBLEMS]]


class _Problem:
    """Ties one pydantic error to the node that caused it, to correct or to describe it."""

    def __init__(
        self, root: Node, model: type[BaseModel], name: str, details: ErrorDetails
    ) -> None:
        self.kind = details["type"]
        self.keys: tuple[Any, ...] = ()
        self._details, self._model, self._name = details, model, name
        self._parent = self._node = root
        for part in details["loc"]:
            if part in (children := self._node.children()):  # other parts name a union's member
                self._parent, self._node = self._node, children[part]
                self.keys += (part,)

    def correct(self) -> bool:
        node, value = self._node, self._node.value
        if self.kind == "extra_forbidden":
            if misspelt := normalised(self.keys[-1]) in set(self._valid_keys()) - {self.keys[-1]}:
                normalise_keys(self._parent, self._valid_keys())
            return misspelt
        if self.kind in _WANTS_MAPPING and value is None and node.spelling != "None":
            node.value = {}  # a section with every line commented out
        elif self.kind in _WANTS_LIST and value is not None and not isinstance(value, dict | list):
            node.value, node.spelling = [Node(value, node.where, node.spelling)], None
        elif self.kind in _WANTS_TEXT and node.spelling and not isinstance(value, str):
            node.value = node.spelling
        elif isinstance(value, str) and normalised(value) in set(self._expected()) - {value}:
            node.value = normalised(value)
        return node.value is not value

    def message(self) -> str:
        node, key = self._node, _dotted(self._name, self.keys)
        if self.kind == "extra_forbidden":
            advice = choices(normalised(self.keys[-1]), self._valid_keys())
            if re.search(r"\w[:=]\S", self.keys[-1]):
                advice = "write key: value, with a space after the colon"
            return f"{node.where}: {reprlib.repr(self.keys[-1])} is not a key of " + (
                f"{_dotted(self._name, self.keys[:-1]) or 'the config'}; {advice}"
            )
        if self.kind == "missing":
            absent = _dotted(key, self._details["loc"][-1:])
            return f"{node.where}: {absent} is missing; add it"
        advice = re.sub(r"^Value error, ", "", self._details["msg"])
        advice = re.sub(r"^Input should", "it should", advice.partition(", unable to")[0])
        if self.kind in _WANTS_MAPPING:
            advice = "it should be a section of `key: value` lines, with a space after the colon"
        elif self.kind == "literal_error" and self._expected():
            advice = choices(str(node.value), self._expected())
        elif self.kind == "float_parsing":
            advice = "write a number like 0.001 or 1e-3"
        if isinstance(node.value, dict) and self.kind == "value_error":
            # A rule about several keys: point at the first one that it mentions.
            named = [node.value[word] for word in re.findall(r"\w+", advice) if word in node.value]
            return f"{[*named, node][0].where}: {key or 'the config'}: {advice}"
        shown = "empty" if node.value is None else reprlib.repr(node.plain())
        return f"{node.where}: {key or 'the config'} is {shown}; {advice}"

    def _expected(self) -> list[str]:
        return re.findall(r"'([^']*)'", self._details.get("ctx", {}).get("expected", ""))

    def _valid_keys(self) -> list[str]:
        models = [self._model]
        for key in self.keys[:-1]:
            fields = [m.model_fields[key] for m in models if key in m.model_fields]
            # An index, or a key of a plain dict, stays among the same models.
            models = [m for field in fields for m in _models_in(field.annotation)] or models
        names = (field.alias or name for m in models for name, field in m.model_fields.items())
        return list(dict.fromkeys(names))


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _refuse_coercion(node: Node, result: Any, name: str) -> None:
    """Pydantic would read ``"1e-3"`` as a number, and ``yes`` as 1."""
    if isinstance(result, int | float):
        if isinstance(node.value, str) and node.spelling is None:
            raise node.error(f"{name} is the text {node.value!r}; remove the quotes")
        if isinstance(node.value, bool) and not isinstance(result, bool):
            raise node.error(f"{name} is {node.spelling}; it should be a number")
    if isinstance(result, list | tuple):
        result = dict(enumerate(result))
    elif isinstance(result, BaseModel):
        aliases = {key: field.alias for key, field in type(result).model_fields.items()}
        result = {aliases.get(key) or key: value for key, value in result}
    parts = result if isinstance(result, dict) else {}
    for key, child in node.children().items():
        _refuse_coercion(child, parts.get(key), _dotted(name, [key]))


def _dotted(name: str, keys: Iterable[object]) -> str:
    return ".".join(filter(None, [name, *map(str, keys)]))
