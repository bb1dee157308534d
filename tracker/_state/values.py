"""What a value is made of. Saving, comparing and restoring all stand on this one description.

A value has parts, which are other values by key, and it may have a state of its own that no part
shows: an array's numbers, a generator's state, or the result of ``state_dict``.
"""

import argparse
import datetime
import enum
import operator
import random
import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain, count, islice
from pathlib import PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils import data

from tracker._shared.digests import is_readable
from tracker._shared.resumable import WAS_STARTED
from tracker._state.frames import Scope, is_ours, is_users_module, without_proxies

#: The name of a scope, and then the key of each part on the way to a value.
Path = tuple[Any, ...]
#: A container with more items than this is taken as a whole, since a walk through it would be slow.
LONG = 1000
#: The names under which DDP and ``torch.compile`` hold a model.
WRAPPED = ("module", "_orig_mod")

_PLAIN = {type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device}
_PLAIN |= {torch.Size, datetime.datetime, datetime.date, datetime.timedelta}
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_TORCH_CLASSES = (nn.Module, Optimizer, LRScheduler, data.Dataset, data.Sampler, data.DataLoader)
_LOADER_PARTS = ("dataset", "sampler", "batch_sampler", "generator")
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_MODULE_HOOKS = frozenset(vars(nn.Module())) - {*_MODULE_TABLES, "training"}
_MODULE_HOOKS -= {"_non_persistent_buffers_set"}


class Kind(enum.Enum):
    #: Immutable, and stored as it is: a number, text, a path.
    PLAIN = enum.auto()
    ARRAY = enum.auto()
    GENERATOR = enum.auto()
    CONTAINER = enum.auto()
    #: An object of the user's or of torch's, whose attributes are its parts.
    OBJECT = enum.auto()
    #: An object of another library's. Its attributes count only if it is attached.
    FOREIGN = enum.auto()
    ITERATOR = enum.auto()
    OPAQUE = enum.auto()


def kind_of(value: object) -> Kind:
    cls: Any = type(value)
    return kind_of_class(cls)


@lru_cache(4096)
def kind_of_class(cls: type) -> Kind:
    if cls in _PLAIN or issubclass(cls, PurePath | np.number | np.bool_ | np.str_):
        return Kind.PLAIN
    if cls is np.ndarray or issubclass(cls, Tensor):
        return Kind.ARRAY
    if cls in _GENERATORS:
        return Kind.GENERATOR
    if issubclass(cls, _CONTAINERS):
        return Kind.CONTAINER
    if issubclass(cls, type | ModuleType | enum.Enum | BaseException | torch.jit.ScriptModule):
        return Kind.OPAQUE
    if issubclass(cls, data.IterableDataset) and has_state_dict(cls):
        return Kind.OPAQUE  # the pass that reads a stream saves its position
    own = cls in (SimpleNamespace, argparse.Namespace, FunctionType) or issubclass(cls, Scope)
    if own or issubclass(cls, _TORCH_CLASSES) or is_users_module(str(cls.__module__)):
        return Kind.OBJECT
    if is_ours(cls.__module__):
        return Kind.OPAQUE
    return Kind.ITERATOR if issubclass(cls, Iterator) and not has_state_dict(cls) else Kind.FOREIGN


