"""Reading and writing the variables of the user's running code.

Writing differs from Python 3.13 on. This file imports only the standard library, so that a bare
interpreter of any version can test it.
"""

import ctypes
import gc
import inspect
import sys
import sysconfig
import weakref
from collections import Counter
from collections.abc import Iterator
from functools import cache, lru_cache
from types import FrameType, GeneratorType
from typing import Any, cast

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_OUR_PACKAGES = ("tracker", "tracker_plugins", "tracker_integrations")
_STANDARD_PACKAGES = sys.stdlib_module_names - {"__main__"}
#: The installed packages that have opened a run themselves, and so are the user's own code.
_claimed: set[str] = set()


def is_ours(module: object) -> bool:
    return str(module).partition(".")[0] in _OUR_PACKAGES


def claim(frame: FrameType) -> None:
    """Counts the package of this frame as the user's code, wherever it is installed."""
    _claimed.add(_package_of(frame.f_globals))
    is_users_module.cache_clear()


def _package_of(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__package__") or namespace.get("__name__")).partition(".")[0]


def _is_users(namespace: dict[str, Any], file: str) -> bool:
    package = _package_of(namespace)
    if package in _OUR_PACKAGES or package in _STANDARD_PACKAGES:
        return False
    installed = file.startswith((*_LIBRARY_FOLDERS, "<frozen")) or "site-packages" in file
    return not installed or (package in _claimed and package != "__main__")


@cache
def is_users_module(name: str) -> bool:
    namespace = getattr(sys.modules.get(name), "__dict__", None) or {"__name__": name}
    package = sys.modules.get(name.partition(".")[0])
    file = namespace.get("__file__") or getattr(package, "__dict__", {}).get("__file__") or ""
    return name == "__main__" or _is_users(namespace, file)


def stack() -> Iterator[FrameType]:
    """Yields the calls that led here, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def is_users_frame(frame: FrameType) -> bool:
    return _is_users(frame.f_globals, frame.f_code.co_filename)


def call_site() -> tuple[tuple[str, int], ...]:
    """Returns the lines of the user's code that led here."""
    return tuple((f.f_code.co_filename, f.f_lineno) for f in stack() if is_users_frame(f))


@lru_cache(4096)
def _is_proxy(cls: Any) -> bool:
    """Even ``isinstance`` runs a proxy's code, which may raise or load what it stands for."""
    return cls in weakref.ProxyTypes or any("__class__" in vars(each) for each in cls.__mro__[:-1])


def without_proxies(variables: dict[Any, Any]) -> dict[str, Any]:
    items = list(variables.items())  # another thread may be adding to it
    return {name: value for name, value in items if not _is_proxy(cast(Any, type(value)))}


class Scope:
    """Variables by name. This kind keeps them in a dict, as a module does."""

    def __init__(self, namespace: dict[str, Any], hidden: frozenset[str] = frozenset()) -> None:
        self._namespace, self._hidden = namespace, hidden

    def read(self) -> dict[str, Any]:
        items = without_proxies(self._namespace).items()
        return {k: v for k, v in items if k not in self._hidden and not str(k).endswith("__")}

    def write(self, name: str, value: Any) -> None:
        self._namespace[name] = value


class Locals(Scope):
    """The variables of one call of a function, with those of its closure."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame

    def read(self) -> dict[str, Any]:
        found = without_proxies(dict(self._frame.f_locals))
        self._drop_copy()
        return {name: value for name, value in found.items() if name.isidentifier()}

    def arguments(self) -> dict[str, Any]:
        code, found = self._frame.f_code, self.read()
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return {name: found[name] for name in names if name in found}

    def write(self, name: str, value: Any) -> None:
        """Raises ``KeyError`` if the function has no such variable."""
        code = self._frame.f_code
        if name not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            raise KeyError(name)
        self._frame.f_locals[name] = value
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), ctypes.c_int(0))
        self._drop_copy()

    def _drop_copy(self) -> None:
        """Before Python 3.13 ``f_locals`` is a copy, which would keep old tensors alive."""
        if sys.version_info < (3, 13) and sys.gettrace() is None and sys.getprofile() is None:
            copy = self._frame.f_locals
            if sys.getrefcount(copy) <= 3:  # else the script holds it, from a call of locals()
                copy.clear()


def scopes(hidden: frozenset[str] = frozenset()) -> dict[str, Scope]:
    """Returns the user's running functions, innermost first, and then their modules.

    The names are the same in every process. A module that those modules import from counts too, if
    it is the user's. ``hidden`` are global names to leave out.
    """
    found: dict[str, Scope] = {}
    modules: dict[str, dict[str, Any]] = {}
    calls: Counter[str] = Counter()
    for frame in filter(is_users_frame, stack()):
        modules.setdefault(str(frame.f_globals.get("__name__")), frame.f_globals)
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            calls.update([name := frame.f_code.co_qualname])
            found[f"{name}()" + "'" * (calls[name] - 1)] = Locals(frame)
    for value in [
        each for namespace in modules.values() for each in without_proxies(namespace).values()
    ]:
        if inspect.ismodule(value) or inspect.isfunction(value) or isinstance(value, type):
            name = str(vars(value).get("__name__") if inspect.ismodule(value) else value.__module__)
            if name in sys.modules and name not in modules and is_users_module(name):
                modules[name] = vars(sys.modules[name])
    return found | {name: Scope(namespace, hidden) for name, namespace in modules.items()}


def advance_enumerate(count: int) -> None:
    """Adds to the index of each ``enumerate`` that is waiting for the caller's next item.

    Such an object is in no variable, and cannot be advanced while it waits. Its index is the first
    field after the object's header, which is checked before anything is written there.
    """
    running = {id(frame) for frame in stack()}
    for each in [each for each in gc.get_objects() if type(each) is enumerate]:
        reduced: Any = each.__reduce__()
        source, index = reduced[1]
        if type(source) is GeneratorType and source.gi_running and id(source.gi_frame) in running:
            field = ctypes.c_ssize_t.from_address(id(each) + object.__basicsize__)
            if field.value == index:
                field.value += count
