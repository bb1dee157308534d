"""W&B's form of a sweep file: its settings, its distributions and its command's macros."""

import json
import math
import os
import re
import sys
from bisect import bisect
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import accumulate
from pathlib import Path
from statistics import NormalDist
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from tracker._shared.text import choices
from tracker._sweep.parameters import Choices, Number, Quantiles, Range, Value, as_written
from tracker.training._config._checking import checked, normalise_keys
from tracker.training._config._yaml import Node

_SHAPES = ("uniform", "log_uniform", "log_uniform_values", "normal", "log_normal")
_DISTRIBUTIONS = (
    *("constant", "categorical", "categorical_w_probabilities", "int_uniform"),
    *("inv_log_uniform", "inv_log_uniform_values"),
    *_SHAPES,
    *(f"q_{shape}" for shape in _SHAPES),
)
_PREFIXES = {
    "args": "--",
    "args_no_hyphens": "",
    "args_append_hydra": "+",
    "args_override_hydra": "++",
}
_MACROS = (*_PREFIXES, "args_no_boolean_flags", "args_no_equals", "args_json", "args_json_file")
_Positive = Annotated[float, Field(gt=0)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Metric(_Section):
    name: str
    goal: Literal["minimize", "maximize"] = "minimize"
    target: float | None = None


class _EarlyTerminate(_Section):
    type: Literal["hyperband"] = "hyperband"
    min_iter: Annotated[int, Field(ge=0)] | None = None
    max_iter: _Positive | None = None
    s: Annotated[int, Field(ge=0, le=100)] = 2
    eta: Annotated[float, Field(gt=1, le=100)] = 3
    strict: bool = False

    def halving(self) -> tuple[int, int]:
        """Returns the first report at which trials are compared, and the factor between two such."""
        first = self.min_iter or (self.max_iter or 1) / self.eta**self.s
        return max(1, int(first)), max(2, round(self.eta))


class _File(_Section):
    program: str | None = None
    command: list[str] = ["${env}", "${interpreter}", "${program}", "${args}"]
    method: Literal["grid", "random", "bayes"]
    metric: _Metric | None = None
    parameters: Annotated[dict[str, Any], Field(min_length=1)]
    run_cap: Annotated[int, Field(ge=1)] | None = None
    early_terminate: _EarlyTerminate | None = None
    # These four only label a sweep on W&B's server, and the rest are ours.
    name: Any = None
    description: Any = None
    project: Any = None
    entity: Any = None
    dir: str | None = None
    trials: Annotated[int, Field(ge=1)] | None = None
    minutes: _Positive | None = None
    storage: str | None = Field(default=None, repr=False)


class _Parameter(_Section):
    distribution: str | None = None
    value: Any = None
    values: list[Any] | None = None
    probabilities: list[Annotated[float, Field(ge=0)]] | None = None
    min: Number | None = None
    max: Number | None = None
    mu: float = 0.0
    sigma: _Positive = 1.0
    q: Annotated[Number, Field(gt=0)] = 1


def is_wandb(tree: Node) -> bool:
    keys = {key.lower(): node for key, node in tree.value.items()}
    has_macro = "command" in keys and "${args" in str(keys["command"].plain())
    return "train" not in keys and (has_macro or bool({"program", "metric", "run_cap"} & set(keys)))


def translate(tree: Node, folder: Path) -> dict[str, Any]:
    """Returns the fields of a ``Spec``. ``folder`` holds the file."""
    normalise_keys(tree, _File.model_fields)
    file = checked(tree, _File)
    if not file.metric and (file.method == "bayes" or file.early_terminate):
        raise tree.error(
            "bayes and early_terminate need a metric; add metric: {name: ..., goal: ...}"
        )
    leaves = list(_leaves(tree.value["parameters"], ()))
    fields = file.model_dump(include={"dir", "minutes", "storage"}) | {
        "command": _command(file, tree, folder),
        "parameters": {".".join(at): _parameter(at, node, file.method) for at, node in leaves},
        "paths": {".".join(at): at for at, _ in leaves},
        "method": "tpe" if file.method == "bayes" else file.method,
        "trials": file.trials or file.run_cap,
        "pruner": file.early_terminate.halving() if file.early_terminate else "none",
        "watch": "",
        "mode": "min",
    }
    if metric := file.metric:
        fields |= {"watch": metric.name, "mode": metric.goal[:3], "target": metric.target}
    return fields


def _leaves(parameters: Node, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Node]]:
    if not isinstance(parameters.value, dict):
        raise parameters.error("parameters is a section of `name: ...` lines")
    for name, node in parameters.value.items():
        if inner := node.children().get("parameters"):
            yield from _leaves(inner, (*path, name))
        else:
            yield (*path, name), node


def _values(nodes: list[Node]) -> list[Value]:
    """W&B's agent writes these as Python does, and scripts that were made for it expect that."""
    pythonic = (bool, list, dict, type(None))
    return [Value.of(v.data) if isinstance(v.data, pythonic) else v for v in as_written(nodes)]