def has_state_dict(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_plain(value: object) -> bool:
    if type(value) is tuple:
        return len(value) < 8 and all(map(is_plain, value))
    return kind_of(value) is Kind.PLAIN


def is_keyed(value: Any) -> bool:
    """Whether its parts can change one by one. Any other container changes as a whole."""
    if isinstance(value, dict):
        return len(value) <= LONG and all(type(key) is str or is_plain(key) for key in value)
    return not isinstance(value, _CONTAINERS)


def items_of(container: Any) -> list[Any]:
    """A dict gives each key and then its value."""
    is_dict = isinstance(container, dict)
    return list(chain.from_iterable(container.items()) if is_dict else container)


def set_items(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def parts_of(value: Any) -> Mapping[Any, Any]:
    kind = kind_of(value)
    if kind is Kind.CONTAINER:
        if len(value) > LONG:
            return {}
        return dict(value) if is_keyed(value) else dict(enumerate(items_of(value)))
    if kind is Kind.ARRAY:
        return {"requires_grad": value.requires_grad} if isinstance(value, nn.Parameter) else {}
    return attributes_of(value) if kind is Kind.OBJECT else {}


def attributes_of(value: Any) -> dict[str, Any]:
    """Leaves out what torch builds for this process alone, such as hooks and workers."""
    if isinstance(value, Scope):
        return value.read()
    if type(value) is FunctionType:
        closure = value.__closure__ if is_users_module(str(value.__module__)) else None
        cells = zip(value.__code__.co_freevars, closure or (), strict=False)
        return {name: cell.cell_contents for name, cell in cells if cell != type(cell)()}
    found = without_proxies(getattr(value, "__dict__", {}))
    if isinstance(value, nn.Module):
        if isinstance(value, _WRAPPERS) or "_orig_mod" in found.get("_modules", ()):
            return {"_modules": found["_modules"]}
        return {name: part for name, part in found.items() if name not in _MODULE_HOOKS}
    if isinstance(value, Optimizer):
        users, own = is_users_module(type(value).__module__), ("defaults", "param_groups", "state")
        return {
            name: part
            for name, part in found.items()
            if name in own
            or isinstance(part, Optimizer | bool)
            or (users and not name.endswith("hooks") and not callable(part))
        }
    if isinstance(value, data.DataLoader):
        started = found.pop("_iterator", None) is not None or found.pop(WAS_STARTED, False)
        if type(value) is not data.DataLoader:
            found = {name: found[name] for name in _LOADER_PARTS if name in found}
        return found | {WAS_STARTED: started and value.persistent_workers}
    return found | {name: getattr(value, name) for name in _slots(value) if hasattr(value, name)}


def _slots(value: object) -> list[str]:
    slotted = (cls for cls in type(value).__mro__ if "__slots__" in vars(cls))
    member = type(vars(FunctionType)["__globals__"])
    return [name for cls in slotted for name, each in vars(cls).items() if type(each) is member]


def is_rebuildable(value: object) -> bool:
    """Whether an object with the same attributes would be the same object."""
    if isinstance(value, nn.Module):
        hooked = any(vars(value).get(name) for name in _MODULE_HOOKS)
        return not hooked and "training" in attributes_of(value)
    if isinstance(value, data.DataLoader):
        return type(value) is data.DataLoader
    return type(value).__new__ in (object.__new__, SimpleNamespace.__new__)


def set_part(value: Any, key: Any, part: Any) -> None:
    """It goes around ``__setattr__``, which may refuse the change or act on it."""
    if isinstance(value, Scope):
        value.write(key, part)
    elif isinstance(value, dict | list):
        value[key] = part
    elif type(value) is FunctionType:
        (value.__closure__ or ())[value.__code__.co_freevars.index(key)].cell_contents = part
    elif isinstance(value, Tensor) or key in _slots(value):
        object.__setattr__(value, key, part)
    else:
        vars(value)[key] = part


def drop_part(value: Any, key: Any) -> None:
    (value if isinstance(value, dict) else vars(value)).pop(key, None)


def walk(
    roots: Mapping[str, Any], skip: Callable[[Any], bool], seen: set[int] | None = None
) -> Iterator[tuple[Path, Any, Any]]:
    """Yields each part's path, its holder and itself, nearest first. It enters an object once."""
    waiting: deque[tuple[Path, Any]] = deque(((name,), root) for name, root in roots.items())
    seen = set() if seen is None else seen
    while waiting:
        path, holder = waiting.popleft()
        with suppress(Exception):  # one odd object must not hide the others
            for key, part in parts_of(holder).items():
                if type(part) not in _PLAIN and id(part) not in seen and not skip(part):
                    seen.add(id(part))
                    waiting.append(((*path, key), part))
                yield (*path, key), holder, part


def holds_tensors(value: Any) -> bool:
    return type(value) is list and bool(value) and isinstance(value[0], Tensor)


def holds_no_optimizer(value: Any) -> bool:
    """A search for one need not enter these, which may have very many parts."""
    if isinstance(value, nn.Module):
        return not any(isinstance(each, Optimizer) for each in vars(value).values())
    return isinstance(value, Tensor | data.Dataset | defaultdict) or holds_tensors(value)


def instances_in(root: Any, cls: Any) -> list[Any]:
    """Finds the models, optimizers or schedulers near the top of a value."""
    found = [part for _, _, part in islice(walk({"": [root]}, holds_no_optimizer), 2000)]
    return list({id(each): each for each in found if isinstance(each, cls)}.values())


def value_at(roots: Mapping[str, Any], path: Path) -> Any:
    found = roots[path[0]]
    for key in path[1:]:
        found = parts_of(found)[key]
    return found


def label(path: Path) -> str:
    """Writes a path as the script would, without its scope."""
    keys = [key for key in path[1:] if key not in _MODULE_TABLES]
    return "".join(f".{key}" if type(key) is str else f"[{key!r}]" for key in keys).lstrip(".")


# A value's own state


def uses_state_dict(value: Any) -> bool:
    """Whether ``state_dict`` may know more than the value's parts show."""
    kind = kind_of(value)
    if kind not in (Kind.OBJECT, Kind.FOREIGN) or not has_state_dict(type(value)):
        return False
    if kind is Kind.FOREIGN or isinstance(value, _TORCH_CLASSES):
        return kind is Kind.FOREIGN
    return any(map(hides_state, attributes_of(value).values()))


def hides_state(value: Any) -> bool:
    """Whether it may have state that no walk can see, as a file or a simulator has."""
    return kind_of(value) in (Kind.FOREIGN, Kind.ITERATOR) and not callable(value)


def state_of(value: Any) -> Any:
    """Returns the state of a generator, or of an object that ``uses_state_dict``."""
    match value:
        case random.Random():
            return value.getstate()
        case np.random.Generator():
            return value.bit_generator.state
        case np.random.RandomState():
            return value.get_state(legacy=False)
        case torch.Generator():
            return value.get_state()
    return value.state_dict()


def set_state(value: Any, state: Any) -> None:
    match value:
        case random.Random():
            value.setstate(state)
        case np.random.Generator():
            value.bit_generator.state = state
        case np.random.RandomState() | torch.Generator():
            value.set_state(state)
        case _:
            value.load_state_dict(state)


def position_of(iterator: Any) -> int | None:
    """Returns a number that each item raises by one, if the iterator shows how far it has got."""
    if type(iterator) is count:
        return (
            int(found[1]) if (found := re.fullmatch(r"count\((-?\d+)\)", repr(iterator))) else None
        )
    if isinstance(iterator, data.dataloader._BaseDataLoaderIter):
        return iterator._num_yielded
    left = operator.length_hint(iterator, -1) if type(iterator).__module__ == "builtins" else -1
    return None if left < 0 else -left


def source_of(iterator: Any, loaders: Iterable[Any]) -> Any:
    """Returns what ``iter`` made it from, if that can be told."""
    if isinstance(iterator, data.dataloader._BaseDataLoaderIter):
        return next(
            (each for each in loaders if each._index_sampler is iterator._index_sampler), None
        )
    reduced: Any = iterator.__reduce__() if type(iterator).__module__ == "builtins" else (None,)
    return reduced[1][0] if reduced[0] is iter else None


def advance(iterator: Any, position: int) -> None:
    deque(islice(iterator, max(0, position - (position_of(iterator) or 0))), maxlen=0)


def is_dense(array: Any) -> bool:
    """Whether its numbers lie in this process's memory in the ordinary way."""
    if type(array) is np.ndarray:
        return array.dtype.kind in "biufcSUMm"
    return type(array) in (Tensor, nn.Parameter) and is_readable(array)


def address_of(array: Any) -> int:
    """Tensors on the same memory have the same address. A NumPy array has its identity."""
    array = getattr(array, "_local_tensor", array)
    dense = isinstance(array, Tensor) and is_dense(array) and array.numel()
    return array.data_ptr() if dense else id(array)


def identity_of_items(container: Any) -> int:
    """Lists of the same arrays or containers, in the same order, have the same identity."""
    if not isinstance(container, list | deque) or not container or is_plain(container[0]):
        return id(container)
    return hash(tuple(map(address_of, container)))


def version_of(array: Any) -> int:
    """torch counts each change in place, except those through ``.data`` or NumPy."""
    return 0 if isinstance(array, np.ndarray) or array.is_inference() else int(array._version)


def fill_array(array: Any, numbers: Any) -> None:
    if isinstance(array, np.ndarray):
        if array.shape != numbers.shape:
            array.resize(numbers.shape, refcheck=False)
        array[...] = numbers
        return
    if isinstance(array, nn.UninitializedParameter | nn.UninitializedBuffer):
        array.materialize(numbers.shape)
    if (array.shape, array.dtype) != (numbers.shape, numbers.dtype):
        array.data = numbers.to(array.device, copy=True)
    else:
        with torch.inference_mode(array.is_inference()):
            array.data.copy_(
                numbers
            )  # through .data, since a graph that was built on it stays valid


def leaves(value: Any, visit: Callable[[Any], object] = id) -> Iterator[Any]:
    """Yields the arrays in a state dict, and calls ``visit`` with each container on the way."""
    if isinstance(value, Tensor | np.ndarray):
        yield value
    elif isinstance(value, dict | list | tuple | deque | OrderedDict):
        visit(value)
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) not in _PLAIN:
                yield from leaves(item, visit)
