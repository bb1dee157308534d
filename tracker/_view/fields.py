"""The named fields of a run, and filters and sort orders that use them."""

import json
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from tracker._record.summary import OVER_RANKS, Summary
from tracker._shared.config import flatten
from tracker._shared.text import choices
from tracker._view.discover import labels
from tracker.errors import UsageError

#: What ``Row.get`` gives for a field that the run lacks. None is a value that a config can hold.
ABSENT: Any = object()
OWN_FIELDS = (
    *("run", "id", "status", "step", "epoch", "best", "best_step", "goal"),
    *("started", "updated", "seconds", "attempts", "state", "reason", "parent"),
)
TIME_FIELDS = ("started", "updated")
STATISTICS = ("last", "min", "max")
#: Samples of the machine go by the names that they have in TensorBoard and MLflow.
SYSTEM = "system/"
WHERE_SAMPLES_ARE = (
    "samples of the machine need the `system` plugin, and only `tracker show`, `export`, "
    "`report` and `ui` give them"
)

#: A listing heads the column of ``seconds`` with "time".
_ALIASES = {"name": "run", "time": "seconds"}
_CONDITION = re.compile(r"\s*(.+?)\s*(==|!=|<=|>=|=|<|>|~)\s*(.*?)\s*", re.DOTALL)
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_WORDS = {"true": True, "false": False, "none": None, "null": None}


class Row:
    """Pairs a run's summary with the label that the run has in one listing."""

    def __init__(self, label: str, summary: Summary) -> None:
        self.label, self.summary = label, summary

    @cached_property
    def config(self) -> dict[str, Any]:
        return flatten(self.summary.config)

    def get(self, field: str) -> Any:
        """Returns the value of a field, given its full name."""
        summary = self.summary
        match field.partition("."):
            case "config", _, key:
                return self.config.get(key, ABSENT)
            case "tag", _, key:
                return summary.tags.get(key, ABSENT)
            case statistic, ".", name:
                return getattr(summary.metrics.get(name), statistic, ABSENT)
            case "run", _, _:
                return self.label
            case "goal", _, _:
                return summary.goal.name if summary.goal else ABSENT
            case "parent", _, _:
                return summary.parent.name if summary.parent else ABSENT
            case "reason", _, _:
                return summary.reason or ABSENT
            case "best", _, _:
                return summary.best.value if summary.best else ABSENT
            case "best_step", _, _:
                return summary.best.step if summary.best else ABSENT
        value = getattr(summary, field)
        return ABSENT if value is None else value


def readable_rows(
    runs: Sequence[Summary],
    on_problem: Callable[[str], None],
    label: Callable[[Sequence[Path]], list[str]] = labels,
) -> list[Row]:
    """Reports every problem, and leaves out the runs that cannot be read at all."""
    rows = list(map(Row, label([run.dir for run in runs]), runs))
    for row in rows:
        for problem in row.summary.problems:
            on_problem(problem if row.summary.status else f"{row.label} is left out: {problem}")
    return [row for row in rows if row.summary.status]


def all_fields(rows: Sequence[Row]) -> list[str]:
    """Returns the full name of every field that any of the runs has."""
    keys = dict.fromkeys(key for row in rows for key in row.config)
    tags = dict.fromkeys(tag for row in rows for tag in row.summary.tags)
    names = dict.fromkeys(name for row in rows for name in row.summary.metrics)
    return [
        *OWN_FIELDS,
        *(f"config.{key}" for key in keys),
        *(f"tag.{tag}" for tag in tags),
        *(f"{statistic}.{name}" for name in names for statistic in STATISTICS),
    ]


def resolve(field: str, rows: Sequence[Row]) -> str:
    """Returns a field's full name. A bare name is tried as a config key, a tag and then a metric."""
    if field in OWN_FIELDS:
        return field
    known = dict.fromkeys(all_fields(rows))
    for full in (field, f"config.{field}", f"tag.{field}", f"last.{field}"):
        if full in known:
            return full
    if field in _ALIASES:
        return _ALIASES[field]
    shortest = known if "." in field else {full.split(".", 1)[-1] for full in known}
    raise UsageError(f"no run has the field {field!r}; {choices(field, shortest)}")


