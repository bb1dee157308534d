"""The sweep's YAML file: checking it, and turning a trial's parameters into a command."""

import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tracker._shared.direction import direction
from tracker._shared.text import choices
from tracker._sweep import wandb_file
from tracker._sweep.parameters import Choices, Range, Value, as_written, as_yaml
from tracker.errors import UsageError
from tracker.events import Mode
from tracker.training._config import _yaml
from tracker.training._config._checking import checked, normalise_keys
from tracker.training._config._yaml import Node

_PLACEHOLDER = re.compile(r"(?<!\$)\{([\w.-]+)\}")
_MOST_GRID, _MOST_TRIED = 100_000, 200
_Count = Annotated[int, Field(ge=1, le=1_000_000)]


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid")

    dir: str | None = None
    train: str | None = None
    command: str | list[str] | None = None
    #: Each is of a kind in ``parameters.py``. ``read`` makes them, to give each its line.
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
        if self.is_endless:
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

    @property
    def is_endless(self) -> bool:
        return not (self.trials or self.minutes or self.method == "grid")

    def words(self) -> list[str]:
        """A backslash is an ordinary character, unless it escapes a quote or white space."""
        if not isinstance(self.command, str):
            return self.command or []
        joined = re.sub(r"(?<=\s)\\\s", " ", self.command)
        protected = re.sub(r"""\\(?!['"\s])""", "\0", joined)
        return [word.replace("\0", "\\") for word in shlex.split(protected)]

    def suggest(self, trial: Any) -> dict[str, Value]:
        """Returns the trial's parameters. One that it has been given before stays as it is."""
        return {name: each.suggest(name, trial) for name, each in self.parameters.items()}

    def config(self, values: Mapping[str, Value]) -> dict[str, Any]:
        """Returns what the sweep adds to a run's config."""
        return {} if self.train else {name: value.data for name, value in values.items()}

    def arguments(self, values: Mapping[str, Value], run_dir: Path) -> list[str]:
        """Returns the command of one run. No shell reads it, so a value stays one argument."""
        texts = {name: value.text for name, value in values.items()}
        if self.train:
            overrides = [f"{name}={text}" for name, text in (texts | {"run": run_dir}).items()]
            return [sys.executable, "-m", "tracker", "train", self.train, *overrides]
        words, texts = self.words(), texts | {"dir": str(run_dir)}
        named = {name for word in words for name in _PLACEHOLDER.findall(word)}
        filled = [_PLACEHOLDER.sub(lambda found: texts[found[1]], word) for word in words]
        return filled + [f"--{name}={texts[name]}" for name in values if name not in named]


class WandbSpec(Spec):
    """A sweep from a file in W&B's form. It may have no budget, and no metric to ``watch``."""

    #: Where each parameter is in ``wandb.config``.
    paths: dict[str, tuple[str, ...]]
    target: float | None = None

    def config(self, values: Mapping[str, Value]) -> dict[str, Any]:
        config: dict[str, Any] = {}
        for name, (*parents, key) in self.paths.items():
            section = config
            for parent in parents:
                section = section.setdefault(parent, {})
            section[key] = values[name].data
        return config

    def arguments(self, values: Mapping[str, Value], run_dir: Path) -> list[str]:
        file = run_dir.parent / "output" / f"{run_dir.name}.json"
        return wandb_file.arguments(self.words(), values, self.config(values), file)


def read(file: Path) -> Spec:
    """Raises ``UsageError`` with the file, the line and how to fix the fault."""
    tree = _yaml.read(file)
    if not isinstance(tree.value, dict):
        raise tree.error(
            "a sweep is made of `key: value` lines, with parameters and train or command"
        )
    if wandb_file.is_wandb(tree):
        spec: Spec = WandbSpec.model_construct(**wandb_file.translate(tree, file.parent))
        _check_grid(spec, tree.value["parameters"])
        _check_program(spec.words(), tree.value.get("command", tree))
        return spec
    normalise_keys(tree, Spec.model_fields)
    spec = checked(tree, Spec)
    nodes: dict[str, Node] = tree.value["parameters"].value
    spec.parameters = {name: _parameter(name, node, spec) for name, node in nodes.items()}
    _check_grid(spec, tree.value["parameters"])
    if spec.train:
        beside = file.parent / Path(spec.train).expanduser()
        spec.train = str(beside if beside.exists() else spec.train)
        _check_training(spec, tree.value["train"], nodes)
    else:
        _check_command(spec, tree.value["command"])
    return spec


def _parameter(name: str, node: Node, spec: Spec) -> Choices | Range:
    if name in ("dir", "run"):
        raise node.error(f"the sweep gives each run its own folder; leave {name} out")
    if isinstance(node.value, dict):
        span = checked(node, Range, f"parameters.{name}")
        if span.is_whole and (span.low, span.high) == (0, 1):
            raise node.error(
                f"{name} would be only 0 or 1; write high: 1.0, or list them as [0, 1]"
            )
        return span
    items = node.value if isinstance(node.value, list) else [node]
    if not items or any(each.spelling == "" for each in items):
        raise node.error(f"{name} has no values, or an empty one; give a list, or low and high")
    return Choices(map(as_yaml, items) if spec.train else as_written(items))


def _check_grid(spec: Spec, parameters: Node) -> None:
    size = 1
    for name, each in spec.parameters.items() if spec.method == "grid" else ():
        if not each.size():
            node = parameters.children().get(name, parameters)
            raise node.error(f"a grid needs the values of {name}; list them, or give a step")
        if (size := size * each.size()) > _MOST_GRID:
            raise parameters.error(f"the grid has over {_MOST_GRID:,} points; use another method")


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
    _check_program(words, node)


def _check_program(words: list[str], node: Node) -> None:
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
    ends = {name: each.examples() for name, each in spec.parameters.items()}
    first = {name: values[0] for name, values in ends.items()}
    others = [first | {name: value} for name, values in ends.items() for value in values[1:]]
    for values in [first, *others[:_MOST_TRIED]]:
        try:
            load(spec.train or "", [f"{name}={value.text}" for name, value in values.items()])
        except UsageError as error:
            message = str(error)
            for name, own in nodes.items():
                message = message.replace(f"argument {name}=...", own.where)
            raise UsageError(message) from None
