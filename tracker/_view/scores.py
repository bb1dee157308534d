"""Ranks settings by the mean of their seeds, for the terminal."""

import math
import statistics
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from tracker._record.summary import Summary, Target
from tracker._view.configs import setting
from tracker._view.fields import ABSENT, Row
from tracker._view.groups import SeedGroup, diverged, pooled, seed_groups
from tracker._view.terminal import number, table


@dataclass(frozen=True)
class SettingScore:
    setting: str
    goal: str
    #: Of the seeds' best values. It is NaN if one of them diverged.
    mean: float
    sd: float
    runs: list[str]
    diverged: list[str]
    left_out: dict[str, str]


def setting_scores(rows: Sequence[Row], listed: Container[str]) -> list[SettingScore]:
    """Scores each group of seeds that has a ``listed`` run, and puts the best first."""
    runs = {row.label: row.summary for row in rows}
    groups = [group for group in seed_groups(runs) if any(name in listed for name in group.runs)]
    return [score for _, score in _ranked(groups, runs, listed)]


def grouped_scores(
    rows: Sequence[Row], fields: Sequence[str]
) -> list[tuple[dict[str, Any], SettingScore]]:
    """Scores the runs that agree in these fields together, and gives the fields' values too."""
    members: dict[str, dict[str, Summary]] = {}
    values = {}
    for row in rows:
        own = {field: None if (v := row.get(field)) is ABSENT else v for field in fields}
        label = ", ".join(f"{field}={setting(value)}" for field, value in own.items())
        members.setdefault(label, {})[row.label] = row.summary
        values[label] = own
    runs = {row.label: row.summary for row in rows}
    ranked = _ranked([pooled(*each) for each in members.items()], runs, runs, unscored=True)
    return [(values[group.label], score) for group, score in ranked]


def _ranked(
    groups: Sequence[SeedGroup],
    runs: dict[str, Summary],
    listed: Container[str],
    *,
    unscored: bool = False,
) -> list[tuple[SeedGroup, SettingScore]]:
    """Puts the best first. A group with no goal is left out, unless ``unscored`` ones are wanted."""
    ranked = []
    for group in groups:
        goals = [goal for name in group.runs if (goal := runs[name].goal)]
        if goals or unscored:
            goal = min(goals, key=lambda each: each.precedence, default=Target(name="score"))
            score = _score(group, goal, runs, listed)
            value = -score.mean if goal.mode == "max" else score.mean
            ranked.append(((math.isnan(value), goal.precedence, value), group, score))
    return [each[1:] for each in sorted(ranked, key=lambda each: each[0])]


def _score(
    group: SeedGroup, goal: Target, runs: dict[str, Summary], listed: Container[str]
) -> SettingScore:
    left_out, values, lost = dict(group.left_out), {}, []
    for name in group.runs:
        best = runs[name].best
        if name in left_out:
            continue
        if name not in listed:
            left_out[name] = "filtered out"
        elif diverged(runs[name]):
            values[name] = math.nan
            lost.append(name)
        elif best and best.name == goal.name:
            values[name] = best.value
        else:
            left_out[name] = f"no {goal.name}"
    numbers = list(values.values())
    mean = sum(numbers) / len(numbers) if numbers else math.nan
    sd = statistics.stdev(numbers) if len(numbers) > 1 and math.isfinite(mean) else math.nan
    return SettingScore(group.label, goal.name, mean, sd, list(values), lost, left_out)


def score_lines(scores: Sequence[SettingScore]) -> list[str]:
    rows = [[each.setting, *_cells(each)] for each in scores]
    header = ["setting", "goal", "mean best", "sd", "seeds", "notes"]
    return ["", *table([header, *rows], right=(2, 3, 4))] if scores else []


def grouped_lines(scores: Sequence[tuple[dict[str, Any], SettingScore]]) -> list[str]:
    titles = [field.removeprefix("config.") for field in scores[0][0]]
    rows = [[*map(setting, values.values()), *_cells(score)] for values, score in scores]
    header = [*titles, "goal", "mean best", "sd", "runs", "notes"]
    return table([header, *rows], right=range(len(titles) + 1, len(titles) + 4))


def _cells(score: SettingScore) -> list[str]:
    notes = [f"{name} diverged" for name in score.diverged]
    notes += [f"{name} is left out ({why})" for name, why in score.left_out.items()]
    sd = "-" if math.isnan(score.sd) else number(score.sd)
    return [score.goal, number(score.mean), sd, str(len(score.runs)), "; ".join(notes)]
