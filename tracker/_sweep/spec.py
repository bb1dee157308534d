"""The sweep's YAML file: checking it, and turning a trial's parameters into a command."""

import json
import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictFloat, StrictInt, model_validator

from tracker._shared.direction import direction
from tracker._shared.text import choices
from tracker.errors import UsageError
from tracker.events import Mode
from tracker.training._config import _yaml
from tracker.training._config._checking import checked, normalise_keys
from tracker.training._config._yaml import Node

_PLACEHOLDER = re.compile(r"(?<!\$)\{([\w.-]+)\}")
_MOST_GRID, _MOST_TRIED = 100_000, 200
_Number = Annotated[StrictInt | StrictFloat, Field(allow_inf_nan=False)]
_Count = Annotated[int, Field(ge=1, le=1_000_000)]


class Range(BaseModel):
    """It gives whole numbers if both ends and any step are written as such."""

    model_config = ConfigDict(extra="forbid")

    low: _Number
    high: _Number
    log: bool = False
    step: _Number | None = None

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


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid")

    dir: str | None = None
    train: str | None = None
    command: str | list[str] | None = None
    #: Each is a list of choices or a ``Range``. ``read`` checks them, to give each its line.
    parameters: Annotated[dict[str, Any], Field(min_length=1)]
    method: Literal["grid", "random", "tpe"] = "tpe"
    seeds: Annotated[int, Field(ge=1, le=1000)] | None = None
    trials: _Count | None = None
    minutes: Annotated[float, Field(gt=0)] | None = None
    watch: str = "valid/loss"
    mode: Mode | None = None
    pruner: Literal["none", "median", "hyperband"] = "none"
    storage: str | None = Field(default=None, repr=False)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.train) == bool(self.command):
            raise ValueError("give either train, with a config's path, or command")
        if not (self.trials or self.minutes or self.method == "grid"):
            raise ValueError(f"method {self.method} needs a budget; add trials or minutes")
        if self.seeds and self.seed_key in self.parameters:
            raise ValueError(f"seeds sets {self.seed_key}; leave that out of the parameters")
        try:
            self.mode = direction(self.watch, self.mode)
        except UsageError:
            raise ValueError("watch needs a direction; add mode: min or mode: max") from None
        return self

    @property
    def seed_key(self) -> str:
        return "recipe.seed" if self.train else "seed"

    def words(self) -> list[str]:
        return shlex.split(self.command) if isinstance(self.command, str) else self.command or []

    def grid(self) -> dict[str, list[Any]]:
        def values(each: Any) -> list[Any]:
            if not isinstance(each, Range):
                return list(each)
            step = each.step or 1
            return [round(each.low + i * step, 12) for i in range(_grid_size(each))]

        return {name: values(each) for name, each in self.parameters.items()}

    def suggest(self, trial: Any) -> dict[str, Any]:
        """Returns the trial's parameters. One that it has been given before stays as it is."""

        def one(name: str, each: Any) -> Any:
            if not isinstance(each, Range):
                return trial.suggest_categorical(name, each)
            if each.is_whole:
                return trial.suggest_int(
                    name, each.low, each.high, step=each.step or 1, log=each.log
                )
            return trial.suggest_float(name, each.low, each.high, step=each.step, log=each.log)

        return {name: one(name, each) for name, each in self.parameters.items()}

    def arguments(self, values: Mapping[str, Any], run_dir: Path) -> list[str]:
        """Returns the command of one run. No shell reads it, so a value stays one argument."""
        texts = {name: text_of(value) for name, value in values.items()}
        if self.train:
            overrides = [f"{name}={text}" for name, text in (texts | {"run": run_dir}).items()]
            return [sys.executable, "-m", "tracker", "train", self.train, *overrides]
        words, texts = self.words(), texts | {"dir": str(run_dir)}
        named = {name for word in words for name in _PLACEHOLDER.findall(word)}
        filled = [_PLACEHOLDER.sub(lambda found: texts[found[1]], word) for word in words]
        return filled + [f"--{name}={texts[name]}" for name in values if name not in named]


