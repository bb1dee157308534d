"""Turning the plain data of ``encoding.py`` back into values, in place wherever that is possible."""

import argparse
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import data

from tracker._state import values
from tracker._state.encoding import Context, Entry, Unsavable, class_name
from tracker._state.frames import is_users_module
from tracker._state.values import Kind, kind_of_class

_ABSENT: Any = object()
_BUILT_IN = (
    dict,
    list,
    tuple,
    set,
    frozenset,
    deque,
    OrderedDict,
    defaultdict,
    Counter,
    int,
    float,
)
_BUILT_IN_CLASSES = (*_BUILT_IN, str, bool, SimpleNamespace, argparse.Namespace)
_TORCH_MODULES = ("torch.nn.", "torch.optim.", "torch.utils.data.")


class Decoder:
    """Owns the objects that it has filled or built for the entries of a table."""

    def __init__(
        self,
        table: list[Entry],
        context: Context | None = None,
        built: dict[int, Any] | None = None,
    ) -> None:
        """``built`` has by id the objects that earlier restores made, and gets this one's."""
        #: The iterators that were found, each with the position to advance it to.
        self._iterators: list[tuple[Any, int]] = []
        self._table, self._context = table, context
        self._built = {} if built is None else built
        self._done: dict[int, Any] = {}
        self._filled: set[int] = set()
        #: Beside the user's and torch's classes, only those of the attached object's libraries.
        self._packages: set[str] = set()

    def value(self, node: Any, current: Any = _ABSENT) -> Any:
        """Returns the node's value. That is ``current``, filled in place, wherever it may be."""
        if type(node) is not list:
            return node
        match node:
            case ["entry", index]:
                if index not in self._done:
                    self._decode(index, current)
                return self._done[index]
            case ["known", path, *layout] if self._context:
                found = self._context.value_at(tuple(path))
                return found.detach().as_strided(*layout) if layout else found
            case ["class", *name]:
                return current if self._is_named(current, name) else self._class(name)
            case ["member", module, name, member]:
                same = self._is_named(type(current), [module, name])
                return (type(current) if same else self._class([module, name]))[member]
        if current is _ABSENT or node[1] not in (type(current).__name__, "secret"):
            raise Unsavable(f"a {node[1]}")
        return current

    def advance_iterators(self) -> None:
        for iterator, position in self._iterators:
            values.advance(iterator, position)

    def _is_named(self, cls: Any, name: Any) -> bool:
        return isinstance(cls, type) and class_name(cls) == tuple(name)

    def _decode(self, index: int, current: Any) -> None:
        entry = self._table[index]
        same = self._is_named(type(current), entry["class"]) and self._is_free(current)
        if same:
            self._packages.add(entry["class"][0].partition(".")[0])
        # An object that cannot be built again is filled wherever the script has made one anew.
        needed = not entry.get("rebuildable", "array" in entry or "state" not in entry)
        in_place = same and (entry["fixed"] or id(current) in self._built or needed)
        try:
            if "array" in entry:
                fits = in_place and _can_hold(current, entry["array"])
                self.fill(index, current) if fits else self._keep(index, _array(entry, current))
            elif "position" in entry:
                kept = same and (entry["fixed"] or id(current) in self._built)
                if entry.get("source") is not None and not kept:
                    current = self._keep(index, iter(self.value(entry["source"])))
                elif not same:
                    raise Unsavable("an iterator")
                self.fill(index, current)
            elif issubclass(cls := type(current) if same else self._class(entry["class"]), _FROZEN):
                items = self._items(entry, current if in_place else ())
                unchanged = in_place and [*map(id, items)] == [*map(id, current)]
                base = tuple if issubclass(cls, tuple) else frozenset
                self._keep(index, current if unchanged else base.__new__(cls, items))
            elif in_place and entry.get("maxlen") == getattr(current, "maxlen", None):
                self.fill(index, current)
            else:
                self.fill(
                    index, self._keep(index, self._empty(cls, entry)), current if same else None
                )
        except BaseException:
            self._done.pop(index, None)
            raise

    def _is_free(self, current: Any) -> bool:
        """Nothing is filled twice, and what the script made before its loops only as itself."""
        known = self._context is not None and self._context.node_for(current)
        return not known and _memory_of(current) not in self._filled

    def _keep(self, index: int, built: Any) -> Any:
        self._built[id(built)] = built
        self._filled.add(_memory_of(built))
        self._done[index] = built
        return built

    def fill(self, index: int, target: Any, like: Any = None) -> None:
        """Gives ``target`` an entry's contents. ``like`` lends what the entry could not hold."""
        entry, self._done[index] = self._table[index], target
        self._filled.add(_memory_of(target))
        self._packages.add(entry["class"][0].partition(".")[0])
        if "array" in entry:
            values.fill_array(target, entry["array"])
            if "gradient" in entry:
                target.grad = torch.empty_like(target).copy_(entry["gradient"])
        elif "position" in entry:
            self._iterators.append((target, entry["position"]))
        elif isinstance(target, _BUILT_IN):
            values.set_items(target, self._items(entry, target))
        if "state" in entry:
            values.set_state(target, entry["state"])
        if "parts" in entry:
            self._fill_parts(entry["parts"], target, target if like is None else like)

    def _fill_parts(self, nodes: dict[str, Any], target: Any, like: Any) -> None:
        current = values.attributes_of(like) if getattr(like, "__dict__", True) else {}
        # The script has made these loaders again, and a setting that it gives now is the right one.
        keeps_settings = bool(current) and like is target and _is_loading(target)
        for name, node in nodes.items():
            if not (keeps_settings and type(node) is not list and name in current):
                values.set_part(target, name, self.value(node, current.get(name, _ABSENT)))
        if isinstance(target, Optimizer) and "_optimizer_step_pre_hooks" not in vars(target):
            Optimizer.__setstate__(target, {})

    def _items(self, entry: Entry, container: Any) -> list[Any]:
        if "numbers" in entry:
            return list(entry["numbers"].tolist())
        nodes, current = entry["items"], values.items_of(container)
        current += [_ABSENT] * (len(nodes) - len(current))
        if isinstance(container, dict) and values.is_keyed(container):
            plain = [key if type(key) is not list else _ABSENT for key in nodes[::2]]
            current[1 : len(nodes) : 2] = [container.get(key, _ABSENT) for key in plain]
        return list(map(self.value, nodes, current))

    def _empty(self, cls: Any, entry: Entry) -> Any:
        if kind_of_class(cls) is Kind.GENERATOR:
            return _generator(cls, entry)
        base = next((each for each in _MUTABLE if issubclass(cls, each)), None)
        if base is None and not entry.get("rebuildable"):
            raise Unsavable(f"a {cls.__name__}")
        made = (base or (SimpleNamespace if cls is SimpleNamespace else object)).__new__(cls)
        if isinstance(made, deque):
            deque.__init__(made, maxlen=entry["maxlen"])
        elif isinstance(made, defaultdict):
            made.default_factory = self.value(entry["factory"])
        elif isinstance(made, nn.Module):
            nn.Module.__init__(made)
        elif isinstance(made, data.DataLoader):
            vars(made)["_iterator"] = None
        if "metadata" in entry:
            made._metadata = entry["metadata"]
        return made

    def _class(self, name: Any) -> Any:
        """Finds a class that is loaded already. Nothing is imported, and no ``__init__`` runs."""
        module, cls = name[0], self._classes.get(tuple(name))
        allowed = cls in _BUILT_IN_CLASSES or (cls and kind_of_class(cls) is Kind.GENERATOR)
        allowed = allowed or is_users_module(module) or module.startswith(_TORCH_MODULES)
        library = module.partition(".")[0] in self._packages - {"builtins", "torch"}
        if cls is None or not (allowed or library):
            raise Unsavable(f"a {name[1]}")
        return cls

    @cached_property
    def _classes(self) -> dict[tuple[str, str], type]:
        found: dict[tuple[str, str], type] = {}
        waiting, seen = deque([object]), set()
        while waiting:
            for cls in type.__subclasses__(waiting.popleft()):
                if id(cls) not in seen:
                    seen.add(id(cls))
                    found[class_name(cls)] = cls  # the newest of a name, as in a notebook
                    waiting.append(cls)
        return found