def condition(text: str, rows: Sequence[Row]) -> Callable[[Row], bool]:
    """Builds a test from text such as ``lr<=1e-3``. A run that lacks the field passes only ``!=``."""
    parts = _CONDITION.fullmatch(text)
    if not parts or parts[3].startswith(("<", ">", "~")):
        raise UsageError(
            f"{text!r} is not a condition; write a field, one of = != < <= > >= ~, and a value, "
            "in quotes for the shell: 'lr<=1e-3'"
        )
    field, sign, written = resolve(parts[1], rows), parts[2], parts[3]
    wanted = _parse_time(written) if field in TIME_FIELDS else _literal(written)
    if isinstance(wanted, str):
        written = wanted
    if sign in _ORDERINGS and not _is_number(wanted):
        values = [value for row in rows if (value := row.get(field)) not in (ABSENT, None)]
        if values and all(map(_is_number, values)):
            raise UsageError(f"{text!r}: {parts[1]} is a number and {written!r} is not; give one")

    def passes(row: Row) -> bool:
        value = row.get(field)
        if value is ABSENT:
            return sign == "!="
        if sign == "~":
            return written.casefold() in str(value).casefold()
        if sign not in _ORDERINGS:
            return _equal(value, wanted, written) == (sign != "!=")
        if not _is_number(wanted):
            return isinstance(value, str) and bool(_ORDERINGS[sign](value, written))
        value = _literal(value) if isinstance(value, str) else value  # tags are always text
        return _is_number(value) and bool(_ORDERINGS[sign](value, wanted))

    return passes


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _literal(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    for parse in (int, float, json.loads):
        with suppress(ValueError, RecursionError):
            return parse(text)
    return text


def _parse_time(text: str) -> float:
    try:
        return datetime.fromisoformat(text.strip("'\"")).timestamp()
    except ValueError:
        raise UsageError(f"{text!r} is not a time; write 2030-01-31 or 2030-01-31T14:00") from None


def _equal(value: Any, wanted: Any, written: str) -> bool:
    if isinstance(value, str):
        return value == written
    if isinstance(value, bool) != isinstance(wanted, bool):
        return False
    return bool(value == wanted or (value != value and wanted != wanted))


def ordered(rows: Iterable[Row], field: str, descending: bool = False) -> list[Row]:
    """Sorts numbers, then text in natural order, then NaN and absent. ``best`` puts the best first."""
    keyed: list[tuple[tuple[int, list[Any]], Row]] = []
    unranked = []
    for row in rows:
        value = row.get(field)
        if value is ABSENT or value is None or value != value:
            unranked.append(row)
        elif isinstance(value, int | float):
            goal = row.summary.goal
            flipped = field == "best" and goal and goal.mode == "max"
            keyed.append(((0, [-value if flipped else value]), row))
        else:
            pieces = re.split(r"([0-9]{1,18})", str(value))
            keyed.append(((1, [int(p) if i % 2 else p for i, p in enumerate(pieces)]), row))
    keyed.sort(key=lambda pair: pair[0], reverse=descending)
    if field == "best":  # a run that died before its first validation must not win on training loss
        keyed.sort(key=lambda pair: own.precedence if (own := pair[1].summary.goal) else ())
    return [row for _, row in keyed] + unranked


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Tells whether a name matches any pattern, exactly or with ``*``. No patterns match all names."""
    return not patterns or any(name == each or fnmatchcase(name, each) for each in patterns)


def for_samples(patterns: Sequence[str]) -> list[str]:
    """Returns the patterns that ask for system samples, which are left out unless asked for."""
    return [pattern for pattern in patterns if pattern.startswith(SYSTEM)]


def usual_metrics(names: Iterable[str]) -> list[str]:
    """Leaves out the series over ranks, which would show each metric four times."""
    return [name for name in names if not OVER_RANKS.fullmatch(name)]


def chosen_metrics(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Returns the matching names. A pattern that matches nothing is an error."""
    names = list(dict.fromkeys(names))
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            no_samples = pattern.startswith(SYSTEM) and not any(n.startswith(SYSTEM) for n in names)
            advice = WHERE_SAMPLES_ARE if no_samples else choices(pattern, names)
            raise UsageError(f"no metric matches {pattern!r}; {advice}")
    return [name for name in names if matches(name, patterns)]
