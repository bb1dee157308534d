"""Lays out the output of ``tracker ls``, ``show`` and ``compare``."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tracker._record.resumes import CheckedResume
from tracker._record.summary import Summary
from tracker._shared.config import flatten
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
    heading,
    number,
    screen_width,
    table,
    tag_list,
)
from tracker.events import Alert, BestCheckpoint, Checkpoint

if TYPE_CHECKING:
    from tracker._record.goodput import Goodput, SaveAdvice
    from tracker._view.points import Line

MOST_METRICS = 40
_MOST_CONFIG_COLUMNS = 8
#: Tags and values that nobody asked for are cut even in a pipe, which often ends on a screen.
_WIDEST_EXTRA = 32
_MOST_PLOTS = 6
_MOST_ALERTS = 10
_SPARKLINE = 20
_NUMERIC = ("step", "epoch", "best", "best_step", "seconds", "attempts", *STATISTICS)


def _chosen_tags(row: Row) -> dict[str, str]:
    """Nearly every run has git's tags, which would crowd out those that the user gave."""
    return {key: value for key, value in row.summary.tags.items() if not key.startswith("git.")}


def _cell(row: Row, field: str) -> str:
    if field == "tags":
        return tag_list(_chosen_tags(row))
    value = row.get(field)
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
    titles = {"seconds": "time", "best": f"best {goals.pop()}" if len(goals) == 1 else "best"}
    header = [titles.get(field, field.removeprefix("config.")) for field in fields]
    widths = {field: None if field in needed else _WIDEST_EXTRA for field in fields}
    body = [[fit(_cell(row, field), width) for field, width in widths.items()] for row in rows]
    right = {index for index, field in enumerate(fields) if field.partition(".")[0] in _NUMERIC}
    lines = table([header, *body], right=right, status=1, optional=len(fields) - len(needed))
    inexact = [f"{row.label}: {text}" for row in rows if (text := row.summary.inexact_resume)]
    return lines + (["", *(fit(line, None) for line in inexact)] if inexact else [])


def _best(summary: Summary) -> str:
    best = summary.best
    return f"{best.name} {number(best.value)} at step {best.step:,}" if best else ""


def _more(hidden: int) -> list[str]:
    return [f"and {hidden:,} more metrics; choose with --metric"] if hidden else []


def details(
    summary: Summary,
    line_of: "Callable[[str], Line]",
    chosen: Sequence[str] | None,
    checkpoints: Sequence[Checkpoint],
    alerts: Sequence[Alert],
    goodput: "Goodput",
    advice: "SaveAdvice | None",
    trainers_best: BestCheckpoint | None = None,
) -> list[str]:
    """Lays out one run. If metrics are ``chosen``, it lists only those, and draws them if few."""
    from tracker._shared.thin import thin
    from tracker._view.curves import plot, sparkline

    parent = summary.parent
    metadata = {
        "folder": str(summary.dir),
        "id": summary.id,
        "status": f"{summary.status}: {summary.reason}" if summary.reason else summary.status,
        "started": date_and_time(summary.started),
        "time": duration(summary.seconds),
        "goodput": _goodput(goodput),
        "save every": _advice(advice) if advice else "",
        "attempts": str(summary.attempts) if summary.attempts > 1 else "",
        "step": f"{summary.step:,}" + (f" (epoch {summary.epoch})" if summary.epoch else ""),
        "best": _best(summary),
        "fork of": f"{parent.name} at step {parent.step:,}" if parent else "",
        "tags": tag_list(summary.tags),
    }
    lines = [heading(summary.name)]
    lines += table([[key, text] for key, text in metadata.items() if text], header=False)
    if config := flatten(summary.config):
        lines += ["", *table([["config", ""], *([k, setting(v)] for k, v in config.items())])]
    if names := chosen or list(summary.metrics)[:MOST_METRICS]:
        rows = [["metric", "last", "min", "max", "points", ""]]
        for name in names:
            stat = summary.metrics[name]
            trend = sparkline(line_of(name).values, _SPARKLINE)
            numbers = map(number, (stat.last, stat.min, stat.max))
            rows.append([name, *numbers, f"{stat.count:,}", trend])
        lines += ["", *table(rows, right=range(1, 5), optional=1)]
        lines += _more(0 if chosen else len(summary.metrics) - len(names))
    for name in chosen if chosen and len(chosen) <= _MOST_PLOTS else ():
        steps, values = line_of(name)
        kept = thin(values, 4000, steps)
        drawn = plot(steps[kept], values[kept], screen_width() or 100, 14)
        lines += ["", heading(name), *map(str.rstrip, drawn)]
    if checkpoints or trainers_best:
        rows = [[c.path, f"{c.step:,}", ", ".join(c.roles)] for c in checkpoints]
        if trainers_best:
            rows.append([trainers_best.location, f"{trainers_best.step:,}", "best, by the trainer"])
        lines += ["", *table([["checkpoint", "step", "kept as"], *rows], right=[1])]
    if alerts:
        latest = alerts[-_MOST_ALERTS:]
        title = "alerts" if len(latest) == len(alerts) else f"latest of {len(alerts):,} alerts"
        lines += ["", heading(title)]
        lines += [fit(f"step {alert.step:,}: {alert.message}", None) for alert in latest]
    if summary.notes:
        lines += ["", heading("notes")]
        lines += [fit(line, None) for note in summary.notes for line in note.splitlines()]
    return lines


def resume_lines(resumes: Sequence[CheckedResume]) -> list[str]:
    latest = resumes[-_MOST_ALERTS:]
    title = "resumes" if len(latest) == len(resumes) else f"latest of {len(resumes):,} resumes"
    return ["", heading(title), *(fit(each.message, None) for each in latest)] if latest else []


def _goodput(goodput: "Goodput") -> str:
    kinds = ("redone", "saving", "starting", "down")
    rest = ", ".join(f"{kind} {duration(getattr(goodput, kind))}" for kind in kinds)
    known = any(vars(goodput).values())
    return f"{goodput.share:.0%} kept ({duration(goodput.kept)}); {rest}" if known else ""


def _advice(advice: "SaveAdvice") -> str:
    minutes = float(f"{advice.interval_seconds / 60:.2g}")
    return (
        f"last_every_minutes={minutes:g}, for saves of {advice.save_seconds:.2g} s "
        f"and a crash every {duration(advice.seconds_between_failures)}"
    )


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
    return printed[1:] + _more(hidden) + same