_FROZEN = (tuple, frozenset)
_MUTABLE = (OrderedDict, defaultdict, dict, list, deque, set)


def _is_loading(value: object) -> bool:
    loads = isinstance(value, data.DataLoader | data.Sampler)
    return loads and not is_users_module(type(value).__module__)


def _memory_of(value: Any) -> int:
    return values.address_of(value) if isinstance(value, Tensor) else id(value)


def _can_hold(array: Any, numbers: Any) -> bool:
    """A broadcast array, or one that autograd has made, cannot be filled."""
    if (array.shape, array.dtype) != (numbers.shape, numbers.dtype):
        return False
    if isinstance(array, np.ndarray):
        return bool(array.flags.writeable)
    broadcast = values.is_dense(array) and 0 in array.stride() and array.numel() > 1
    return values.is_dense(array) and array.is_leaf and not broadcast


def device_for(saved: str, current: Any = None) -> torch.device:
    """Returns the device of what is in that place now, or else this process's of the saved type."""
    if isinstance(current, Tensor):
        return current.device
    module = getattr(torch, saved.partition(":")[0], None)
    return torch.device(saved.partition(":")[0] if module and module.is_available() else "cpu")


def _array(entry: Entry, current: Any) -> Any:
    numbers = entry["array"]
    if isinstance(numbers, np.ndarray):
        return numbers.copy()
    device = device_for(entry["device"], current)
    if "strides" in entry:
        made = torch.empty_strided(
            numbers.shape, entry["strides"], dtype=numbers.dtype, device=device
        )
        made.copy_(numbers)
    else:
        made = numbers.to(device, copy=True)
    is_parameter = tuple(entry["class"]) == class_name(nn.Parameter)
    made = (
        nn.Parameter(made, entry["learns"])
        if is_parameter
        else made.requires_grad_(entry["learns"])
    )
    if "gradient" in entry:
        made.grad = torch.empty_like(made).copy_(entry["gradient"])
    return made


def _generator(cls: Callable[..., Any], entry: Entry) -> Any:
    if cls is random.Random:
        return cls()
    if cls is torch.Generator:
        return cls(device_for(entry["device"]))
    bits = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}
    return cls(bits[entry["state"]["bit_generator"]]())


def as_plain(table: list[Entry], node: Any, path: tuple[int, ...] = ()) -> Any:
    """Reads a node without the script: an object is the dict of its attributes."""
    if type(node) is not list:
        return node
    if node[0] != "entry" or node[1] in path:
        return None
    entry, path = table[node[1]], (*path, node[1])
    if "parts" in entry:
        return {name: as_plain(table, part, path) for name, part in entry["parts"].items()}
    if "items" not in entry and "numbers" not in entry:
        return entry.get("array", entry.get("state"))
    items = [as_plain(table, each, path) for each in entry.get("items", ())]
    items = entry["numbers"].tolist() if "numbers" in entry else items
    if entry["mapping"]:
        keys = [tuple(key) if type(key) is list else key for key in items[::2]]
        return dict(zip(keys, items[1::2], strict=True))
    return items
