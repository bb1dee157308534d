"""Ranks settings by the mean of their seeds, for the terminal."""

import math
import statistics
from collections.abc import Container, Sequence
from dataclasses import dataclass

from tracker._record.summary import Summary, Target
from tracker._view.fields import Row
from tracker._view.groups import SeedGroup, diverged, seed_groups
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
    ranked = []
    for group in groups:
        if goals := [goal for name in group.runs if (goal := runs[name].goal)]:
            goal = min(goals, key=lambda each: each.precedence)
            score = _score(group, goal, runs, listed)
            value = -score.mean if goal.mode == "max" else score.mean
            ranked.append(((math.isnan(value), goal.precedence, value), score))
    return [score for _, score in sorted(ranked, key=lambda pair: pair[0])]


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
    rows = [["setting", "goal", "mean best", "sd", "seeds", "notes"]]
    for each in scores:
        notes = [f"{name} diverged" for name in each.diverged]
        notes += [f"{name} is left out ({why})" for name, why in each.left_out.items()]
        sd = "-" if math.isnan(each.sd) else number(each.sd)
        cells = [each.goal, number(each.mean), sd, str(len(each.runs)), "; ".join(notes)]
        rows.append([each.setting, *cells])
    return ["", *table(rows, right=(2, 3, 4))] if scores else []
