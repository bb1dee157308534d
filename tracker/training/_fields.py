"""Field types and error messages for the settings of the built-in loops."""

import importlib
import sys
import traceback
from collections.abc import Callable
from operator import attrgetter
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

from tracker._shared.text import choices, describe
from tracker.errors import UsageError

_NOT_THE_USERS = {"tracker", "torch", "numpy", *sys.stdlib_module_names}


def place_of(error: BaseException | None) -> str:
    """Returns `` at FILE:LINE`` for the last line reached in the user's code, or an empty string."""
    places = [
        f" at {frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__ if error else None)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS
        and not frame.f_code.co_filename.startswith("<")
    ]
    own = [place for place in places if "-packages" not in place]
    return (own or places or [""])[-1]


def import_callable(reference: str) -> Callable[..., Any]:
    """Imports ``module:callable``. Raises ``ValueError`` with the cause and how to fix it."""
    module_name, _, attribute = reference.partition(":")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        absent = error.name if isinstance(error, ModuleNotFoundError) else None
        if not f"{module_name}.".startswith(f"{absent}."):  # the module's own code failed
            raise ValueError(
                f"importing {module_name} raised {describe(error)}{place_of(error)}"
            ) from error
        advice = "leave out .py" if module_name.endswith(".py") else "put it there or install it"
        raise ValueError(
            f"cannot import {reference!r}: there is no module {module_name!r} beside the config or "
            f"in the working folder; {advice}"
        ) from None
    try:
        found: Callable[..., Any] = attrgetter(attribute)(module)
    except AttributeError:
        names = [name for name, item in vars(module).items() if callable(item) and name[0] != "_"]
        home = getattr(module, "__file__", None) or module_name
        raise ValueError(f"{home} has no {attribute!r}; {choices(attribute, names)}") from None
    if not callable(found):
        raise ValueError(f"{reference} is a {type(found).__name__}; name a function or a class")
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
                return import_callable(value.strip())
            if any_name and value.strip():
                return value.strip()
            if value.strip().lower() in names:
                return value.strip().lower()
        listed = "".join(f"{name}, " for name in names if name)
        raise ValueError(f"choose from: {listed}a function, or module:callable")

    return PlainValidator(check, json_schema_input_type=str | None if None in names else str)


AS_TEXT = PlainSerializer(_as_text, when_used="json")
Function = Annotated[Callable[..., Any] | None, function_or(None), AS_TEXT]


def with_message(advice: str) -> WrapValidator:
    """Gives a union one error message, in place of one for each of its members."""

    def check(value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(advice) from None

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
    """Frozen settings. The constructor raises ``UsageError``; ``model_validate`` keeps details."""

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
            advice = f"; {choices(where, cls.model_fields)}" if len(fault["loc"]) == 1 else ""
            return f"there is no setting {where!r}{advice}"
        if fault["type"] == "missing":
            return f"{where} is needed"
        if not where:
            return message
        return f"{where} is {repr(fault['input'])[:80]}: {message[0].lower()}{message[1:]}"
