"""What the fields of settings are made of, and how their faults are told."""

import pkgutil
import sys
import traceback
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    WrapValidator,
)

from tracker._shared.text import choices
from tracker.errors import UsageError

_NOT_THE_USERS = {"tracker", "torch", "numpy", *sys.stdlib_module_names}


def place_of(error: BaseException | None) -> str:
    """`` at FILE:LINE`` for the last line reached in the user's code, if any was."""
    places = [
        f" at {frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__ if error else None)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS
        and not frame.f_code.co_filename.startswith("<")
    ]
    own = [place for place in places if "-packages" not in place]
    return (own or places or [""])[-1]


def _imported(path: str) -> Any:
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import {path!r} ({error}); write it as module:callable") from None
    except Exception as error:  # the module is there, and its own code failed
        raise ValueError(
            f"importing {path!r} raised {type(error).__name__}: {error}{place_of(error)}"
        ) from error
    if not callable(found):
        raise ValueError(f"{path!r} is a {type(found).__name__}; name a function or a class")
    return found


def _as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"


def function_or(*names: str | None, any_name: bool = False) -> PlainValidator:
    """Admits a callable, ``"module:callable"`` or one of ``names``, in any letter case."""

    def check(value: Any) -> Any:
        if callable(value) or (value is None and None in names):
            return value
        if isinstance(value, str):
            if ":" in value:
                return _imported(value.strip())
            if any_name and value.strip():
                return value.strip()
            if value.strip().lower() in names:
                return value.strip().lower()
        listed = "".join(f"{name}, " for name in names if name)
        raise ValueError(f"choose from: {listed}a function, or module:callable")

    return PlainValidator(check, json_schema_input_type=str | None if None in names else str)


AS_TEXT = PlainSerializer(_as_text, when_used="json")
Function = Annotated[Callable[..., Any] | None, function_or(None), AS_TEXT]


def told_as(cure: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def check(value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(cure) from None

    return WrapValidator(check)


def _listed(value: Any) -> Any:
    return (value,) if isinstance(value, str | int) else value


def _block_names(value: Any) -> Any:
    """YAML reads the names of a ``Sequential``'s blocks as numbers."""
    value = _listed(value)
    if isinstance(value, list | tuple):
        return [str(name) if type(name) is int else name for name in value]
    return value


def _no_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a number")
    return value


Blocks = Annotated[tuple[str, ...], BeforeValidator(_block_names)]
ONE_OR_MANY = BeforeValidator(_listed)
LOWER_CASE = BeforeValidator(lambda text: text.strip().lower() if isinstance(text, str) else text)
Count = Annotated[int, BeforeValidator(_no_flag)]
Real = Annotated[float, BeforeValidator(_no_flag)]


class Settings(BaseModel):
    """Built directly, it raises ``UsageError``; ``model_validate`` keeps pydantic's details."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            faults = "; ".join(self._explain(fault) for fault in error.errors())
            raise UsageError(f"{type(self).__name__}: {faults}") from None

    # Otherwise pydantic would call this __init__ for nested models too, and lose their locations.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @classmethod
    def _explain(cls, fault: Any) -> str:
        where = ".".join(map(str, fault["loc"]))
        message: str = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "extra_forbidden":
            cure = f"; {choices(where, cls.model_fields)}" if len(fault["loc"]) == 1 else ""
            return f"there is no setting {where!r}{cure}"
        if fault["type"] == "missing":
            return f"{where} is needed"
        if not where:
            return message
        return f"{where} is {repr(fault['input'])[:80]}: {message[0].lower()}{message[1:]}"