def text_of(value: Any) -> str:
    return (
        {True: "true", False: "false", None: "null"}[value]
        if isinstance(value, bool | None)
        else str(value)
    )


def _grid_size(each: Any) -> int:
    if isinstance(each, Range):
        return int((each.high - each.low) / (each.step or 1) + 1e-9) + 1
    return len(each)


def read(file: Path) -> Spec:
    """Raises ``UsageError`` with the file, the line and how to fix the fault."""
    tree = _yaml.read(file)
    if not isinstance(tree.value, dict):
        raise tree.error(
            "a sweep is made of `key: value` lines, with parameters and train or command"
        )
    normalise_keys(tree, Spec.model_fields)
    spec = checked(tree, Spec)
    nodes: dict[str, Node] = tree.value["parameters"].value
    spec.parameters = {name: _parameter(name, node, spec) for name, node in nodes.items()}
    size = 1
    for each in spec.parameters.values() if spec.method == "grid" else ():
        if (size := size * _grid_size(each)) > _MOST_GRID:
            raise tree.value["parameters"].error(
                f"the grid has over {_MOST_GRID:,} points; use tpe"
            )
    if spec.train:
        beside = file.parent / Path(spec.train).expanduser()
        spec.train = str(beside if beside.exists() else spec.train)
        _check_training(spec, tree.value["train"], nodes)
    else:
        _check_command(spec, tree.value["command"])
    return spec


def _parameter(name: str, node: Node, spec: Spec) -> Any:
    if name in ("dir", "run"):
        raise node.error(f"the sweep gives each run its own folder; leave {name} out")
    if isinstance(node.value, dict):
        span = checked(node, Range, f"parameters.{name}")
        if span.is_whole and (span.low, span.high) == (0, 1):
            raise node.error(
                f"{name} would be only 0 or 1; write high: 1.0, or list them as [0, 1]"
            )
        if spec.method == "grid" and (span.log or not (span.step or span.is_whole)):
            raise node.error(f"a grid needs the values of {name}; list them, or give a step")
        return span
    items = node.value if isinstance(node.value, list) else [node]
    # Optuna takes only plain values as choices. A config reads a list or a mapping back from its text.
    values = [
        each.value if not isinstance(each.value, list | dict) else json.dumps(each.plain())
        for each in items
    ]
    if not values or node.spelling == "":
        raise node.error(f"{name} has no values; give a list, or low and high")
    return list(dict.fromkeys(values))


def _check_command(spec: Spec, node: Node) -> None:
    try:
        words = spec.words()
    except ValueError as error:
        raise node.error(
            f"command cannot be split into words ({error}); check its quotes"
        ) from None
    known = [*spec.parameters, "dir", *([spec.seed_key] if spec.seeds else [])]
    for name in (name for word in words for name in _PLACEHOLDER.findall(word)):
        if name not in known:
            raise node.error(f"{{{name}}} is not a parameter; {choices(name, known)}")
    if {"|", "&&", ";", ">"} & set(words):
        raise node.error("command is not run by a shell; put pipes and redirections in a script")
    if not words or not shutil.which(words[0]):
        raise node.error(
            f"there is no program {''.join(words[:1])!r}; begin with one, as in python"
        )


def _check_training(spec: Spec, node: Node, nodes: Mapping[str, Node]) -> None:
    """Tries the config with each choice and each end of a range, so that a slip fails no trial."""
    from tracker.training._config import load

    if not Path(spec.train or "").is_file():
        raise node.error(f"there is no config {spec.train}; give its path from this file's folder")
    ends = {k: [v.low, v.high] if isinstance(v, Range) else v for k, v in spec.parameters.items()}
    first = {name: values[0] for name, values in ends.items()}
    others = [first | {name: value} for name, values in ends.items() for value in values[1:]]
    for values in [first, *others[:_MOST_TRIED]]:
        try:
            load(spec.train or "", [f"{name}={text_of(value)}" for name, value in values.items()])
        except UsageError as error:
            message = str(error)
            for name, own in nodes.items():
                message = message.replace(f"argument {name}=...", own.where)
            raise UsageError(message) from None
