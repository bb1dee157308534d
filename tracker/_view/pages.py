"""Lays out the output of ``tracker ls`` and ``compare``."""

from collections.abc import Sequence

from tracker._view.configs import (
    config_differences,
    distinguishing_keys,
    setting,
    without_own_folder,
)
from tracker._view.fields import ABSENT, STATISTICS, TIME_FIELDS, Row
from tracker._view.terminal import (
    GAP,
    cells,
    date_and_time,
    duration,
    fit,
    number,
    screen_width,
    table,
    tag_list,
)

MOST_METRICS = 40
_MOST_CONFIG_COLUMNS = 8
#: Tags and values that nobody asked for are cut even in a pipe, which often ends on a screen.
_WIDEST_EXTRA = 32
_WIDEST_REASON = 80
_NUMERIC = ("step", "epoch", "best", "best_step", "seconds", "attempts", *STATISTICS)


def _chosen_tags(row: Row) -> dict[str, str]:
    """Nearly every run has git's tags, which would crowd out those that the user gave."""
    return {key: value for key, value in row.summary.tags.items() if not key.startswith("git.")}


def _cell(row: Row, field: str) -> str:
    if field == "tags":
        return tag_list(_chosen_tags(row))
    value = row.get("state" if field == "status" else field)
    if value is ABSENT:
        return "-"
    if field.startswith("config."):
        return setting(value)
    if field in TIME_FIELDS:
        return date_and_time(value)
    if field == "seconds":
        return duration(value)
    return number(value) if isinstance(value, float) else str(value)


def listing(rows: Sequence[Row], asked: Sequence[str]) -> list[str]:
    """Lays out a table of runs with the ``asked`` fields, and the differing config keys that fit."""
    goals = {row.summary.best.name for row in rows if row.summary.best}
    needed = ["run", "status", "step", "best", *(["goal"] if len(goals) > 1 else []), *asked]
    needed = list(dict.fromkeys(needed))
    configs = [without_own_folder(row.config, row.summary.dir) for row in rows]
    keys = distinguishing_keys(config_differences(configs))[0][:_MOST_CONFIG_COLUMNS]
    extra = ["started", "seconds", *(f"config.{key}" for key in keys)]
    extra += ["tags"] if any(map(_chosen_tags, rows)) else []
    fields = list(dict.fromkeys(needed + extra))
    if any(row.summary.reason for row in rows) and "reason" not in fields:
        # A pipe gets it last, since it has spaces. A screen drops the last columns first.
        fields.insert(len(needed) if screen_width() else len(fields), "reason")
    titles = {"seconds": "time", "best": f"best {goals.pop()}" if len(goals) == 1 else "best"}
    header = [titles.get(field, field.removeprefix("config.")) for field in fields]
    widths = {field: None if field in needed else _WIDEST_EXTRA for field in fields}
    if "reason" in widths and not screen_width():
        widths["reason"] = widths["reason"] and _WIDEST_REASON
    body = [[fit(_cell(row, field), width) for field, width in widths.items()] for row in rows]
    right = {index for index, field in enumerate(fields) if field.partition(".")[0] in _NUMERIC}
    lines = table([header, *body], right=right, status=1, optional=len(fields) - len(needed))
    inexact = [f"{row.label}: {text}" for row in rows if (text := row.summary.inexact_resume)]
    return lines + (["", *(fit(line, None) for line in inexact)] if inexact else [])


def more_metrics(hidden: int) -> list[str]:
    return [f"and {hidden:,} more metrics; choose with --metric"] if hidden else []


def comparison(
    rows: Sequence[Row], differing: Sequence[str], names: Sequence[str], hidden: int
) -> list[str]:
    """Lays out a column for each run. Runs that do not fit the screen go in another table."""
    lines = [["", *(row.label for row in rows)]]
    for title, field in (("status", "status"), ("step", "step"), ("time", "seconds")):
        lines.append([title, *(_cell(row, field) for row in rows)])
    for goal in dict.fromkeys(row.summary.best.name for row in rows if row.summary.best):
        bests = [row.summary.best if row.get("goal") == goal else None for row in rows]
        texts = [f"{number(best.value)} at {best.step:,}" if best else "-" for best in bests]
        lines.append([f"best {goal}", *texts])
    blank = [""] * len(lines[0])
    lines += [blank] if differing else []
    for key in differing:
        lines.append([key, *(_cell(row, f"config.{key}") for row in rows)])
    lines += [blank] if names else []
    for name in names:
        for statistic in STATISTICS:
            field = f"{statistic}.{name}"
            lines.append([f"{statistic:4} {name}", *(_cell(row, field) for row in rows)])

    widths = [min(24, max(map(cells, column))) + GAP for column in zip(*lines, strict=True)]
    screen = screen_width()
    each = max(2, (screen + GAP - widths[0]) // max(widths[1:])) if screen else len(rows)
    printed: list[str] = []
    for first in range(1, len(rows) + 1, each):
        printed += ["", *table([[line[0], *line[first : first + each]] for line in lines])]
    same = ["", "The configs are the same."] if len(rows) > 1 and not differing else []
    return printed[1:] + more_metrics(hidden) + same
