"""Lays out the sections of ``tracker show``."""

from collections.abc import Callable, Sequence

from tracker._record.goodput import Goodput, SaveAdvice
from tracker._record.summary import Summary
from tracker._shared.config import flatten
from tracker._shared.thin import thin
from tracker._shared.urls import location_of
from tracker._view.configs import setting
from tracker._view.curves import plot, sparkline
from tracker._view.fields import usual_metrics
from tracker._view.pages import MOST_METRICS, more_metrics
from tracker._view.points import Line
from tracker._view.terminal import (
    date_and_time,
    duration,
    fit,
    heading,
    number,
    screen_width,
    table,
    tag_list,
)
from tracker.events import Artifact, BestCheckpoint, Checkpoint, Input

_MOST_PLOTS = 6
_MOST_ENTRIES = 10
_MOST_SETTINGS = 20
_SPARKLINE = 20


def outcome(summary: Summary, goodput: Goodput, advice: SaveAdvice | None) -> list[str]:
    """Says how the run ended and how well it did, and then what else there is to know of it."""
    best, parent = summary.best, summary.parent
    status = f"{summary.state}: {summary.reason}" if summary.reason else str(summary.state)
    facts = {
        "status": status,
        "best": f"{best.name} {number(best.value)} at step {best.step:,}" if best else "",
        "step": f"{summary.step:,}" + (f" (epoch {summary.epoch})" if summary.epoch else ""),
        "started": date_and_time(summary.started),
        "time": duration(summary.seconds),
        "goodput": _goodput(goodput),
        "save every": _advice(advice) if advice else "",
        "attempts": str(summary.attempts) if summary.attempts > 1 else "",
        "fork of": f"{parent.name} at step {parent.step:,}" if parent else "",
        "tags": tag_list(summary.tags),
        "folder": location_of(summary.dir),
        "id": summary.id,
    }
    # This is no table, which would cut a long reason to fit the screen.
    shown = {key: text for key, text in facts.items() if text}
    width = max(map(len, shown))
    lines = [f"{key:{width}}  {fit(text, None)}" for key, text in shown.items()]
    return [heading(summary.name), *lines]


def _goodput(goodput: Goodput) -> str:
    kinds = ("redone", "saving", "starting", "down")
    rest = ", ".join(f"{kind} {duration(getattr(goodput, kind))}" for kind in kinds)
    known = any(vars(goodput).values())
    return f"{goodput.share:.0%} kept ({duration(goodput.kept)}); {rest}" if known else ""


def _advice(advice: SaveAdvice) -> str:
    minutes = float(f"{advice.interval_seconds / 60:.2g}")
    return (
        f"last_every_minutes={minutes:g}, for saves of {advice.save_seconds:.2g} s "
        f"and a crash every {duration(advice.seconds_between_failures)}"
    )


def latest(title: str, entries: Sequence[str]) -> list[str]:
    """Lists the last few entries under a title."""
    shown = entries[-_MOST_ENTRIES:]
    title = title if len(shown) == len(entries) else f"latest of {len(entries):,} {title}"
    return section(title, shown)


def section(title: str, lines: Sequence[str]) -> list[str]:
    return ["", heading(title), *(fit(line, None) for line in lines)] if lines else []


def metrics(summary: Summary, line_of: Callable[[str], Line], chosen: Sequence[str]) -> list[str]:
    """Lists the metrics. If some are ``chosen``, it lists only those, and draws them if few."""
    lines = []
    if names := chosen or usual_metrics(summary.metrics)[:MOST_METRICS]:
        rows = [["metric", "last", "min", "max", "points", ""]]
        for name in names:
            stat = summary.metrics[name]
            trend = sparkline(line_of(name).values, _SPARKLINE)
            numbers = map(number, (stat.last, stat.min, stat.max))
            rows.append([name, *numbers, f"{stat.count:,}", trend])
        lines += ["", *table(rows, right=range(1, 5), optional=1)]
        lines += more_metrics(0 if chosen else len(summary.metrics) - len(names))
    for name in chosen if len(chosen) <= _MOST_PLOTS else ():
        steps, values = line_of(name)
        kept = thin(values, 4000, steps)
        drawn = plot(steps[kept], values[kept], screen_width() or 100, 14)
        lines += ["", heading(name), *map(str.rstrip, drawn)]
    return lines


def checkpoints(kept: Sequence[Checkpoint], trainers_best: BestCheckpoint | None) -> list[str]:
    rows = [[each.path, f"{each.step:,}", ", ".join(each.roles)] for each in kept]
    if trainers_best:
        rows.append([trainers_best.location, f"{trainers_best.step:,}", "best, by the trainer"])
    return ["", *table([["checkpoint", "step", "kept as"], *rows], right=[1])] if rows else []


def artifacts(logged: Sequence[Artifact]) -> list[str]:
    """Gives a line to each file or folder, as it was last logged."""
    files: dict[str, dict[int, dict[str, int]]] = {}
    for each in logged:
        top, slash, _ = each.name.partition("/")
        files.setdefault(top + slash, {}).setdefault(each.step, {})[each.name] = each.size
    lines = []
    for name, steps in files.items():
        sizes = steps[step := max(steps)]
        shown = name if len(sizes) > 1 else next(iter(sizes))
        lines.append(f"{shown} at step {step:,} ({sum(sizes.values()):,} bytes)")
    return latest("artifacts", lines)


def inputs(used: Sequence[Input]) -> list[str]:
    lines = [
        f"{each.kind} {each.name} of {each.run_name} ({each.run_id[:8]}) at step {each.source_step:,}"
        for each in used
    ]
    return section("inputs", list(dict.fromkeys(lines)))


def config(summary: Summary) -> list[str]:
    """On a screen, a long config is cut, so that it does not scroll the results away."""
    rows = [[key, setting(value)] for key, value in flatten(summary.config).items()]
    shown = rows[:_MOST_SETTINGS] if screen_width() else rows
    lines = ["", *table([["config", ""], *shown])] if rows else []
    hidden = len(rows) - len(shown)
    return lines + ([f"and {hidden:,} more keys; a pipe or --json gets all"] if hidden else [])
