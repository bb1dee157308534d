"""Builds the data for the page's table of runs."""

import os
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from itertools import filterfalse, islice
from typing import Any

from tracker._log.liveness import DIED
from tracker._record.summary import OVER_RANKS, Summary
from tracker._report.plain import digest, line, paragraph, settings
from tracker._view.configs import config_differences, distinguishing_keys, setting
from tracker._view.groups import diverged, seed_groups
from tracker._view.seeds import experiment

_CONFIG_COLUMNS = 30
_CONFIG_KEYS = 2000
_METRIC_COLUMNS = 3
#: The rows hold the last, least and greatest value of this many metrics in all.
_METRIC_CELLS = 100_000
_TAGS = 100
_CELL = 200
#: This much is kept of the start and the end that long config values share.
_CONTEXT = 20
_PROBLEMS = 200


def rank(name: str, goal: str) -> int:
    """Returns a sort key that is lower for a metric that says more about how a run went."""
    phase, _, rest = name.partition("/")
    if name == goal:
        return 0
    if not rest:
        return 2 if "loss" in name else 4
    if phase in ("valid", "val", "eval", "test"):
        return 1
    return 3 if phase == "train" else 5


def shown_status(summary: Summary) -> str | None:
    """A sweep's pruned trial finishes like any run, and only its tags say that it was cut short."""
    pruned = summary.status == "finished" and {"trial", "pruned"} <= summary.tags.keys()
    return "pruned" if pruned else summary.state


def version(summary: Summary) -> str:
    """Returns a digest that changes whenever the run does."""
    return digest(summary.model_dump_json(exclude={"dir", "name", "problems", "config"}))


def readable(runs: Mapping[str, Summary]) -> dict[str, Summary]:
    return {name: summary for name, summary in runs.items() if summary.status}


def problem(name: str, summary: Summary, message: str) -> dict[str, str]:
    """Removes the run's path from a message, since it means nothing to whoever is sent the page."""
    return {"name": name, "message": paragraph(message.replace(f"{summary.dir}/", ""), 600)}


def overview(
    runs: Mapping[str, Summary],
    problems: Sequence[Mapping[str, str]] = (),
    detailed: Container[str] | None = None,
    wanted: Container[str] = (),
) -> dict[str, Any]:
    """``detailed`` names the runs whose curves the page can get. None means all of them.

    If the rows have no room for every metric, they still hold the ``wanted`` ones.
    """
    listed = readable(runs)
    summaries = list(listed.values())
    split = [experiment(summary) for summary in summaries]
    configs = [hyperparameters | seeds for hyperparameters, seeds in split]
    differing = config_differences(configs)
    distinguishing, others = distinguishing_keys(differing)
    columns, keys = distinguishing[:_CONFIG_COLUMNS], (distinguishing + others)[:_CONFIG_KEYS]
    shared = {k: v for k, v in configs[0].items() if k not in differing} if configs else {}
    metrics, absent = _metrics(summaries, wanted)

    groups = seed_groups(listed, split)
    group_of = {name: number for number, group in enumerate(groups) for name in group.runs}
    left_out = {name: why for group in groups for name, why in group.left_out.items()}
    cells = {line(key): _cells(differing[key]) for key in keys}
    rows = [
        _row(name, summary, metrics)
        | {
            "config": {key: own[index] for key, own in cells.items() if index in own},
            "group": group_of.get(name),
            "left_out": left_out.get(name, ""),
            "detailed": detailed is None or name in detailed,
        }
        for index, (name, summary) in enumerate(listed.items())
    ]
    faults = [problem(name, run, text) for name, run in runs.items() for text in run.problems[:3]]
    faults = [*map(dict, problems), *faults]
    return {
        "runs": rows,
        "keys": [line(key) for key in columns],
        "seeds": sorted({line(key) for _, seeds in split for key in seeds}),
        "metrics": list(metrics.values()),
        "columns": list(islice(filterfalse(OVER_RANKS.match, metrics.values()), _METRIC_COLUMNS)),
        "absent": absent,
        "shared": settings(islice(shared.items(), _CONFIG_KEYS), _CELL),
        "groups": [
            {"id": digest(each.identity), "label": line(each.label, 200)} for each in groups
        ],
        "problems": faults[:_PROBLEMS],
        "omissions": _omissions(rows, len(faults), len(distinguishing)),
    }


def _cells(values: Mapping[int, Any]) -> dict[int, str]:
    """Words one key's values. If any is too long, they lose what they share and keep what differs."""
    texts = {index: setting(value) for index, value in values.items()}
    distinct, head, tail = list(set(texts.values())), 0, 0
    if len(distinct) > 1 and max(map(len, distinct)) > _CELL:
        head = max(0, len(os.path.commonprefix(distinct)) - _CONTEXT)  # noqa: RUF071
        tail = max(0, len(os.path.commonprefix([t[head:][::-1] for t in distinct])) - _CONTEXT)  # noqa: RUF071
    ends = "…" * bool(head), "…" * bool(tail)
    cells = {text: line(text[head : len(text) - tail].join(ends), _CELL) for text in distinct}
    return {index: cells[text] for index, text in texts.items()}


def _row(name: str, summary: Summary, metrics: Mapping[str, str]) -> dict[str, Any]:
    best, parent = summary.best, summary.parent
    return {
        "name": name,
        "id": line(summary.id),
        "status": shown_status(summary),
        # A process that died without a word has failed too, as when the system runs out of memory.
        "failed": summary.status == "failed" or summary.reason == DIED,
        "reason": paragraph(summary.reason, 300),
        "parent": parent and parent.model_dump() | {"name": line(parent.name)},
        "started": summary.started,
        "updated": summary.updated,
        "seconds": summary.seconds,
        "step": summary.step,
        "epoch": summary.epoch,
        "attempts": summary.attempts,
        "inexact": paragraph(summary.inexact_resume, 500),
        "diverged": diverged(summary),
        "tags": {line(k, _CELL): line(v, _CELL) for k, v in islice(summary.tags.items(), _TAGS)},
        "best": best and best.model_dump() | {"name": line(best.name)},
        "metrics": {
            metrics[metric]: (stat.last, stat.min, stat.max)
            for metric, stat in summary.metrics.items()
            if metric in metrics
        },
    }


def _metrics(
    summaries: Sequence[Summary], wanted: Container[str]
) -> tuple[dict[str, str], list[str]]:
    """Returns the metrics that the rows hold, each with its name on the page, and the rest."""
    counts = Counter(name for summary in summaries for name in summary.metrics)
    goals = [summary.goal.name for summary in summaries if summary.goal]
    goal = goals[0] if goals else ""
    held, absent, cells = {}, [], 0
    for name in sorted(counts, key=lambda name: (-counts[name], rank(name, goal), name)):
        cells += counts[name]
        if cells <= _METRIC_CELLS or line(name) in wanted or name in goals:
            held[name] = line(name)
        else:
            absent.append(line(name))
    return held, absent


def _omissions(rows: Sequence[Mapping[str, Any]], faults: int, keys: int) -> list[str]:
    detailed = sum(row["detailed"] for row in rows)
    counts = [
        (
            detailed,
            len(rows),
            "The newest {} of {} runs have curves; tracker ui draws any of them.",
        ),
        (_CONFIG_COLUMNS, keys, "The table opens with {} of the {} config keys that differ."),
        (_PROBLEMS, faults, "{} of {} problems are listed; tracker check names them all."),
    ]
    return [text.format(f"{had:,}", f"{of:,}") for had, of, text in counts if had < of]
