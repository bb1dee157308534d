"""Builds the data for the page's table of runs."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from itertools import islice
from typing import Any

from tracker._record.summary import Summary
from tracker._report.plain import digest, line, settings
from tracker._report.seeds import experiment, seed_groups, shared_stem
from tracker._view.configs import config_differences, distinguishing_keys, identity, setting

MOST_ROWS = 5000
_CONFIG_COLUMNS = 30
_FILTER_KEYS = 60
_METRIC_COLUMNS = 3
_SHARED_KEYS = 500
_TAGS = 20
_CELL = 80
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


def version(summary: Summary) -> str:
    """Returns a digest that changes whenever the run does."""
    return digest(summary.model_dump_json(exclude={"dir", "name", "problems", "config"}))


def newest(runs: Mapping[str, Summary], limit: int) -> dict[str, Summary]:
    """Returns the readable runs that started last, in their given order."""
    readable = [name for name, summary in runs.items() if summary.status]
    chosen = set(sorted(readable, key=lambda name: -(runs[name].started or 0))[:limit])
    return {name: runs[name] for name in readable if name in chosen}


def problem(name: str, summary: Summary, message: str) -> dict[str, str]:
    """Removes the run's path from a message, since it means nothing to whoever is sent the page."""
    return {"name": name, "message": line(message.replace(f"{summary.dir}/", ""), 600)}


def overview(
    runs: Mapping[str, Summary],
    problems: Sequence[Mapping[str, str]] = (),
    detailed: Container[str] | None = None,
) -> dict[str, Any]:
    """``detailed`` names the runs whose curves the page can get. None means all of them."""
    listed = newest(runs, MOST_ROWS)
    names, summaries = list(listed), list(listed.values())
    split = [experiment(summary) for summary in summaries]
    configs = [hyperparameters | seeds for hyperparameters, seeds in split]
    differing = config_differences(configs)
    distinguishing, others = distinguishing_keys(differing)
    columns, keys = distinguishing[:_CONFIG_COLUMNS], (distinguishing + others)[:_FILTER_KEYS]
    shared = {k: v for k, v in configs[0].items() if k not in differing} if configs else {}
    metrics = _metric_columns(summaries)

    groups = seed_groups(split)
    group_of = {index: number for number, members in enumerate(groups) for index in members}
    rows = [
        _row(name, summary, metrics)
        | {
            "config": settings(((key, config[key]) for key in keys if key in config), _CELL),
            "group": group_of.get(index),
            "detailed": detailed is None or name in detailed,
        }
        for index, (name, summary, config) in enumerate(zip(names, summaries, configs, strict=True))
    ]
    faults = [problem(name, run, text) for name, run in runs.items() for text in run.problems[:3]]
    faults = [*map(dict, problems), *faults]
    return {
        "runs": rows,
        "keys": [line(key) for key in columns],
        "metrics": [line(name) for name in metrics],
        "shared": settings(islice(shared.items(), _SHARED_KEYS), _CELL),
        "groups": _named_groups(groups, names, [hyperparameters for hyperparameters, _ in split]),
        "problems": faults[:_PROBLEMS],
        "omissions": _omissions(runs, rows, len(faults), len(distinguishing)),
    }


def _row(name: str, summary: Summary, metrics: Sequence[str]) -> dict[str, Any]:
    best = summary.best
    return {
        "name": name,
        "version": version(summary),
        "status": summary.status,
        "started": summary.started,
        "seconds": summary.seconds,
        "step": summary.step,
        "tags": {line(k, _CELL): line(v, _CELL) for k, v in islice(summary.tags.items(), _TAGS)},
        "best": best and {"name": line(best.name), "value": best.value, "step": best.step},
        "last": {line(m): summary.metrics[m].last for m in metrics if m in summary.metrics},
    }


def _metric_columns(summaries: Sequence[Summary]) -> list[str]:
    counts = Counter(name for summary in summaries for name in summary.metrics)
    goal = next((summary.goal.name for summary in summaries if summary.goal), "")
    names = sorted(counts, key=lambda name: (-counts[name], rank(name, goal), name))
    return names[:_METRIC_COLUMNS]


def _named_groups(
    groups: Sequence[Sequence[int]],
    names: Sequence[str],
    hyperparameters: Sequence[Mapping[str, Any]],
) -> list[dict[str, str]]:
    """Labels groups of seeds by their runs' names if those differ, or else by their settings."""
    stems = [shared_stem([names[index] for index in members]) for members in groups]
    differing = config_differences([hyperparameters[members[0]] for members in groups])
    uses = Counter(stems)
    named = []
    for stem, (first, *_) in zip(stems, groups, strict=True):
        config = hyperparameters[first]
        own = ", ".join(f"{key}={setting(config[key])}" for key in differing if key in config)
        label = stem if stem and uses[stem] == 1 else own or f"like {names[first]}"
        named.append({"id": digest(identity(config)), "label": line(label, 80)})
    return named


def _omissions(
    runs: Mapping[str, Summary], rows: Sequence[Mapping[str, Any]], faults: int, keys: int
) -> list[str]:
    readable = sum(bool(summary.status) for summary in runs.values())
    detailed = sum(row["detailed"] for row in rows)
    counts = [
        (len(rows), readable, "The table lists the newest {} of {} runs."),
        (
            detailed,
            len(rows),
            "The newest {} of {} runs have curves; tracker ui draws any of them.",
        ),
        (_CONFIG_COLUMNS, keys, "The table has {} of the {} config keys that differ."),
        (_PROBLEMS, faults, "{} of {} problems are listed; tracker check names them all."),
    ]
    return [text.format(f"{had:,}", f"{of:,}") for had, of, text in counts if had < of]
