"""Turning values into plain data, with their aliases and without pickling.

Each mutable value is one entry in a table. A node stands for a value: it is a plain value itself, or
a list that begins with ``"entry"``, ``"known"``, ``"class"``, ``"member"`` or ``"opaque"``.
"""

import enum
import sys
from collections import defaultdict, deque
from collections.abc import Container, Hashable, Iterator
from types import FunctionType
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tracker._checkpoints.codec import pack
from tracker._shared.secrets import SECRET_KEYS, holds_secret, mask_known, mask_text
from tracker._state import values
from tracker._state.frames import Scope
from tracker._state.values import Kind, Path, kind_of

Entry = dict[str, Any]
#: That a holder has a certain object under a key: the holder's id or name, the key, the object's id.
Link = tuple[Hashable, Any, int]

#: What an object counts for towards a limit of size, since many small ones are slow to save.
_OBJECT_BYTES = 512
#: ``weights_only`` loads no integer that is much longer.
_MOST_BITS = 2000


class Unsavable(Exception):
    """A value cannot be saved, or cannot be built again. The message says what it is."""


class TooLarge(Unsavable):
    pass


class Context(Protocol):
    """What exists in every run of the script, so that a node may refer to it."""

    def node_for(self, value: Any) -> list[Any] | None: ...

    def value_at(self, path: Path) -> Any: ...

    def loaders(self) -> Iterator[Any]: ...


def link(holder: Any, key: Any, part: Any, scope: str = "") -> Link:
    return (scope if isinstance(holder, Scope) else id(holder)), key, id(part)


def class_name(cls: type) -> tuple[str, str]:
    return str(cls.__module__), cls.__qualname__


