"""Calls that cannot be recorded. They never vanish: they are named and counted.

Their results are stand-ins, which raise where they would decide what the script does next.
"""

import os
import re
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn, ParamSpec

from tracker._shared.text import describe, encodable
from tracker.errors import UsageError
from tracker.plugin import mask_text, warn

_Arguments = ParamSpec("_Arguments")
_MOST_NAMES = 100
#: These run the script's own code or hook into its training, so skipping them would change it.
_NEEDED = re.compile(
    r"wandb\.(wandb_agent\.)?(agent|controller)"
    r"|wandb\.(integration\.(?!sklearn|gym)|keras|xgboost|lightgbm|catboost|fastai|sacred).*"
)

_counts: Counter[str] = Counter()
_named: set[str] = set()
os.register_at_fork(after_in_child=_counts.clear)


def skip(call: str, why: str | Exception = "tracker does not support it") -> None:
    call = encodable(call[:200]) if call in _named or len(_named) < _MOST_NAMES else "other calls"
    _counts[call] += 1
    if call not in _named:
        _named.add(call)
        reason = why if isinstance(why, str) else mask_text(describe(why))
        warn(f"{call} is not recorded: {reason}. The script goes on without it.")


def take_report() -> str:
    """Counts the calls that were skipped since the last report. It is empty if there were none."""
    listed = ", ".join(f"{count} of {call}" for call, count in list(_counts.items()))
    _counts.clear()
    return listed and f"some calls were not recorded: {listed}"


def tolerant(owner: str) -> Callable[[Callable[_Arguments, Any]], Callable[_Arguments, Any]]:
    """Makes a method skip a call that fails, since the cause may be in one batch's data."""

    def decorate(function: Callable[_Arguments, Any]) -> Callable[_Arguments, Any]:
        @wraps(function)
        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Any:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                return skip(f"{owner}.{function.__name__}", error)

        return call

    return decorate


def refuse(name: str) -> NoReturn:
    advice = "use 'tracker sweep'" if name.endswith(".agent") else "take it out of the script"
    raise UsageError(f"the script depends on {name}, which tracker does not support; {advice}")


class _Absent(type):
    """Stands in for any function, class or object. It is a class, so ``isinstance`` accepts it."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.__bases__ != (object,):
            refuse(cls.__mro__[-2].__name__)  # the methods of the script's subclass would never run
        if _NEEDED.fullmatch(cls.__name__):
            refuse(cls.__name__)
        if cls.__name__.endswith("()"):
            return args[0] if len(args) == 1 and callable(args[0]) else cls  # it may be a decorator
        skip(cls.__name__.partition("()")[0] if "()." in cls.__name__ else cls.__name__)
        return absent(f"{cls.__name__}()")

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return absent(f"{cls.__name__}.{name}")

    def __getitem__(cls, key: object) -> Any:
        return cls

    def __setitem__(cls, key: object, value: object) -> None:
        pass

    def __bool__(cls) -> NoReturn:
        refuse(cls.__name__)

    __iter__ = __len__ = __index__ = __float__ = __fspath__ = __bool__

    def __enter__(cls) -> Any:
        return cls

    def __exit__(cls, *error: object) -> None:
        pass

    def __repr__(cls) -> str:
        return f"<{cls.__name__}, which tracker does not support>"


def absent(name: str) -> Any:
    """Returns a stand-in that is skipped when it is called."""
    return _Absent(name, (), {})


def is_absent(value: object) -> bool:
    return isinstance(value, _Absent)


def absent_attribute(owner: str, name: str) -> Any:
    """Serves a ``__getattr__``. Private names stay missing, since pickle and IPython probe them."""
    if name.startswith("_"):
        raise AttributeError(f"{owner} has no attribute {name!r}")
    return absent(f"{owner}.{name}")
