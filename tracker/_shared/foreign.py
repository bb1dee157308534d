"""Recognising other libraries' objects without importing those libraries."""

import sys
from typing import Any


def loaded(name: str) -> Any:
    """Returns a module that has been imported, or None, also while another thread is importing it."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def is_picture(value: object) -> bool:
    """Whether it is a matplotlib figure or a PIL image."""
    return hasattr(value, "savefig") or hasattr(value, "getbands")


def is_missing(value: object) -> bool:
    """Whether it is None, or one of pandas' missing values."""
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def ipython_shell() -> Any:
    """Returns the running shell, or None. A script may import IPython and run none."""
    return ipython.get_ipython() if (ipython := loaded("IPython")) else None


def in_notebook() -> bool:
    return hasattr(ipython_shell(), "kernel")
