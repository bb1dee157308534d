"""Gives a trial's booleans and lists to argparse in the form that the script's own flags take.

No one form fits: ``--x=false`` is true for ``type=bool`` and an error for ``store_true``, and only
the parser knows which it has. Python imports this file, since the sweep puts its folder on the path.
"""

import argparse
import json
import os
import sys
from contextlib import suppress
from typing import Any

_TOLD = json.loads(os.environ.get("_TRACKER_TRIAL", "{}"))
_parse: Any = argparse.ArgumentParser.parse_known_args


def _words(flag: str, action: argparse.Action, value: Any) -> list[str] | None:
    """Returns the words that give the flag this value, or None if its text does."""
    if isinstance(value, list):
        if action.nargs in ("+", "*") or (isinstance(action.nargs, int) and action.nargs):
            return [flag, *map(str, value)]
        if isinstance(action, argparse._AppendAction):
            return [f"{flag}={item}" for item in value]
    elif isinstance(action, argparse.BooleanOptionalAction):
        return [flag if value else f"--no-{flag[2:]}"]
    elif action.nargs == 0:
        # A `store_false` flag that is named after its setting turns that setting off.
        inverted = action.const is False and action.dest == flag.lstrip("-").replace("-", "_")
        return [flag] if value != inverted else []
    elif action.type is bool and not value:
        return [f"{flag}="]
    return None


def _parse_known_args(
    self: argparse.ArgumentParser, args: Any = None, namespace: Any = None
) -> Any:
    rest, changes = list(sys.argv[1:] if args is None else args), []
    words: list[str] = []
    values = _TOLD["flags"]
    while rest:
        old = [rest.pop(0)]
        flag, joined, text = str(old[0]).partition("=")
        if (action := self._option_string_actions.get(flag)) and not joined and rest:
            text = rest[0]
        new = _words(flag, action, values[text]) if action and text in values else None
        if new is not None:
            old += [] if joined else [rest.pop(0)]
            changes.append([old, new])
        words += old if new is None else new
    if changes:
        with suppress(OSError), open(_TOLD["changes"], "w") as file:
            json.dump(changes, file)
    return _parse(self, words, namespace)


if __name__ == "sitecustomize":
    if _TOLD.get("flags"):
        argparse.ArgumentParser.parse_known_args = _parse_known_args  # type: ignore[method-assign]
    # This file hides any other of its name that comes later on the path.
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    _this = sys.modules.pop(__name__)
    with suppress(ModuleNotFoundError):
        __import__(__name__)
    sys.modules.setdefault(__name__, _this)
