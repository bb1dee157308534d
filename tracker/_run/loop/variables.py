"""Looking at the variables of the user's training script, without changing or keeping any."""

import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Container, Iterator, Mapping
from functools import cache
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_OUR_PACKAGES = ("tracker", "tracker_plugins", "tracker_integrations")
_MOST_DEPTH, _MOST_OBJECTS, _MOST_ITEMS = 3, 3000, 16
#: The parts of torch's data classes that may be the user's own.
_DATA_PARTS = ("dataset", "datasets", "sampler", "batch_sampler", "collate_fn", "generator")


@cache
def is_users_module(name: object) -> bool:
    file = getattr(sys.modules.get(str(name)), "__file__", None) or ""
    top = str(name).partition(".")[0]
    if top in _OUR_PACKAGES or (top in sys.stdlib_module_names and top != "__main__"):
        return False
    return name == "__main__" or not file.startswith(_LIBRARY_FOLDERS)


def script_frames() -> Iterator[FrameType]:
    """Yields the calls that led here and are in the user's own code, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        in_library = frame.f_code.co_filename.startswith((*_LIBRARY_FOLDERS, "<frozen"))
        if not in_library and is_users_module(frame.f_globals.get("__name__")):
            yield frame
        frame = frame.f_back


def script_variables() -> dict[str, Any]:
    """Returns those calls' local variables, and the global ones that their code names."""
    found: dict[str, Any] = {}
    for frame in script_frames():
        names = frame.f_code.co_names
        own = {name: frame.f_globals[name] for name in names if name in frame.f_globals}
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            own |= (snapshot := frame.f_locals)
            if isinstance(snapshot, dict) and sys.gettrace() is None:
                snapshot.clear()  # before Python 3.13 this copy would keep old tensors alive
        found = own | found
    return found


def reachable(roots: Mapping[str, Any], closed: Container[int] = ()) -> dict[str, Any]:
    """Names what the roots hold, a few levels deep. Objects with a ``closed`` id are left out."""
    found: dict[str, Any] = {}
    seen: set[int] = set()
    waiting = deque((name, value, 0) for name, value in roots.items())
    while waiting and len(found) < _MOST_OBJECTS:
        name, value, depth = waiting.popleft()
        if type(value) is not int and (id(value) in seen or id(value) in closed):
            continue
        seen.add(id(value))
        found[name] = value
        if depth < _MOST_DEPTH:
            waiting.extend((path, part, depth + 1) for path, part in _parts(name, value))
    return found


def _parts(name: str, value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if kind is dict:
        return [(f"{name}[{key!r}]", item) for key, item in islice(value.items(), _MOST_ITEMS)]
    if kind in (list, tuple):
        return (
            [(f"{name}[{i}]", v) for i, v in enumerate(value)] if len(value) <= _MOST_ITEMS else []
        )
    if kind is FunctionType and is_users_module(value.__module__):
        names = [each for each in value.__code__.co_names if each in value.__globals__]
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return [(each, value.__globals__[each]) for each in names] + _contents(cells)
    attributes = {} if issubclass(kind, type | ModuleType) else _attributes(value)
    if not is_users_module(kind.__module__):
        is_data = any(each.__module__.startswith("torch.utils.data") for each in kind.__mro__)
        attributes = {key: attributes[key] for key in _DATA_PARTS if is_data and key in attributes}
    return [(f"{name}.{key}", item) for key, item in attributes.items()]


def _contents(cells: Any) -> list[tuple[str, Any]]:
    filled = []
    for name, cell in cells:
        try:
            filled.append((name, cell.cell_contents))
        except ValueError:  # the variable has no value yet
            continue
    return filled


def _attributes(value: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}
