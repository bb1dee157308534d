"""The kinds of parameter in a sweep's file. Each draws a ``Value`` for a trial."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, StrictFloat, StrictInt, model_validator

from tracker.training._config._yaml import Node

Number = Annotated[StrictInt | StrictFloat, Field(allow_inf_nan=False)]


class Value(NamedTuple):
    #: What a config holds.
    data: Any
    #: What a command line holds.
    text: str

    @classmethod
    def of(cls, data: Any) -> "Value":
        return cls(data, str(data))


def as_written(nodes: list[Node]) -> list[Value]:
    """Returns a list's items for a command. ``010`` is a name, and so is ``no`` among other names."""
    has_names = any(isinstance(node.value, str) for node in nodes)

    def one(node: Node) -> Value:
        data = node.value
        if isinstance(data, list):
            data = [each.data for each in as_written(data)]
        elif isinstance(data, dict):
            data = {key: as_written([item])[0].data for key, item in data.items()}
        if isinstance(data, list | dict):
            return Value(data, json.dumps(data, ensure_ascii=False))
        text = data if node.spelling is None else node.spelling
        is_word = has_names and text.lower() in ("yes", "no", "on", "off")
        return Value(text if is_word or re.fullmatch(r"0[0-9]+", text) else data, text)

    return [one(node) for node in nodes]


def as_yaml(node: Node) -> Value:
    """Returns a value for a training config, which knows each key's type and reads the text by it."""
    quote = partial(json.dumps, ensure_ascii=False)
    if isinstance(node.value, list):
        text = f"[{', '.join(as_yaml(each).text for each in node.value)}]"
    elif isinstance(node.value, dict):
        pairs = (f"{quote(key)}: {as_yaml(each).text}" for key, each in node.value.items())
        text = f"{{{', '.join(pairs)}}}"
    elif isinstance(node.value, str) and not (node.spelling and node.value.isidentifier()):
        text = quote(node.value)
    else:
        text = node.spelling or "null"
    return Value(node.plain(), text)


class Choices:
    """Owns the values, each under the label by which Optuna knows it."""

    def __init__(self, values: Iterable[Value]) -> None:
        distinct = {value.text: value for value in values}
        labels = [
            json.dumps(data) if isinstance(data, list | dict) else data
            for data, _ in distinct.values()
        ]
        # Optuna compares choices with ==, for which 1, 1.0 and true are one, and NaN is none.
        comparable = len({label for label in labels if label == label}) == len(labels)
        self.values = dict(zip(labels, distinct.values(), strict=True)) if comparable else distinct

    def size(self) -> int | None:
        return len(self.values)

    def grid(self) -> list[Any]:
        return list(self.values)

    def setting(self) -> Any:
        return self.grid()

    def examples(self) -> list[Value]:
        return list(self.values.values())

    def suggest(self, name: str, trial: Any) -> Value:
        return self.values[trial.suggest_categorical(name, self.grid())]


class Range(BaseModel):
    """It gives whole numbers if both ends and any step are written as such."""

    model_config = ConfigDict(extra="forbid")

    low: Number
    high: Number
    log: bool = False
    step: Number | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high")
        if self.log and (self.low <= 0 or self.step is not None):
            raise ValueError("log needs a low above 0, and takes no step")
        if self.step is not None and self.step <= 0:
            raise ValueError("step must be above 0")
        return self

    @property
    def is_whole(self) -> bool:
        return all(isinstance(each, int) for each in (self.low, self.high, self.step or 1))

    def size(self) -> int | None:
        """Returns the number of its points, or None if it has no grid."""
        if self.log or not (self.step or self.is_whole):
            return None
        return int((self.high - self.low) / (self.step or 1) + 1e-9) + 1

    def _point(self, index: int) -> float:
        exact = Decimal(str(self.low)) + index * Decimal(str(self.step or 1))
        return int(exact) if self.is_whole else float(exact)

    def grid(self) -> list[Any]:
        return [self._point(index) for index in range(self.size() or 0)]

    def setting(self) -> Any:
        return self.model_dump()

    def examples(self) -> list[Value]:
        return [Value.of(self.low), Value.of(self.high)]

    def suggest(self, name: str, trial: Any) -> Value:
        if self.is_whole:
            step = self.step or 1
            return Value.of(trial.suggest_int(name, self.low, self.high, step=step, log=self.log))
        drawn = trial.suggest_float(name, self.low, self.high, step=self.step, log=self.log)
        return Value.of(self._point(round((drawn - self.low) / self.step)) if self.step else drawn)


@dataclass(frozen=True)
class Quantiles:
    """A distribution that Optuna lacks. Optuna draws the quantile."""

    written: dict[str, Any]
    value_at: Callable[[float], Value]

    def size(self) -> None:
        return None

    def setting(self) -> Any:
        return self.written

    def suggest(self, name: str, trial: Any) -> Value:
        return self.value_at(trial.suggest_float(name, 1e-9, 1 - 1e-9))