def _parameter(path: tuple[str, ...], node: Node, method: str) -> Choices | Range | Quantiles:
    name = ".".join(path)
    given = checked(node, _Parameter, f"parameters.{name}")
    if given.distribution not in (None, *_DISTRIBUTIONS):
        advice = choices(given.distribution or "", _DISTRIBUTIONS)
        raise node.error(f"{given.distribution!r} is not a distribution; {advice}")
    if "value" in node.value:
        return Choices(_values([node.value["value"]]))
    if given.values:
        values = _values(node.value["values"].value)
        if not given.probabilities or method == "grid":
            return Choices(values)
        ends = list(accumulate(given.probabilities))
        if len(ends) != len(values) or not ends[-1]:
            raise node.error(f"{name} needs one probability for each value")
        return Quantiles(node.plain(), lambda share: values[bisect(ends, share * ends[-1])])
    try:
        return _distribution(given, node, method)
    except (ValueError, OverflowError) as error:
        raise node.error(f"{name}: {error}") from None


def _distribution(given: _Parameter, node: Node, method: str) -> Choices | Range | Quantiles:
    whole = isinstance(given.min, int) and isinstance(given.max, int)
    kind = given.distribution or ("int_uniform" if whole else "uniform")
    shape, low, high = kind.removeprefix("q_"), given.min or 0, given.max or 0
    if "uniform" not in shape and "normal" not in shape:
        raise ValueError(f"{kind} needs value or values")
    if "uniform" in shape:
        if given.min is None or given.max is None or low > high:
            raise ValueError("give values, or a min and a max that is not below it")
        if shape.endswith("_values") and low <= 0:
            raise ValueError(f"{kind} needs a min above 0")
        if shape == "log_uniform":
            low, high = math.exp(low), math.exp(high)
        elif shape == "inv_log_uniform":
            low, high = math.exp(-high), math.exp(-low)
        low, high = (int(low), int(high)) if kind == "int_uniform" else (float(low), float(high))
        if low == high:
            return Choices([Value.of(low)])
        if kind == shape:
            return Range(low=low, high=high, log="log" in shape)

    def rounded(number: float) -> Value:
        exact = round(number / given.q) * Decimal(str(given.q))
        return Value.of(int(exact) if float(given.q).is_integer() else float(exact))

    def value_at(share: float) -> Value:
        if "normal" in shape:
            number = NormalDist(given.mu, given.sigma).inv_cdf(share)
            number = math.exp(number) if "log" in shape else number
        else:
            number = low * (high / low) ** share if "log" in shape else low + (high - low) * share
        return Value.of(number) if kind == shape else rounded(number)

    if method == "grid" and kind == "q_uniform" and (high - low) / given.q < 1e6:
        steps = range(round(low / given.q), round(high / given.q) + 1)
        return Choices(rounded(step * given.q) for step in steps)
    return Quantiles(node.plain(), value_at)


def _command(file: _File, tree: Node, folder: Path) -> list[str]:
    """Fills in the macros that are the same for all trials."""
    node, program = tree.value.get("command", tree), file.program or ""
    if any("${program}" in word for word in file.command):
        if not program:
            raise node.error("program is missing; add it, with the script's path")
        if not Path(program).exists() and (folder / program).exists():
            program = str(folder / program)
        if program.endswith(".py") and not Path(program).is_file():
            raise tree.value["program"].error(f"there is no script {program}; check its path")

    def fill(found: re.Match[str]) -> str:
        known = {"interpreter": sys.executable, "program": program}
        known |= {f"envvar:{name}": value for name, value in os.environ.items()}
        if found[1].startswith("envvar:") and found[1] not in known:
            raise node.error(f"{found[0]} names a variable that is not set; set it")
        if found[1].startswith("args") and found[1] not in _MACROS:
            raise node.error(f"{found[0]} is not a macro; {choices(found[1], _MACROS)}")
        return known.get(found[1], found[0])

    words = [re.sub(r"\$\{([\w:]+)\}", fill, word) for word in file.command if word != "${env}"]
    if words and re.fullmatch("python3?", words[0]):
        words[0] = sys.executable
    return ["env", *words] if words and "=" in words[0] else words


def arguments(words: list[str], values: Mapping[str, Value], config: Any, file: Path) -> list[str]:
    """Returns a trial's command, under ``tracker run``. ``file`` is for ``${args_json_file}``."""
    macros = {
        name: [f"{prefix}{key}={value.text}" for key, value in values.items()]
        for name, prefix in _PREFIXES.items()
    }
    macros["args_no_equals"] = [
        w for key, value in values.items() for w in (f"--{key}", value.text)
    ]
    macros["args_no_boolean_flags"] = [
        f"--{key}" if value.data is True else f"--{key}={value.text}"
        for key, value in values.items()
        if value.data is not False
    ]
    macros |= {"args_json": [json.dumps(config)], "args_json_file": [str(file)]}
    if "${args_json_file}" in words:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(config))
    known = {f"${{{name}}}": filled for name, filled in macros.items()}
    words = [each for word in words for each in known.get(word, [word])]
    if Path(words[0]).name.startswith("python") and "".join(words[1:2]).endswith(".py"):
        return [words[0], "-m", "tracker", "run", *words[1:]]
    relay = str(Path(__file__).with_name("relay.py"))
    return [sys.executable, "-m", "tracker", "run", relay, *words]
