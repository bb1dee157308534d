"""Packages whose names load on first use, so that a process pays only for what it touches."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module


def load_lazily(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """The package's ``__getattr__`` and ``__dir__``.

    ``homes`` has each name's module, relative to the package. The rest of ``__all__`` are submodules.
    """
    module = sys.modules[package]

    def find(name: str) -> object:
        if name not in module.__all__:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = import_module(f".{homes.get(name, name)}", package)
        found = vars(module)[name] = getattr(home, name) if name in homes else home
        return found

    return find, lambda: list(module.__all__)