class Encoder:
    """Owns a table as it grows. Arrays in it are the script's own, so copy it before training."""

    def __init__(
        self,
        links: Container[Link],
        context: Context | None = None,
        saved: Container[int] = (),
        most_bytes: float = float("inf"),
    ) -> None:
        """An object is ``fixed`` if its link is among ``links``, and is then restored in place.

        What is ``saved`` elsewhere, by id or address, does not count towards ``most_bytes``. With no
        ``context`` the value is attached, and so a library's objects in it are saved too.
        """
        self.table: list[Entry] = []
        self.objects: list[Any] = []
        self.size = 0
        self.most_bytes = most_bytes
        #: The types of the values that were left out although they may have state.
        self.left_out: list[str] = []
        self._links, self._context, self._saved = links, context, saved
        self._indices: dict[int, int] = {}

    def undo_after(self, entries: int, size: int) -> None:
        """Forgets the later entries, and the index of a value that failed before it had one."""
        while self._indices and next(reversed(self._indices.values())) >= entries:
            self._indices.popitem()
        del self.table[entries:], self.objects[entries:]
        self.size = size

    def count(self, size: int) -> None:
        self.size += size
        if self.size > self.most_bytes:
            raise TooLarge

    def node(self, value: Any, at: Link | None = None) -> Any:
        if type(value) is int and value.bit_length() > _MOST_BITS:
            raise Unsavable("too long a number")
        if type(value) in (float, int, bool) or value is None:
            return value
        if type(value) is str and at and type(at[1]) is str and _is_secret(at, value):
            return ["opaque", "secret"]
        if self._context and (known := self._context.node_for(value)):
            return known
        kind = kind_of(value)
        if kind is Kind.PLAIN:
            self.count(len(value) if isinstance(value, str | bytes) else 0)
            return mask_known(value) if self._context and type(value) is str else value
        if isinstance(value, type):
            return ["class", *class_name(value)]
        if isinstance(value, enum.Enum):
            return ["member", *class_name(type(value)), value.name]
        if id(value) not in self._indices:
            if not self._can_save(value, kind):
                matters = kind is Kind.ARRAY or values.hides_state(value)
                self.left_out += [type(value).__name__] if matters else []
                return ["opaque", type(value).__name__]
            self._indices[id(value)] = len(self.table)
            self.add(value)
        self.table[index := self._indices[id(value)]]["fixed"] |= at in self._links
        return ["entry", index]

    def _can_save(self, value: Any, kind: Kind) -> bool:
        match kind:
            case Kind.ARRAY:
                return values.is_dense(value) or (type(value) is Tensor and value.is_sparse)
            case Kind.ITERATOR:
                return values.position_of(value) is not None
            case Kind.FOREIGN:
                return values.uses_state_dict(value) or (not self._context and is_open(value))
        return kind is not Kind.OPAQUE and type(value) is not FunctionType

    def add(self, value: Any) -> int:
        """Gives the value's contents an entry, and returns its index."""
        self.count(_OBJECT_BYTES)
        entry: Entry = {"class": class_name(type(value)), "fixed": False}
        index, kind = len(self.table), kind_of(value)
        self.table.append(entry)
        self.objects.append(value)
        if kind is Kind.ARRAY:
            entry |= self._array(value)
        elif kind is Kind.CONTAINER:
            entry |= self._container(value)
        elif kind is Kind.ITERATOR:
            entry["position"] = values.position_of(value)
            if self._context and not self._context.node_for(value):
                entry["source"] = self.node(values.source_of(value, self._context.loaders()))
        elif kind is Kind.GENERATOR:
            entry |= {"state": values.state_of(value), "device": str(getattr(value, "device", ""))}
        elif kind is Kind.FOREIGN and values.uses_state_dict(value):
            entry["state"] = self.state(value)
        else:
            parts = values.attributes_of(value)
            if isinstance(value, Optimizer) and id(value) in self._saved:
                parts["state"] = defaultdict(dict)
            entry["parts"] = {k: self.node(v, link(value, k, v)) for k, v in parts.items()}
            entry["rebuildable"] = values.is_rebuildable(value)
            if values.uses_state_dict(value) and id(value) not in self._saved:
                entry["state"] = self.state(value)
        return index

    def state(self, value: Any) -> Any:
        state = values.state_of(value)
        pack(state, _refuse_subclass, "its state")  # which raises for what could not be saved
        for array in values.leaves(state):
            self._count_array(array)
        return state

    def _count_array(self, array: Any) -> None:
        if values.address_of(array) not in self._saved and values.is_dense(array):
            self.count(array.nbytes)

    def _array(self, array: Any) -> Entry:
        self._count_array(array)
        if isinstance(array, np.ndarray):
            return {"array": array}
        learns = array.requires_grad and array.is_leaf
        entry = {"array": array.detach(), "device": array.device.type, "learns": learns}
        if not (array.is_sparse or array.is_contiguous()):
            entry["strides"] = torch.empty_like(array, device="meta").stride()
        if learns and array.grad is not None:
            entry["gradient"] = self._array(array.grad)["array"]
        return entry

    def _container(self, container: Any) -> Entry:
        self.count(8 * len(container))
        items = values.items_of(container)
        entry: Entry = {"mapping": isinstance(container, dict)}
        if isinstance(container, deque):
            entry["maxlen"] = container.maxlen
        if isinstance(container, defaultdict):
            entry["factory"] = self.node(container.default_factory)
        uniform = len(items) > values.LONG and set(map(type, items)) in ({int}, {float})
        if uniform and (numbers := np.array(items)).dtype.kind == type(items[0]).__name__[0]:
            return entry | {"numbers": numbers}
        if metadata := getattr(container, "__dict__", {}).get("_metadata"):
            entry["metadata"] = metadata  # the versions in a module's state dict
        places = zip(_keys_for(container, items), items, strict=True)
        return entry | {
            "items": [self.node(item, link(container, key, item)) for key, item in places]
        }


def _is_secret(at: Link, text: str) -> bool:
    """Only a variable's own text is searched, since that in a container may be training data."""
    is_variable = type(at[0]) is str
    return holds_secret(at[1], text, SECRET_KEYS) or (is_variable and mask_text(text) != text)


def _refuse_subclass(tensor: Tensor) -> None:
    if type(tensor) not in (Tensor, nn.Parameter):
        raise Unsavable(f"a {type(tensor).__name__}")


def is_open(value: object) -> bool:
    """Whether a library's object keeps all its state in attributes. Python's own do not."""
    package = str(type(value).__module__).partition(".")[0]
    return values.is_rebuildable(value) and package not in sys.stdlib_module_names


def _keys_for(container: Any, items: list[Any]) -> Iterator[Any]:
    """Yields the key that ``parts_of`` has for each of the items."""
    keyed = isinstance(container, dict) and values.is_keyed(container)
    for index in range(len(items)):
        yield (items[index - 1] if index % 2 else None) if keyed else index
